// The chat: one conversation at a time, and at most one reply that streams.

import { ServerError, streamChat } from "./api.js";
import { Composer } from "./composer.js";
import * as tree from "./conversation.js";
import { element, find, setChildren, setText } from "./dom.js";
import { count } from "./format.js";
import { History } from "./history.js";
import { MessageView } from "./message.js";
import { change, requestFields, setting } from "./settings.js";

const AT_END_PIXELS = 8;

// A model that has never been loaded may be able to do anything.
const can = (model, capability) => model?.capabilities?.includes(capability) ?? true;

function takeChunk(reply, chunk) {
  const choice = chunk.choices.find(({ index }) => index === 0);
  reply.text += choice?.delta.content ?? "";
  reply.reasoning += choice?.delta.reasoning_content ?? "";
  reply.finish = choice?.finish_reason ?? reply.finish;
  reply.timings = chunk.timings ?? reply.timings;
  reply.dropped = chunk.dropped_tokens ?? reply.dropped;
}

function explain(error) {
  if (error instanceof TypeError) return "The connection to the server failed.";
  return error instanceof ServerError
    ? error.message
    : `The request cannot be made: ${error.message}`;
}

export class Chat {
  #scroller = find("#scroller");
  #chooser = find("#model");
  #models = [];
  #conversation = tree.createConversation();
  #streaming = null; // {stopper, ended}
  #isFollowing = true; // until the reader scrolls up
  #composer = new Composer({
    send: (text, pictures) => this.#ask(tree.threadOf(this.#conversation).at(-1), text, pictures),
    stop: () => this.#stop(),
  });
  #history = new History({
    open: (conversation) => this.#open(conversation),
    fail: (error) =>
      this.#composer.notify(`This browser cannot keep the conversation: ${error?.message}`),
  });
  #messageActions = {
    edit: (message, text) =>
      this.#ask(this.#conversation.messages[message.parent], text, message.pictures),
    regenerate: (reply) => this.#answer(() => this.#conversation.messages[reply.parent]),
    choose: (message, title) => this.#choose(message, title),
  };

  constructor() {
    this.#chooser.addEventListener("change", () => {
      change({ model: this.#chooser.value });
      this.#showModel();
    });
    addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !find("dialog[open]")) this.#stop();
    });
    let lastTop = 0;
    this.#scroller.addEventListener("scroll", () => {
      const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
      const isAtEnd = scrollHeight - scrollTop - clientHeight < AT_END_PIXELS;
      if (isAtEnd || scrollTop < lastTop) this.#isFollowing = isAtEnd;
      lastTop = scrollTop;
    });
    addEventListener("pagehide", () => this.#streaming && this.#history.save(this.#conversation));
    this.#history.open(history.state?.conversation);
  }

  focus() {
    this.#composer.focus();
  }

  showModels(models) {
    this.#models = models.filter((model) => can(model, "generate"));
    const wanted = this.#chooser.value || setting("model");
    setChildren(
      this.#chooser,
      this.#models.map(({ name }) => element("option", { value: name }, name)),
    );
    const isOffered = this.#models.some(({ name }) => name === wanted);
    if (isOffered && this.#chooser.value !== wanted) this.#chooser.value = wanted;
    this.#showModel();
  }

  #showModel() {
    const model = this.#models.find(({ name }) => name === this.#chooser.value);
    const states = {
      unloaded: "It loads with the first message.",
      loading: "It is loading; a message will wait for it.",
      failed: `It cannot be loaded: ${model?.error}`,
      ready: `A context of ${count(model?.context)} tokens. Conversations stay in this browser.`,
    };
    setText(find("#welcome h2"), model?.name ?? "No model here can chat");
    setText(
      find("#welcome p"),
      model ? states[model.state] : "This server's models only embed or rerank.",
    );
    this.#composer.allowPictures(can(model, "pictures"));
  }

  async #stop() {
    this.#streaming?.stopper.abort();
    await this.#streaming?.ended;
  }

  async #open(conversation = tree.createConversation()) {
    await this.#stop();
    this.#conversation = conversation;
    history.replaceState({ conversation: conversation.id }, ""); // for a reload of this tab
    this.#history.mark(conversation.id);
    this.#show();
    this.#scrollToEnd();
    if (!find("dialog[open]")) this.focus();
  }

  #show() {
    const views = tree
      .threadOf(this.#conversation)
      .map(
        (message) =>
          new MessageView(
            message,
            tree.versionsOf(this.#conversation, message),
            this.#messageActions,
          ),
      );
    find("#messages").replaceChildren(...views.map((view) => view.node));
    find("#welcome").hidden = views.length > 0;
    return views;
  }

  async #choose(message, title) {
    await this.#stop();
    tree.choose(this.#conversation, message);
    const view = this.#show()[tree.threadOf(this.#conversation).indexOf(message)];
    find(`[title="${title}"]`, view.node).focus();
    this.#history.save(this.#conversation);
  }

  #ask(after, text, pictures) {
    this.#answer(() =>
      tree.addMessage(this.#conversation, after, { role: "user", text, pictures }),
    );
  }

  // The question is asked for only once any earlier reply has ended.
  async #answer(getQuestion) {
    while (this.#streaming) await this.#stop();
    const fields = { role: "assistant", model: this.#chooser.value, reasoning: "" };
    const reply = tree.addMessage(this.#conversation, getQuestion(), fields);
    const stopper = new AbortController();
    this.#composer.setBusy(true);
    this.#history.save(this.#conversation);
    const ended = this.#stream(reply, this.#show().at(-1), stopper.signal).then(() => {
      this.#streaming = null;
      this.#composer.setBusy(false);
      find("#announcement").textContent = reply.text;
      this.#history.save(this.#conversation);
    });
    this.#streaming = { stopper, ended };
    this.#scrollToEnd();
    this.focus();
  }

  #scrollToEnd() {
    this.#isFollowing = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #update(view, isStreaming, progress) {
    view.update(isStreaming, progress);
    if (this.#isFollowing) this.#scrollToEnd();
  }

  // However fast tokens come, the screen changes once a frame.
  async #stream(reply, view, signal) {
    let progress;
    let frame = 0;
    const draw = () => {
      frame = 0;
      this.#update(view, true, progress);
    };
    draw();
    try {
      const thread = tree.threadOf(this.#conversation).slice(0, -1);
      const messages = tree.requestMessages(thread, setting("systemMessage"));
      const request = { ...requestFields(), model: reply.model, messages };
      for await (const chunk of streamChat(request, this.#conversation.id, signal)) {
        takeChunk(reply, chunk);
        progress = chunk.prompt_progress ?? progress;
        frame ||= requestAnimationFrame(draw);
      }
    } catch (error) {
      if (signal.aborted) reply.finish = "stopped";
      else reply.error = explain(error);
    }
    cancelAnimationFrame(frame);
    this.#update(view, false);
  }
}
