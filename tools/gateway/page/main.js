// Starts the page, switches between its two views, and keeps asking the server how it is.

import { get } from "./api.js";
import { Chat } from "./chat.js";
import { find, icon, setText } from "./dom.js";
import { Monitor } from "./monitor.js";
import { showPool } from "./pool.js";
import { change, setting, startSettings, takeServerSettings } from "./settings.js";

const POLL_MILLISECONDS = { pool: 1000, chat: 2000 };

const nextEvent = (target, name) =>
  new Promise((resolve) => target.addEventListener(name, resolve, { once: true }));
const currentView = () => (location.hash === "#pool" ? "pool" : "chat");

for (const button of document.querySelectorAll("[data-icon]"))
  button.prepend(icon(button.dataset.icon));
startSettings();
const chat = new Chat();
const monitor = new Monitor();
let pool = null;

function showView() {
  const view = currentView();
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) {
    link.setAttribute("aria-current", link.hash === `#${view}` && "page");
    find(`${link.hash}-view`).hidden = link.hash !== `#${view}`;
  }
  if (view === "pool" && pool) showPool(pool, monitor.samples);
}

function showHealth(state) {
  find("#health").dataset.state = state;
  find("#health").title = `The server is ${state}`;
  setText(find("#health"), state);
}

function healthOf({ healthy, draining, workers }) {
  if (draining) return "stopping";
  return healthy ? "ready" : (workers[0]?.state ?? "failed");
}

async function askForKey() {
  const dialog = find("#key");
  setText(find(".error", dialog), setting("apiKey") ? "The server did not accept that key." : "");
  dialog.showModal();
  find("input", dialog).select();
  await nextEvent(dialog, "close");
  chat.focus();
}

async function poll() {
  try {
    if (!pool) takeServerSettings(await get("ui/settings"));
    pool = await get("pool");
  } catch (error) {
    showHealth(error.status === 401 ? "locked" : "unreachable");
    if (error.status !== 401) return;
    await askForKey();
    return poll();
  }
  monitor.add(pool);
  showHealth(healthOf(pool));
  chat.showModels(pool.models);
  showView();
}

find("#key form").addEventListener("submit", (event) => {
  event.preventDefault();
  change({ apiKey: event.target.elements.key.value.trim() });
  find("#key").close();
});
// The state of the history's entry names the open conversation, and must pass to the next.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState(history.state, "", link.hash);
    showView();
    if (currentView() === "chat") chat.focus();
  });
}
addEventListener("popstate", showView);
showView();

for (;;) {
  await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS[currentView()]));
  if (document.hidden) await nextEvent(document, "visibilitychange");
}
