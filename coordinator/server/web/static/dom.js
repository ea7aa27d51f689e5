// Builds elements. Every string becomes a text node, so nothing from a user is ever markup.

const TONES = {
  good: ["attached", "committed", "applied", "prepared", "running", "healthy"],
  warn: ["detached", "unconfirmed", "awaited", "paused", "paused sagas", "paused calls", "compensating", "stopping", "turned away"],
  bad: ["log full", "stalled", "stuck", "stuck sagas", "stuck calls", "in doubt", "heuristic", "quarantined", "unreachable"],
};

/** `el("td.number", …children)`. Children that are null or false are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child !== null && child !== false));
  return node;
}

/** "TRANSACTION_STATE_IN_DOUBT" reads "in doubt". */
export function words(constant) {
  return constant.replace(/^(TRANSACTION_STATE|SAGA_STATUS)_/, "").toLowerCase().replaceAll("_", " ");
}

export function badge(constant, tone) {
  const text = words(constant);
  tone ??= Object.keys(TONES).find((name) => TONES[name].includes(text)) ?? "plain";
  return el(`span.badge.${tone}`, text);
}

export function card(kind, title, ...children) {
  return el(`section.${kind}`, el("h2", title), ...children);
}

/** A heading that starts with "#" marks a column of numbers. */
export function table(headings, rows, whenEmpty) {
  if (!rows.length) return el("p.dim", whenEmpty);
  const cell = (tag, column) => (headings[column].startsWith("#") ? `${tag}.number` : tag);
  return el(
    "table",
    el("thead", el("tr", headings.map((text, i) => el(cell("th", i), text.replace("#", ""))))),
    el("tbody", rows.map((row) => el("tr", row.map((value, i) => el(cell("td", i), value))))),
  );
}

export function number(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export function duration(seconds) {
  for (const [unit, size] of [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]]) {
    if (seconds >= size) return `${number(seconds / size)} ${unit}`;
  }
  return `${number(seconds * 1000)} ms`;
}
