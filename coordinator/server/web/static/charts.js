// The cards with charts of the last few minutes.

import { card, duration, el, having, number, words } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [360, 116, 48, 8, 96];
// One bar covers this many samples, so that rare commits do not look like bursts.
const PER_SLOT = 5;
const MIN_SLOTS = 12;
// A reason always has the same colour. Any other is grey.
const COLOURS = [
  "requested", "application_error", "deadlock", "lock_acquire_timeout", "participant_unavailable",
  "transaction_timeout", "lock_upgrade", "cascade",
];

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const rate = (samples, count) => (samples.length ? sum(samples, count) / sum(samples, (s) => s.span_s) : 0);
const figure = (value, unit) => el("p.figure", value, el("small", unit));

function shape(tag, attributes, ...children) {
  const node = having(attributes, document.createElementNS("http://www.w3.org/2000/svg", tag));
  node.append(...children);
  return node;
}

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * magnitude).find((top) => top >= value);
}

/** Groups the samples. Each stays in its slot, so bars keep their height as they move left. */
function slotsOf(samples, count) {
  const slots = [];
  samples.forEach((sample, i) => {
    if (!i || (count - samples.length + i) % PER_SLOT === 0) slots.push([]);
    slots.at(-1).push(sample);
  });
  // The newest would jump about while it fills.
  return slots.filter((slot) => slot.length === PER_SLOT || slots.length === 1);
}

/** A series has a value for each slot. `draw(x, y, slotWidth)` returns the marks. */
function chart(title, slots, series, peak, format, draw) {
  const count = Math.max(slots.length, MIN_SLOTS);
  const width = (WIDTH - LEFT) / count;
  const top = roundUp(peak || 1);
  const x = (index) => WIDTH - (slots.length - index - 0.5) * width;
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    label(LEFT - 6, y(value) + 3, "end", value ? format(value) : "0"),
  ]);
  const since = slots.length ? `${duration(slots[0][0].span_s * PER_SLOT * count)} ago` : "";
  return [
    shape(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      ...grid,
      label(LEFT, HEIGHT - 4, "start", since),
      label(WIDTH, HEIGHT - 4, "end", "now"),
      ...draw(x, y, width),
    ),
    el("div.legend", series.map(({ name, colour }) => el("span", el(`i.${colour}`), name))),
  ];
}

/** The line passes over a value of null. */
function lines(title, slots, series, format) {
  const peak = Math.max(0, ...series.flatMap(({ values }) => values));
  return chart(title, slots, series, peak, format, (x, y) =>
    series.flatMap(({ values, colour }) => {
      const points = values.flatMap((value, i) => (value === null ? [] : [[x(i), y(value)]]));
      return [
        shape("polyline", { class: colour, points: points.join(" ") }),
        ...points.map(([cx, cy]) => shape("circle", { class: colour, cx, cy, r: 2 })),
      ];
    }),
  );
}

function bars(title, slots, series) {
  const below = (count, i) => sum(series.slice(0, count), ({ values }) => values[i]);
  const peak = Math.max(0, ...slots.map((_, i) => below(series.length, i)));
  return chart(title, slots, series, peak, number, (x, y, width) =>
    series.flatMap(({ values, colour }, layer) =>
      values.flatMap((value, i) => {
        const box = { x: x(i) - width * 0.4, y: y(below(layer + 1, i)), width: width * 0.8 };
        return value ? [shape("rect", { class: colour, height: y(0) - y(value), ...box })] : [];
      }),
    ),
  );
}

function throughput(slots, latest) {
  const committed = (samples) => rate(samples, (sample) => sample.committed);
  return card(
    "third", "Throughput", figure(number(committed(latest)), "commits/s"),
    bars("Commits per second", slots, [{ name: "committed", colour: "s0", values: slots.map(committed) }]),
  );
}

function latency(slots, latest) {
  // Percentiles do not add up. This is their mean, weighted by commits.
  const mean = (name, samples) => {
    const known = samples.filter((sample) => sample.committed && sample[`commit_${name}_s`] !== null);
    return known.length ? sum(known, (s) => s[`commit_${name}_s`] * s.committed) / sum(known, (s) => s.committed) : null;
  };
  const series = ["p50", "p99"].map((name, i) => ({ name, colour: `s${i}`, values: slots.map((s) => mean(name, s)) }));
  const [median, tail] = ["p50", "p99"].map((name) => mean(name, latest));
  return card(
    "third", "Commit latency",
    median === null ? figure("–", "no commits just now") : figure(duration(median), `p50, and ${duration(tail)} p99`),
    lines("Commit latency", slots, series, duration),
  );
}

function aborts(slots, latest) {
  const reasons = new Set([...slots.flat(), ...latest].flatMap((sample) => Object.keys(sample.aborts)));
  const series = [...reasons].sort().map((reason) => ({
    name: words(reason),
    colour: COLOURS.includes(reason) ? `s${COLOURS.indexOf(reason)}` : "dim",
    values: slots.map((slot) => rate(slot, (sample) => sample.aborts[reason] ?? 0)),
  }));
  const all = rate(latest, (sample) => sum(Object.values(sample.aborts), Number));
  return card("third", "Aborts by reason", figure(number(all), "aborts/s"), bars("Aborts per second", slots, series));
}

export function charts({ samples, sample_count }) {
  const slots = slotsOf(samples, sample_count);
  return [throughput, latency, aborts].map((draw) => draw(slots, samples.slice(-PER_SLOT)));
}
