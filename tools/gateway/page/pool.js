// The Pool view: figures, plots and tables, made from an answer of /pool and the samples so far.

import { element, find, setChildren, setText } from "./dom.js";
import { bytes, count, duration, percent } from "./format.js";
import { sum, waitingIn, workersTotal } from "./monitor.js";
import { plot } from "./plot.js";

const hitShare = (cached, computed) => percent(cached / (cached + computed));
const mean = (histogram) => duration(histogram.sum / histogram.count);
const state = ({ state }) => element("span", { class: "state", "data-state": state }, state);

const figures = {
  "Workers ready": ({ workers }) =>
    `${workers.filter(({ state }) => state === "ready").length} of ${workers.length}`,
  Running: (pool) => count(workersTotal(pool, "running")),
  Waiting: (pool) => count(waitingIn(pool)),
  "Cache hits": (pool) =>
    hitShare(
      workersTotal(pool, "prompt_tokens_cached"),
      workersTotal(pool, "prompt_tokens_computed"),
    ),
  Restarts: (pool) => count(sum([...pool.workers, pool.gateway], (part) => part.restarts)),
  "Requests resumed": (pool) => count(sum(pool.models, (model) => model.metrics.resumed)),
};

const plots = [
  { title: "Replies", series: { generated: "tokens a second" }, format: count, least: 10 },
  { title: "Prompts", series: { computed: "tokens a second" }, format: count, least: 10 },
  {
    title: "Requests",
    series: { running: "running", waiting: "waiting" },
    format: count,
    least: 2,
  },
  { title: "Between tokens", series: { betweenTokens: "mean" }, format: duration, least: 0.01 },
  { title: "To the first token", series: { firstToken: "mean" }, format: duration, least: 0.01 },
  { title: "Cache", series: { inUse: "in use", kept: "kept" }, format: percent, least: 0.001 },
];

function cacheUse({ metrics }) {
  const meter = element("meter", {
    max: metrics.cache_limit || 1,
    value: metrics.cache_bytes,
    "aria-hidden": "true",
  });
  return [meter, `${bytes(metrics.cache_bytes)} of ${bytes(metrics.cache_limit)}`];
}

const workerColumns = {
  Model: (worker) => worker.model,
  Device: (worker) => worker.device,
  State: state,
  PID: (worker) => String(worker.pid ?? "–"),
  Running: ({ metrics }) => count(metrics.running),
  Waiting: ({ metrics }) => count(metrics.waiting),
  Cache: cacheUse,
  Hits: ({ metrics }) => hitShare(metrics.prompt_tokens_cached, metrics.prompt_tokens_computed),
  Restarts: (worker) => count(worker.restarts),
};

const modelColumns = {
  Model: (model) => model.name,
  State: (model) => [state(model), model.error && element("p", { class: "sentence" }, model.error)],
  Context: (model) => count(model.context),
  "Awaiting a worker": (model) => count(model.held),
  Completed: ({ metrics }) => count(metrics.ended.completed),
  Failed: ({ metrics: { ended } }) =>
    count(sum(Object.values(ended), Number) - ended.completed - ended.cancelled),
  "First token": ({ metrics }) => mean(metrics.first_token),
  "Between tokens": ({ metrics }) => mean(metrics.between_tokens),
};

const exitColumns = {
  When: ({ time }) => new Date(time * 1000).toLocaleString(),
  Process: ({ pid, model, device }) =>
    model ? `${pid}, ${model} on ${device}` : `${pid}, gateway`,
  Reason: ({ reason }) => element("p", { class: "sentence" }, reason),
};

function showTable(selector, columns, rows, whenEmpty) {
  const head = Object.keys(columns).map((title) => element("th", { scope: "col" }, title));
  const cells = (row) => Object.values(columns).map((cellOf) => element("td", {}, cellOf(row)));
  const table = element(
    "table",
    {},
    element("thead", {}, element("tr", {}, head)),
    element(
      "tbody",
      {},
      rows.map((row) => element("tr", {}, cells(row))),
    ),
  );
  setChildren(find(selector), [rows.length ? table : element("p", { class: "hint" }, whenEmpty)]);
}

export function showPool(pool, samples) {
  setChildren(
    find("#figures"),
    Object.entries(figures).map(([title, valueOf]) =>
      element("div", {}, element("dt", {}, title), element("dd", {}, valueOf(pool))),
    ),
  );
  setChildren(
    find("#plots"),
    plots.map((description) => plot(description, samples)),
  );
  showTable("#workers", workerColumns, pool.workers, "No model is loaded.");
  showTable("#models", modelColumns, pool.models, "There is no model.");
  showTable(
    "#exits",
    exitColumns,
    [...pool.exits].reverse(),
    "No process has had to be restarted.",
  );
  setText(find("#about"), `Bulkhead ${pool.version}, up for ${duration(pool.uptime)}`);
}
