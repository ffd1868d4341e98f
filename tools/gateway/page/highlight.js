// Colours comments, strings, numbers and keywords, by what most languages have in common. An
// unfinished string or comment runs to its line's or the text's end, so one pass is enough.

import { element } from "./dom.js";

const MOST_CHARACTERS = 50000;

const comments = [
  [
    /^(py|python|sh|bash|zsh|fish|shell|ruby|rb|perl|r|yaml|yml|toml|ini|make|makefile|dockerfile)$/,
    /#.*/,
  ],
  [
    /^(c|h|cpp|c\+\+|cs|csharp|cuda|glsl|go|java|javascript|js|jsx|json|kotlin|php|rust|rs|swift|ts|tsx|typescript|zig)$/,
    /\/\/.*|\/\*[^]*?(?:\*\/|$)/,
  ],
  [/^(sql|lua|haskell)$/, /--.*/],
];
const string = /"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n]){0,200}'/;
const number = /\b\d[\w.]*/;
const word = /[A-Za-z_]\w*/;

const keywords = new Set(
  `and as async await bool break case catch char class const continue def
  default do done double elif else end enum esac except export extends false False fi finally float
  fn for from func function if impl import in int interface is lambda let local match mut new nil
  None not null or package pass private pub public raise return self static struct switch then this
  throw true True try typedef unsigned use var void while with yield
  AND AS BY CREATE DELETE FROM GROUP INSERT INTO JOIN ON OR ORDER SELECT SET TABLE UPDATE WHERE`.split(
    /\s+/,
  ),
);

export function highlight(code, language) {
  const comment = comments.find(([names]) => names.test(language.toLowerCase()))?.[1];
  if (!comment || code.length > MOST_CHARACTERS) return [code];
  const kinds = Object.entries({ comment, string, number, word });
  const pattern = new RegExp(kinds.map(([, { source }]) => `(${source})`).join("|"), "g");
  const nodes = [];
  let position = 0;
  for (const found of code.matchAll(pattern)) {
    const [kind] = kinds.find((_, at) => found[at + 1] !== undefined);
    if (kind === "word" && !keywords.has(found[0])) continue;
    nodes.push(code.slice(position, found.index), element("span", { class: kind }, found[0]));
    position = found.index + found[0].length;
  }
  return [...nodes, code.slice(position)];
}
