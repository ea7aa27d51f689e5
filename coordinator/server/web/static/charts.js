// Small SVG charts of the last few minutes. Each series has one value for each sample.

import { duration, el } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [360, 112, 44, 8, 96];
const MIN_SLOTS = 30;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * magnitude).find((top) => top >= value);
}

/** `draw(x, y, slotWidth)` returns the marks. The newest sample is at the right edge. */
function chart(title, samples, series, peak, format, draw) {
  const slots = Math.max(samples.length, MIN_SLOTS);
  const slot = (WIDTH - LEFT) / slots;
  const top = roundUp(peak || 1);
  const x = (index) => WIDTH - (samples.length - index - 0.5) * slot;
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const covered = samples.reduce((sum, sample) => sum + sample.span_s, 0);
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);
  const grid = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    label(LEFT - 6, y(value) + 3, "end", value ? format(value) : "0"),
  ]);
  const since = samples.length ? `${duration((covered * slots) / samples.length)} ago` : "";
  return [
    shape(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      ...grid,
      label(LEFT, HEIGHT - 3, "start", since),
      label(WIDTH, HEIGHT - 3, "end", "now"),
      ...draw(x, y, slot),
    ),
    el("div.legend", series.map(({ name }, i) => el("span", el(`i.s${i}`), name))),
  ];
}

/** A value of null is a gap. */
export function lines(title, samples, series, format) {
  const peak = Math.max(0, ...series.flatMap(({ values }) => values));
  return chart(title, samples, series, peak, format, (x, y) =>
    series.flatMap(({ values }, colour) => {
      const runs = [[]];
      values.forEach((value, i) => (value === null ? runs.push([]) : runs.at(-1).push([x(i), y(value)])));
      return runs.filter((run) => run.length).flatMap((run) => {
        const d = `M${run[0]}L${run.join("L")}`;
        const area = shape("path", { class: `area s${colour}`, d: `${d}V${y(0)}H${run[0][0]}Z` });
        return [...(colour ? [] : [area]), shape("path", { class: `stroke s${colour}`, d })];
      });
    }),
  );
}

export function stackedBars(title, samples, series, format) {
  const below = (count, i) => series.slice(0, count).reduce((sum, { values }) => sum + values[i], 0);
  const peak = Math.max(0, ...samples.map((_, i) => below(series.length, i)));
  return chart(title, samples, series, peak, format, (x, y, slot) =>
    series.flatMap(({ values }, colour) =>
      values.flatMap((value, i) => {
        const box = { x: x(i) - slot * 0.4, y: y(below(colour + 1, i)), width: slot * 0.8 };
        return value ? [shape("rect", { class: `s${colour}`, height: y(0) - y(value), ...box })] : [];
      }),
    ),
  );
}
