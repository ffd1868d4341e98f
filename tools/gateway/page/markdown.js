// Markdown's blocks, as chat models write them. Any beginning of a text is a text, since a reply
// is shown while it grows. Nesting is bounded, and time is linear in the text.
//
// A kind of block is a function of the lines and an index. If a block of its kind starts there, it
// returns where that ends and a function that makes its element.

import { copyButton, element } from "./dom.js";
import { highlight } from "./highlight.js";
import { inline } from "./inline.js";

const MOST_DEPTH = 12;

const fenceMark = /^( *)(`{3,}(?=[^`]{0,200}$)|~{3,}) *([^\s`]*)/;
const headingMark = /^ {0,3}(#{1,6}) +/;
const quoteMark = /^ {0,3}> ?/;
const itemMark = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;
const displayClosers = new Map(Object.entries({ $$: "$$", "\\[": "\\]" }));

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const unindent = (line, most) => line.slice(Math.min(indentOf(line), most));
const isRule = (line) => /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));

function skipWhile(lines, at, test) {
  while (at < lines.length && test(lines[at], at)) at++;
  return at;
}

function fence(lines, at) {
  const [, indent, mark, language] = lines[at].match(fenceMark) ?? [];
  if (!mark) return null;
  const closes = (line) => line.trim().startsWith(mark) && !line.trim().replaceAll(mark[0], "");
  const end = skipWhile(lines, at + 1, (line) => !closes(line));
  return [
    end + 1,
    () => {
      const code = lines
        .slice(at + 1, end)
        .map((line) => unindent(line, indent.length))
        .join("\n");
      return element(
        "figure",
        { class: "code" },
        element(
          "figcaption",
          {},
          element("span", {}, language),
          copyButton("Copy the code", () => code),
        ),
        element("pre", { tabindex: 0 }, element("code", {}, highlight(code, language))),
      );
    },
  ];
}

// A formula on lines of its own, which may well look like a list's.
function display(lines, at) {
  const closer = displayClosers.get(lines[at].trim());
  if (!closer) return null;
  const end = skipWhile(lines, at + 1, (line) => !line.includes(closer) && !isBlank(line)) + 1;
  return [end, () => element("p", {}, inline(lines.slice(at, end).join(" ").trim()))];
}

function heading(lines, at) {
  const found = lines[at].match(headingMark);
  // The page has the first two levels.
  const make = () =>
    element(`h${Math.min(found[1].length + 2, 6)}`, {}, inline(lines[at].slice(found[0].length)));
  return found && [at + 1, make];
}

const rule = (lines, at) => isRule(lines[at]) && [at + 1, () => element("hr")];

function quote(lines, at, depth) {
  if (depth >= MOST_DEPTH || !quoteMark.test(lines[at])) return null;
  const end = skipWhile(lines, at, (line) => quoteMark.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(quoteMark, ""));
  return [end, () => element("blockquote", {}, nested(inner(), depth))];
}

// Models indent loosely, so whatever lies two columns or more right of its mark is an item's.
function item(lines, at) {
  const [mark, indent] = lines[at].match(itemMark);
  const isInside = (line, index) =>
    isBlank(line) ||
    indentOf(line) >= indent.length + 2 ||
    (!isBlank(lines[index - 1]) && !itemMark.test(line) && !interrupts(lines, index));
  const end = skipWhile(lines, at + 1, isInside);
  const first = lines[at]
    .slice(mark.length)
    .replace(/^\[ \] /, "☐ ")
    .replace(/^\[x\] /i, "☑ ");
  return [end, [first, ...lines.slice(at + 1, end).map((line) => unindent(line, mark.length))]];
}

function list(lines, at, depth) {
  const markOf = (line) => !isRule(line) && line.match(itemMark)?.[2];
  const first = depth < MOST_DEPTH && markOf(lines[at]);
  if (!first) return null;
  const items = [];
  while (at < lines.length && (markOf(lines[at]) || "").at(-1) === first.at(-1)) {
    const [end, inner] = item(lines, at);
    items.push(inner);
    at = end;
  }
  const start = first.length > 1 && parseInt(first, 10);
  return [
    at,
    () =>
      element(
        start === false ? "ul" : "ol",
        { start },
        items.map((inner) => element("li", {}, nested(inner, depth))),
      ),
  ];
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\|/, "")
    .replace(/(?<!\\)\|$/, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("-")) return false;
  const rules = cellsOf(lines[at + 1]);
  return rules.length === cellsOf(lines[at]).length && rules.every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at) {
  if (!isTable(lines, at)) return null;
  const end = skipWhile(lines, at + 2, (line) => line.includes("|"));
  return [
    end,
    () => {
      const sides = cellsOf(lines[at + 1]).map(
        (cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"),
      );
      const row = (tag, line) =>
        element(
          "tr",
          {},
          cellsOf(line).map((cell, column) => element(tag, { class: sides[column] }, inline(cell))),
        );
      const body = element(
        "tbody",
        {},
        lines.slice(at + 2, end).map((line) => row("td", line)),
      );
      return element(
        "div",
        { class: "table", tabindex: 0 },
        element("table", {}, element("thead", {}, row("th", lines[at])), body),
      );
    },
  ];
}

function interrupts(lines, at) {
  const marks = [fenceMark, headingMark, quoteMark, itemMark];
  if (marks.some((mark) => mark.test(lines[at]))) return true;
  return displayClosers.has(lines[at].trim()) || isRule(lines[at]) || isTable(lines, at);
}

function paragraph(lines, at) {
  const end = skipWhile(
    lines,
    at + 1,
    (line, index) => !isBlank(line) && !interrupts(lines, index),
  );
  const text = () =>
    lines
      .slice(at, end)
      .map((line) => line.trim())
      .join("\n");
  return [end, () => element("p", { dir: "auto" }, inline(text()))];
}

const kinds = [fence, display, heading, rule, quote, list, table, paragraph];

function blocksOf(lines, depth) {
  const blocks = [];
  for (let at = 0; (at = skipWhile(lines, at, isBlank)) < lines.length; ) {
    let found;
    for (const kind of kinds) found ||= kind(lines, at, depth);
    const [end, make] = found;
    blocks.push({ source: lines.slice(at, end).join("\n"), make });
    at = end;
  }
  return blocks;
}

const nested = (lines, depth) => blocksOf(lines, depth + 1).map((block) => block.make());

const shownSources = new WeakMap();

// Makes the container show the text. Blocks that have not changed stay, and a selection in them.
export function showMarkdown(container, text) {
  const blocks = blocksOf(text.split(/\r\n?|\n/), 0);
  const shown = shownSources.get(container) ?? [];
  const kept = skipWhile(shown, 0, (source, at) => source === blocks[at]?.source);
  for (let count = shown.length; count > kept; count--) container.lastChild.remove();
  for (const block of blocks.slice(kept)) container.append(block.make());
  shownSources.set(
    container,
    blocks.map((block) => block.source),
  );
}
