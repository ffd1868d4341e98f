// Makes elements. A string only ever becomes a text node: the server's Content-Security-Policy has
// the browser refuse every way of parsing one as markup.

export const find = (selector, within = document) => within.querySelector(selector);

// `children` may hold arrays, and null or false for nothing.
function fill(node, attributes, children) {
  // Children come first, or under dir="auto" each would have the browser scan all before it.
  for (const child of children.flat()) if (child != null && child !== false) node.append(child);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return node;
}

export const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const shape = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const mathElement = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/1998/Math/MathML", tag), attributes, children);

const icons = {
  menu: "M4 7h16M4 12h16M4 17h16",
  settings: "M4 8h9m4 0h3M4 16h3m4 0h9M15 5.5v5M9 13.5v5",
  plus: "M12 5v14M5 12h14",
  picture: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 5M15.5 9h.01",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M8 8h8v8H8z",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  done: "M5 13l4 4 10-10",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  again: "M19 12a7 7 0 1 1-2.5-5.4L19 9M19 4v5h-5",
  close: "M7 7l10 10M17 7L7 17",
  previous: "M14 7l-5 5 5 5",
  next: "M10 7l5 5-5 5",
};

export const icon = (name) =>
  shape("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" }, shape("path", { d: icons[name] }));

export const iconButton = (name, title, click) =>
  element("button", { type: "button", class: "icon", title, click }, icon(name));

// Browsers offer the clipboard's API only on localhost and over HTTPS.
function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const put = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", put, { once: true });
  document.execCommand("copy");
}

export function copyButton(title, text) {
  const button = iconButton("copy", title, async () => {
    await copy(text());
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  return button;
}

// Leaves a node alone if nothing changes, which keeps a selection, and a screen reader quiet.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  const same = (child, at) => child.isEqualNode(node.children[at]);
  if (children.length !== node.children.length || !children.every(same))
    node.replaceChildren(...children);
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  if (textarea.scrollHeight) textarea.style.height = `${textarea.scrollHeight}px`;
}
