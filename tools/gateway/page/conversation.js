// A conversation is a tree of messages: editing or regenerating adds a sibling, and loses nothing.
// It is plain data, which history.js stores as it is.
//
//   conversation  {id, title, changed, messages, chosen}
//   message       {parent, role, text, pictures, chosen}; a reply also has model and reasoning, and
//                 may have timings, dropped, finish and error
//
// `parent` and `chosen` are indexes of messages: null for the conversation itself, and for no child.

const MOST_TITLE_CHARACTERS = 80;

export function createConversation() {
  const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
  return { id, title: "", changed: Date.now(), messages: [], chosen: null };
}

const parentOf = (conversation, message) => conversation.messages[message.parent] ?? conversation;

export function choose(conversation, message) {
  parentOf(conversation, message).chosen = conversation.messages.indexOf(message);
}

// `after` is a message, or undefined for the conversation's start.
export function addMessage(conversation, after, fields) {
  const parent = after ? conversation.messages.indexOf(after) : null;
  const message = { parent, text: "", pictures: [], chosen: null, ...fields };
  conversation.messages.push(message);
  choose(conversation, message);
  conversation.title ||= message.text.trim().slice(0, MOST_TITLE_CHARACTERS) || "A picture";
  conversation.changed = Date.now();
  return message;
}

export const versionsOf = (conversation, message) =>
  conversation.messages.filter((other) => other.parent === message.parent);

// The messages that are shown.
export function threadOf(conversation) {
  const thread = [];
  for (let at = conversation.chosen; at !== null; at = thread.at(-1).chosen)
    thread.push(conversation.messages[at]);
  return thread;
}

function toApi({ role, text, pictures, reasoning }) {
  if (!pictures.length) return { role, content: text, reasoning_content: reasoning || undefined };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: text ? [...parts, { type: "text", text }] : parts };
}

export const requestMessages = (thread, system) => [
  ...(system ? [{ role: "system", content: system }] : []),
  ...thread.map(toApi),
];
