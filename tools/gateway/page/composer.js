// The field in which a message is written, and its pictures: chosen, pasted or dropped.

import { element, find, fitHeight, iconButton } from "./dom.js";
import { isOn } from "./settings.js";

// A phone's keyboard has no Shift-Enter, and an input method uses Enter to accept a word.
export function isSendKey(event) {
  if (event.key !== "Enter" || event.isComposing || event.shiftKey) return false;
  return (
    event.ctrlKey ||
    event.metaKey ||
    (isOn("sendOnEnter") && !matchMedia("(pointer: coarse)").matches)
  );
}

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve(reader.result));
    reader.addEventListener("error", () => reject(reader.error));
    reader.readAsDataURL(file);
  });

export class Composer {
  #form = find("#composer");
  #prompt = find("#prompt");
  #files = find("#files");
  #pictures = [];
  #isBusy = false;

  // `actions` has send(text, pictures) and stop().
  constructor(actions) {
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#isBusy || !(this.#prompt.value.trim() || this.#pictures.length)) return;
      actions.send(this.#prompt.value, this.#pictures);
      this.#prompt.value = "";
      this.#setPictures([]);
      this.notify("");
      fitHeight(this.#prompt);
    });
    this.#prompt.addEventListener("input", () => fitHeight(this.#prompt));
    this.#prompt.addEventListener("keydown", (event) => {
      if (!isSendKey(event)) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    find("#stop").addEventListener("click", actions.stop);
    this.#acceptPictures();
  }

  #acceptPictures() {
    find("#attach").addEventListener("click", () => this.#files.click());
    this.#files.addEventListener("change", () => {
      this.#attach([...this.#files.files]);
      this.#files.value = "";
    });
    const take = (event, data) => {
      // Office programs put a picture of what was copied beside its text.
      if (!data.files.length || (event.type === "paste" && data.types.includes("text/plain")))
        return;
      event.preventDefault();
      this.#attach([...data.files]);
    };
    this.#prompt.addEventListener("paste", (event) => take(event, event.clipboardData));
    find("#talk").addEventListener("drop", (event) => take(event, event.dataTransfer));
    find("#talk").addEventListener("dragover", (event) => event.preventDefault());
  }

  async #attach(files) {
    this.notify("");
    if (find("#attach").hidden) return this.notify("This model takes no pictures.");
    for (const file of files) {
      const isPicture = this.#files.accept.split(",").includes(file.type);
      const url = isPicture && (await dataUrlOf(file).catch(() => null));
      if (url) this.#setPictures([...this.#pictures, url]);
      else this.notify(`${file.name} cannot be read as a PNG, JPEG or WebP picture.`);
    }
  }

  #setPictures(pictures) {
    this.#pictures = pictures;
    const remove = (at) => {
      this.#setPictures(pictures.filter((_, other) => other !== at));
      this.focus();
    };
    find("#attached").replaceChildren(
      ...pictures.map((src, at) =>
        element(
          "span",
          {},
          element("img", { src, alt: `Picture ${at + 1}` }),
          iconButton("close", `Remove picture ${at + 1}`, () => remove(at)),
        ),
      ),
    );
  }

  setBusy(isBusy) {
    this.#isBusy = isBusy;
    if (document.activeElement.matches("#send, #stop")) this.focus();
    find("#send").hidden = isBusy;
    find("#stop").hidden = !isBusy;
  }

  allowPictures(isAllowed) {
    find("#attach").hidden = !isAllowed;
  }

  notify(text) {
    find("#notice").textContent = text;
  }

  // On a phone, this would cover half the page with the keyboard.
  focus() {
    if (!matchMedia("(pointer: coarse)").matches) this.#prompt.focus();
  }
}
