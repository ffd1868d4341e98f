// The list of conversations. They stay in the browser, in IndexedDB, which has room for pictures.

import { element, find, iconButton } from "./dom.js";
import { storageName } from "./settings.js";

const outcomeOf = (request, success = "success") =>
  new Promise((resolve, reject) => {
    request.addEventListener(success, () => resolve(request.result));
    for (const failure of ["error", "abort"])
      request.addEventListener(failure, () => reject(request.error));
  });

// Titles are kept apart, so that the list can be read without the pictures.
const stores = ["titles", "conversations"];
let database;

async function transact(mode, act) {
  database ??= (() => {
    const request = indexedDB.open(storageName, 1);
    request.addEventListener("upgradeneeded", () => {
      for (const name of stores) request.result.createObjectStore(name, { keyPath: "id" });
    });
    return outcomeOf(request);
  })();
  const transaction = (await database).transaction(stores, mode);
  const request = act(...stores.map((name) => transaction.objectStore(name)));
  transaction.commit(); // without waiting for this page, which may be closing
  await outcomeOf(transaction, "complete");
  return request?.result;
}

export class History {
  #panel = find("#history");
  #toggle = find("#show-history");
  #titles = [];
  #currentId = null;
  #actions;

  // `actions` has open(conversation or nothing) and fail(error).
  constructor(actions) {
    this.#actions = actions;
    this.#toggle.addEventListener("click", () =>
      this.#reveal(!this.#panel.classList.contains("open")),
    );
    find("#new-chat").addEventListener("click", () => this.open(null));
    find("#talk").addEventListener("focusin", () => this.#reveal(false));
    this.#panel.addEventListener(
      "keydown",
      (event) => event.key === "Escape" && this.#reveal(false),
    );
    addEventListener("focus", () => this.#refresh()); // another tab may have added some
    this.#refresh();
  }

  // On a narrow screen, the list lies over the messages.
  #reveal(isOpen) {
    this.#panel.classList.toggle("open", isOpen);
    this.#toggle.setAttribute("aria-expanded", isOpen);
    if (isOpen) find("#new-chat").focus();
  }

  #read(act) {
    return transact("readonly", act).catch(() => undefined); // saving reports what is wrong
  }

  async #write(act) {
    await transact("readwrite", act).catch(this.#actions.fail);
    await this.#refresh();
  }

  async #refresh() {
    const titles = (await this.#read((store) => store.getAll())) ?? [];
    titles.sort((a, b) => b.changed - a.changed);
    if (JSON.stringify(titles) === JSON.stringify(this.#titles)) return;
    this.#titles = titles;
    find("ul", this.#panel).replaceChildren(
      ...titles.map(({ id, title }) =>
        element(
          "li",
          { "data-id": id },
          element("button", { title, click: () => this.open(id) }, element("span", {}, title)),
          iconButton("close", `Delete “${title}”`, () => this.#remove(id, title)),
        ),
      ),
    );
    this.mark(this.#currentId);
  }

  mark(id) {
    this.#currentId = id;
    for (const row of this.#panel.querySelectorAll("li"))
      row.firstChild.setAttribute("aria-current", row.dataset.id === id);
  }

  async open(id) {
    this.#reveal(false);
    if (id && id === this.#currentId) return;
    this.#actions.open(id ? await this.#read((_, store) => store.get(id)) : undefined);
  }

  save(conversation) {
    const { id, title, changed } = conversation;
    return this.#write((titles, conversations) => {
      titles.put({ id, title, changed });
      conversations.put(conversation);
    });
  }

  async #remove(id, title) {
    if (!confirm(`Delete “${title}”?`)) return;
    // Leaving a conversation ends its reply, and saves it for the last time.
    if (id === this.#currentId) await this.#actions.open();
    await this.#write((...both) => both.forEach((store) => store.delete(id)));
  }
}
