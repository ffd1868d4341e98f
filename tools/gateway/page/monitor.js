// Turns successive answers of /pool into samples for the plots. The server keeps no past, so they
// begin when the page is opened.

export const WINDOW_SECONDS = 300;

export const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
export const workersTotal = (pool, name) => sum(pool.workers, (worker) => worker.metrics[name]);
export const waitingIn = (pool) =>
  workersTotal(pool, "waiting") + sum(pool.models, (model) => model.held);

// A worker's counters start from zero with each process.
function growth(before, pool, name) {
  return sum(pool.workers, ({ pid, metrics }) => {
    const earlier = before.workers.find((worker) => worker.pid === pid);
    return Math.max(metrics[name] - (earlier?.metrics[name] ?? 0), 0);
  });
}

// Not a number if nothing was measured in between.
function meanSince(before, pool, name) {
  const total = (status, part) => sum(status.models, (model) => model.metrics[name][part]);
  const count = total(pool, "count") - total(before, "count");
  return count > 0 ? (total(pool, "sum") - total(before, "sum")) / count : NaN;
}

const latestExit = (pool) => JSON.stringify(pool.exits.at(-1));

export class Monitor {
  samples = [];
  #before = null;

  add(pool) {
    const before = this.#before ?? pool;
    this.#before = pool;
    const seconds = pool.uptime - before.uptime;
    if (seconds < 0) this.samples = []; // this is another server
    if (seconds <= 0) return;
    const pages = workersTotal(pool, "pages_total");
    this.samples = this.samples.filter(({ time }) => time > pool.uptime - WINDOW_SECONDS);
    this.samples.push({
      time: pool.uptime,
      generated: growth(before, pool, "tokens_generated") / seconds,
      computed: growth(before, pool, "prompt_tokens_computed") / seconds,
      running: workersTotal(pool, "running"),
      waiting: waitingIn(pool),
      inUse: workersTotal(pool, "pages_in_use") / pages,
      kept: workersTotal(pool, "pages_cached") / pages,
      firstToken: meanSince(before, pool, "first_token"),
      betweenTokens: meanSince(before, pool, "between_tokens"),
      restarted: latestExit(pool) !== latestExit(before),
    });
  }
}
