// One message on the screen. A reply's view is brought up to date in place while it streams.

import { isSendKey } from "./composer.js";
import { copyButton, element, find, fitHeight, iconButton, setText } from "./dom.js";
import { count, counted, duration } from "./format.js";
import { showMarkdown } from "./markdown.js";
import { isOn } from "./settings.js";

const endings = { length: "reached the token limit", stopped: "stopped" };

function describe({ model, timings, dropped, finish }) {
  const facts = [model];
  if (timings) {
    const prompt = timings.cache_n + timings.prompt_n;
    facts.push(counted(timings.predicted_n, "token"));
    if (timings.predicted_n > 1) facts.push(`${count(timings.predicted_per_second)} tokens/s`);
    facts.push(
      `prompt of ${count(prompt)} in ${duration(timings.prompt_ms / 1000)}, ${count(timings.cache_n)} cached`,
    );
    if (timings.recomputed_n)
      facts.push(`${count(timings.recomputed_n)} computed again after a restart`);
  }
  if (dropped) facts.push(`${counted(dropped, "token")} cut to fit the context`);
  return [...facts, endings[finish]].filter(Boolean).join(" · ");
}

export class MessageView {
  #message;
  #actions;

  // `actions` has edit(message, text), regenerate(message) and choose(message, button's title).
  constructor(message, versions, actions) {
    this.#message = message;
    this.#actions = actions;
    const isReply = message.role === "assistant";
    const footer = element(
      "footer",
      {},
      this.#makeStepper(versions),
      copyButton("Copy", () => message.text),
      isReply
        ? iconButton("again", "Regenerate", () => actions.regenerate(message))
        : iconButton("edit", "Edit", () => this.#edit()),
      isReply && element("span", { class: "facts" }),
    );
    this.node = element(
      "article",
      { class: message.role, "aria-label": isReply ? "Reply" : "You" },
      isReply ? this.#makeReply() : this.#makeQuestion(),
      footer,
    );
    if (isReply) this.update(false);
  }

  #makeStepper(versions) {
    const at = versions.indexOf(this.#message);
    const step = (name, title, by) =>
      iconButton(name, title, () =>
        this.#actions.choose(versions.at((at + by) % versions.length), title),
      );
    return (
      versions.length > 1 &&
      element(
        "span",
        { class: "versions" },
        step("previous", "Previous version", -1),
        `${at + 1}/${versions.length}`,
        step("next", "Next version", 1),
      )
    );
  }

  #makeQuestion() {
    const { pictures, text } = this.#message;
    const images = pictures.map((src, at) => element("img", { src, alt: `Picture ${at + 1}` }));
    return [
      element("div", { class: "pictures" }, images),
      element("div", { class: "bubble", dir: "auto" }, text || null),
    ];
  }

  #makeReply() {
    const reasoning = element(
      "details",
      { open: isOn("showThoughtInProgress"), toggle: () => this.#showReasoning() },
      element("summary"),
      element("div", { class: "markdown" }),
    );
    return [
      element(
        "div",
        { class: "progress" },
        element("progress", { "aria-label": "Prompt" }),
        element("span"),
      ),
      reasoning,
      element("div", { class: "markdown text" }),
      element("p", { class: "error", role: "alert" }),
    ];
  }

  // Folded reasoning costs nothing, however long it grows.
  #showReasoning() {
    if (find("details", this.node).open)
      showMarkdown(find("details .markdown", this.node), this.#message.reasoning);
  }

  #showProgress(isWaiting, progress) {
    const [bar, label] = find(".progress", this.node).children;
    bar.parentNode.hidden = !isWaiting;
    if (!progress) return setText(label, "Waiting for the model");
    bar.max = progress.total;
    bar.value = progress.processed;
    setText(
      label,
      `Reading the prompt: ${count(progress.processed)} of ${counted(progress.total, "token")}, ` +
        `${count(progress.cache)} cached`,
    );
  }

  update(isStreaming, progress) {
    const { text, reasoning, error } = this.#message;
    this.node.setAttribute("aria-busy", isStreaming);
    this.#showProgress(isStreaming && !text && !reasoning, progress);
    find("details", this.node).hidden = !reasoning;
    setText(find("summary", this.node), isStreaming && !text ? "Reasoning…" : "Reasoning");
    this.#showReasoning();
    showMarkdown(find(".text", this.node), text);
    setText(find(".error", this.node), error ?? "");
    setText(find(".facts", this.node), describe(this.#message));
  }

  #edit() {
    const field = element(
      "textarea",
      { "aria-label": "Edit the message", dir: "auto", input: () => fitHeight(field) },
      this.#message.text,
    );
    const cancel = () => {
      form.remove();
      find("[title=Edit]", this.node).focus();
    };
    const submit = (event) => {
      event.preventDefault();
      if (field.value.trim() || this.#message.pictures.length)
        this.#actions.edit(this.#message, field.value);
    };
    const keydown = (event) => {
      if (event.target === field && isSendKey(event)) submit(event);
      if (event.key !== "Escape") return;
      event.stopPropagation();
      cancel();
    };
    const form = element(
      "form",
      { submit, keydown },
      field,
      element(
        "div",
        { class: "buttons" },
        element("button", { type: "button", click: cancel }, "Cancel"),
        element("button", { class: "primary" }, "Send"),
      ),
    );
    find(".bubble", this.node).before(form);
    fitHeight(field);
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }
}
