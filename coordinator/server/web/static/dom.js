// Builds elements. Every string becomes a text node, so nothing from a user is ever markup.

const TONES = {
  good: ["attached", "committed", "completed", "applied", "prepared", "running", "healthy", "synchronous"],
  warn: [
    "detached", "unconfirmed", "awaited", "paused", "paused sagas", "paused calls", "compensating", "stopping",
    "turned away", "certificate", "not synchronous",
  ],
  bad: [
    "log full", "stalled", "stuck", "stuck sagas", "stuck calls", "in doubt", "heuristic", "quarantined",
    "unreachable", "needs attention", "failed",
  ],
};

/** `el("td.number", …children)`. Children that are null, false or empty are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

export function having(attributes, node) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** An update never turns a node into one with another key. */
export const keyed = (key, node) => having({ "data-key": key }, node);

export const command = (text) => keyed(text, el("code", text));
export const dim = (text) => el("span.dim", text);
export const mono = (text) => text && el("span.id", text);
export const card = (kind, title, ...children) => keyed(title, el(`section.${kind}`, el("h2", title), ...children));

export function link(id, text = id) {
  return keyed(id, having({ href: `?id=${encodeURIComponent(id)}` }, el(text === id ? "a.id" : "a", text)));
}

/** "TRANSACTION_STATE_IN_DOUBT" reads "in doubt". */
export function words(constant) {
  return constant.replace(/^(TRANSACTION_STATE|SAGA_STATUS|SAGA_EVENT_KIND)_/, "").toLowerCase().replaceAll("_", " ");
}

export function badge(constant) {
  const text = words(constant);
  return el(`span.badge.${Object.keys(TONES).find((tone) => TONES[tone].includes(text)) ?? "plain"}`, text);
}

/** Pairs of a title and what it is. Those with nothing are left out. */
export function facts(pairs) {
  const rows = pairs.filter(([, value]) => value);
  return el("div.stack", rows.map(([title, value]) => keyed(title, el("div.fact", dim(title), el("span", value)))));
}

/**
 * A heading that starts with "#" marks a column of numbers, and "*" one of text that may be long.
 * A row is its key, and then its cells.
 */
export function table(headings, rows, whenEmpty) {
  if (!rows.length) return el("p.dim", whenEmpty);
  const labels = headings.map((heading) => heading.replace(/^[#*]/, ""));
  const cell = (tag, column, value) => el(tag + ({ "#": ".number", "*": ".text" }[headings[column][0]] ?? ""), value);
  const row = ([key, ...values]) =>
    keyed(key, el("tr", values.map((value, i) => having({ "data-label": labels[i] }, cell("td", i, value)))));
  return el("table", el("thead", el("tr", labels.map((text, i) => cell("th", i, text)))), el("tbody", rows.map(row)));
}

export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 10 ? 1 : 0 });
}

export function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]]) {
    if (seconds >= size) return `${number(seconds / size)} ${unit}`;
  }
  return `${number(seconds * 1000)} ms`;
}
