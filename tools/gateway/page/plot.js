// A plot of samples over time, with a mark wherever a process was restarted.

import { element, shape } from "./dom.js";
import { duration } from "./format.js";
import { WINDOW_SECONDS } from "./monitor.js";

const LEAST_SECONDS = 30;
const SIZE = 100; // of the drawing, which is stretched to its box

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}

// A sample that is not a number is passed over. A lone one shows as a dot.
function pathOf(samples, key, x, y) {
  const points = samples
    .filter((sample) => Number.isFinite(sample[key]))
    .map((sample) => `${x(sample.time).toFixed(2)} ${y(sample[key]).toFixed(2)}`);
  return points.length ? `M${points.join("L")}h0` : "";
}

// `series` maps keys of the samples to their labels. `least` is the lowest top of the scale.
export function plot({ title, series, format, least }, samples) {
  const keys = Object.keys(series);
  const now = samples.at(-1)?.time ?? 0;
  const span = Math.min(Math.max(now - (samples[0]?.time ?? 0), LEAST_SECONDS), WINDOW_SECONDS);
  const top = roundUp(
    Math.max(least, ...keys.flatMap((key) => samples.map((sample) => sample[key] || 0))),
  );
  const x = (time) => SIZE * (1 - (now - time) / span);
  const y = (value) => SIZE * (1 - value / top);

  const restarts = samples
    .filter((sample) => sample.restarted)
    .map(({ time }) => `M${x(time)} 0V${SIZE}`);
  const drawing = shape(
    "svg",
    { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    shape("path", {
      class: "grid",
      d: [0, SIZE / 2, SIZE].map((level) => `M0 ${level}H${SIZE}`).join(""),
    }),
    shape("path", { class: "restart", d: restarts.join("") }),
    keys.map((key, at) => shape("path", { class: `series-${at}`, d: pathOf(samples, key, x, y) })),
  );
  const latest = (key) => samples.findLast((sample) => Number.isFinite(sample[key]))?.[key];
  const legend = keys.map((key, at) =>
    element(
      "span",
      { class: keys.length > 1 && `key series-${at}` },
      `${series[key]} `,
      element("b", {}, format(latest(key))),
    ),
  );
  return element(
    "figure",
    { class: "plot" },
    element("figcaption", {}, element("h2", {}, title), legend),
    element("div", { class: "axis" }, format(top)),
    drawing,
    element(
      "div",
      { class: "axis" },
      element("span", {}, `${duration(Math.round(span))} ago`),
      element("span", {}, "now"),
    ),
  );
}
