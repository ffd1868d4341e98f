// The Markdown within a block: code, emphasis, formulas and links. It is read in one pass, in time
// linear in the text. HTML stays text, and a picture becomes a link, so a reply can make the
// browser fetch nothing.

import { element } from "./dom.js";
import { formula } from "./math.js";

const MOST_OPENERS = 32; // and so the deepest nesting

// Each of these stops at the next place where it could begin, so no text is scanned twice over.
const formulas = [
  /\\\((?:(?!\\[()])[^]){1,4000}\\\)/,
  /\\\[(?:(?!\\[[\]])[^]){1,4000}\\\]/,
  /\$\$[^$`]{1,4000}\$\$/,
  /(?<![\w$])\$(?!\s)[^$`\n]{1,500}(?<![\s\\])\$(?![\w{(])/, // but neither $5 to $6 nor $A/$B
];
const marks = [
  /\\[!-/:-@[-`{-~]/,
  /`+|\*+|_+|~+|!?\[|\]|\n|<br ?\/?>/,
  /<?\bhttps?:\/\/[^\s<>`*[\]]+>?/,
];
const anyOf = (patterns) => patterns.map(({ source }) => source).join("|");
const special = new RegExp(`(${anyOf(formulas)})|${anyOf(marks)}`, "gi");
const destination = /\(<?((?:[^\s()<>]|\([^\s()]*\)){0,2000})>?(?: +"[^"\n]{0,200}")?\)/y;
const space = /\s/;
const punctuation = /[\p{P}\p{S}]/u;

// Anything but the web and mail, such as javascript: or a path on this server, is no link.
function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return null;
  const attributes = {
    href: address,
    title: address,
    target: "_blank",
    rel: "noopener noreferrer",
  };
  return element("a", attributes, children.length ? children : address);
}

// For each length of a run of backticks, where such runs start, the last one first.
function indexBackticks(text) {
  const runs = new Map();
  for (const run of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run[0].length)) runs.set(run[0].length, []);
    runs.get(run[0].length).push(run.index);
  }
  return runs;
}

class Reader {
  nodes = []; // strings and elements
  openers = []; // {mark, at}: the string nodes[at] may yet turn out to open something
  position = 0;

  constructor(text) {
    this.text = text;
    this.backticks = indexBackticks(text);
  }

  read() {
    for (;;) {
      special.lastIndex = this.position;
      const found = special.exec(this.text);
      this.nodes.push(this.text.slice(this.position, found?.index));
      if (!found) return this.nodes.filter((node) => node !== "");
      this.position = special.lastIndex;
      if (found[1]) this.nodes.push(formula(found[1]));
      else this.take(found[0]);
    }
  }

  take(mark) {
    if (mark[0] === "\\") this.nodes.push(mark[1]);
    else if (mark[0] === "`") this.code(mark);
    else if ("*_~".includes(mark[0])) this.emphasis(mark);
    else if (mark === "[" || mark === "![") this.open("[", mark);
    else if (mark === "]") this.closeLink();
    else if (mark.includes("://")) this.address(mark);
    else this.nodes.push(element("br")); // a table's cell has no way to break a line but <br>
  }

  open(mark, text) {
    if (this.openers.length === MOST_OPENERS) this.openers.shift();
    this.openers.push({ mark, at: this.nodes.length });
    this.nodes.push(text);
  }

  // Takes the nodes that follow the latest opener of this mark, which stays the last opener.
  cut(mark) {
    const index = this.openers.findLastIndex((opener) => opener.mark === mark);
    if (index < 0) return null;
    this.openers.length = index + 1;
    return this.nodes.splice(this.openers[index].at + 1);
  }

  code(mark) {
    const starts = this.backticks.get(mark.length) ?? [];
    while (starts.at(-1) < this.position) starts.pop();
    if (!starts.length) return this.nodes.push(mark);
    const text = this.text.slice(this.position, starts.at(-1));
    const isPadded = text.startsWith(" ") && text.endsWith(" ") && text.trim();
    this.nodes.push(element("code", {}, isPadded ? text.slice(1, -1) : text));
    this.position = starts.pop() + mark.length;
  }

  // CommonMark's rule of flanking, by which `2 * 3` and snake_case stay as they are.
  sides(mark) {
    const before = this.text[this.position - mark.length - 1] ?? " ";
    const after = this.text[this.position] ?? " ";
    const isLoose = (character) => space.test(character) || punctuation.test(character);
    // Strong text may border on anything, as it must in scripts that have no spaces.
    const faces = (inner, outer) =>
      !space.test(inner) &&
      (isLoose(outer) || (mark[0] !== "_" && (mark.length > 1 || !punctuation.test(inner))));
    return { opens: faces(after, before), closes: faces(before, after) };
  }

  emphasis(mark) {
    if (mark[0] === "~" ? mark.length !== 2 : mark.length > 3) return this.nodes.push(mark);
    const { opens, closes } = this.sides(mark);
    let left = mark;
    for (let inside; closes && left && (inside = this.cut(mark[0])); ) {
      const { at } = this.openers.at(-1);
      const used = Math.min(2, left.length, this.nodes[at].length);
      this.nodes[at] = this.nodes[at].slice(used);
      if (!this.nodes[at]) this.openers.pop();
      this.nodes.push(element(mark[0] === "~" ? "del" : used === 2 ? "strong" : "em", {}, inside));
      left = left.slice(used);
    }
    if (left && opens) this.open(mark[0], left);
    else this.nodes.push(left);
  }

  closeLink() {
    const index = this.openers.findLastIndex((opener) => opener.mark === "[");
    destination.lastIndex = this.position;
    const found = index >= 0 && destination.exec(this.text);
    if (!found || !link(found[1], [])) {
      if (index >= 0) this.openers.splice(index, 1);
      return this.nodes.push("]");
    }
    const inside = this.cut("[").filter((node) => node !== "");
    this.openers = this.openers.filter((opener) => opener.mark !== "["); // no link holds another
    this.nodes.pop();
    this.nodes.push(
      link(
        found[1],
        inside.map((node) => (node.tagName === "A" ? node.textContent : node)),
      ),
    );
    this.position = destination.lastIndex;
  }

  // A bare address does not take the sentence's punctuation with it.
  address(mark) {
    if (mark[0] === "<" && mark.endsWith(">")) return this.nodes.push(link(mark.slice(1, -1), []));
    const start = mark[0] === "<" ? 1 : 0;
    const endings = mark.includes("(") ? ".,;:!?'\">" : ".,;:!?'\">)";
    let end = mark.length;
    while (endings.includes(mark[end - 1])) end--;
    this.nodes.push(mark.slice(0, start), link(mark.slice(start, end), []), mark.slice(end));
  }
}

export const inline = (text) => new Reader(text).read();
