// The LaTeX that chat models commonly write, as MathML, which browsers typeset by themselves. A
// formula with anything else in it is shown as it was written, since half of one would mislead.

import { element, mathElement as make } from "./dom.js";

const MOST_DEPTH = 32;

const pairs = (text) => new Map(text.split(/\s+/).map((pair) => pair.split("=")));

const letters = pairs(`alpha=α beta=β gamma=γ delta=δ epsilon=ϵ varepsilon=ε zeta=ζ eta=η theta=θ
  iota=ι kappa=κ lambda=λ mu=μ nu=ν xi=ξ pi=π rho=ρ sigma=σ tau=τ upsilon=υ phi=ϕ varphi=φ chi=χ
  psi=ψ omega=ω Gamma=Γ Delta=Δ Theta=Θ Lambda=Λ Xi=Ξ Pi=Π Sigma=Σ Phi=Φ Psi=Ψ Omega=Ω infty=∞
  partial=∂ nabla=∇ hbar=ℏ ell=ℓ emptyset=∅ angle=∠ triangle=△ top=⊤ %=% $=$ #=# &=& _=_`);
const operators = pairs(`times=× cdot=⋅ div=÷ pm=± mp=∓ circ=∘ ast=∗ otimes=⊗ oplus=⊕ le=≤ leq=≤
  ge=≥ geq=≥ ne=≠ neq=≠ ll=≪ gg=≫ approx=≈ sim=∼ equiv=≡ cong=≅ propto=∝ perp=⊥ parallel=∥ mid=∣
  in=∈ notin=∉ subset=⊂ subseteq=⊆ supset=⊃ cup=∪ cap=∩ setminus=∖ forall=∀ exists=∃ neg=¬ land=∧
  wedge=∧ lor=∨ vee=∨ to=→ rightarrow=→ leftarrow=← leftrightarrow=↔ Rightarrow=⇒ Leftarrow=⇐
  Leftrightarrow=⇔ implies=⟹ iff=⟺ mapsto=↦ ldots=… dots=… cdots=⋯ vdots=⋮ ddots=⋱ prime=′ sum=∑
  prod=∏ int=∫ iint=∬ oint=∮ bigcup=⋃ bigcap=⋂ langle=⟨ rangle=⟩ lfloor=⌊ rfloor=⌋ lceil=⌈ rceil=⌉
  {={ }=} |=‖ bmod=mod mod=mod`);
const functions = new Set(
  `sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh log ln exp
  det dim gcd deg arg lim max min sup inf`.split(/\s+/),
);
const withLimits = new Set(["∑", "∏", "⋃", "⋂", "lim", "max", "min", "sup", "inf"]);
const accents = pairs("hat=^ bar=¯ overline=‾ vec=→ dot=˙ ddot=¨ tilde=~");
const spaces = new Map(
  Object.entries({ ",": 0.17, ":": 0.22, ";": 0.28, " ": 0.3, "!": 0, quad: 1, qquad: 2 }),
);
const doubleStruck = pairs("N=ℕ Z=ℤ Q=ℚ R=ℝ C=ℂ P=ℙ E=𝔼");
const plainSigns = pairs("-=− '=′ *=∗");
const environments = new Map(
  Object.entries({
    matrix: "",
    pmatrix: "()",
    bmatrix: "[]",
    vmatrix: "||",
    cases: "{",
    aligned: "",
    align: "",
    "align*": "",
  }),
);

class Unknown extends Error {}

function need(value) {
  if (!value) throw new Unknown();
  return value;
}

const row = (children) => make("mrow", {}, children);
const fence = (sign) => sign && make("mo", { stretchy: "true" }, sign);
const upright = (text) => make("mi", { mathvariant: "normal" }, text);

const fraction = (reader) => make("mfrac", {}, reader.argument(), reader.argument());
const prose = (reader) => make("mtext", {}, reader.text().replaceAll(" ", "\u00a0"));
const roman = (reader) => upright(need(reader.text().match(/^[\w ]+$/))[0]);
const styled = (name) => (reader) => make("mrow", { class: name }, reader.argument());
const nothing = () => row([]);

const commands = new Map(
  Object.entries({
    frac: fraction,
    dfrac: fraction,
    tfrac: fraction,
    text: prose,
    textbf: prose,
    textit: prose,
    mathrm: roman,
    operatorname: roman,
    mathbf: styled("bold"),
    boldsymbol: styled("bold"),
    boxed: styled("boxed"),
    displaystyle: nothing,
    big: nothing,
    Big: nothing,
    bigg: nothing,
    Bigg: nothing,
    mathbb: (reader) => upright(need(doubleStruck.get(reader.text()))),
    binom: (reader) =>
      row([
        fence("("),
        make("mfrac", { linethickness: 0 }, reader.argument(), reader.argument()),
        fence(")"),
      ]),
    sqrt(reader) {
      const index = reader.skip("[") && reader.sequence("]");
      return index
        ? make("mroot", {}, reader.argument(), index)
        : make("msqrt", {}, reader.argument());
    },
    left: (reader) => row([reader.delimiter(), reader.sequence("\\right"), reader.delimiter()]),
    begin: (reader) => reader.table(),
  }),
);

class Reader {
  at = 0;
  depth = 0;

  constructor(source) {
    this.tokens = source.match(/\\(?:[A-Za-z]+|[^])|[^]/gu) ?? [];
  }

  peek() {
    while (this.tokens[this.at]?.trim() === "") this.at++;
    return this.tokens[this.at];
  }

  take() {
    need(this.peek());
    return this.tokens[this.at++];
  }

  skip(token) {
    return this.peek() === token && this.take();
  }

  // Up to one of the ends, which is taken too and left in `end`. Undefined is the formula's end.
  sequence(...ends) {
    const children = [];
    while (!ends.includes(this.peek())) children.push(this.scripted());
    this.end = this.tokens[this.at++];
    return row(children);
  }

  text() {
    need(this.skip("{"));
    const end = this.tokens.indexOf("}", this.at);
    need(end >= 0);
    const text = this.tokens.slice(this.at, end).join("");
    this.at = end + 1;
    return need(!/[\\{]/.test(text) && text);
  }

  delimiter() {
    const token = this.take();
    return token !== "." && fence(token.length > 1 ? need(operators.get(token.slice(1))) : token);
  }

  table() {
    const name = this.text();
    need(environments.has(name));
    const rows = [[]];
    do {
      rows.at(-1).push(make("mtd", {}, this.sequence("&", "\\\\", "\\end")));
      if (this.end === "\\\\") rows.push([]);
    } while (this.end !== "\\end");
    need(this.text() === name);
    const [before, after] = environments.get(name);
    const kind = name.startsWith("align") ? "aligned" : name;
    const table = make(
      "mtable",
      { class: kind },
      rows.map((cells) => make("mtr", {}, cells)),
    );
    return row([fence(before), table, fence(after)]);
  }

  command(name) {
    if (letters.has(name)) return make("mi", {}, letters.get(name));
    if (operators.has(name)) return make("mo", { stretchy: "false" }, operators.get(name));
    if (functions.has(name)) return make("mo", { lspace: "0.17em", rspace: "0.17em" }, name);
    if (spaces.has(name)) return make("mspace", { width: `${spaces.get(name)}em` });
    if (!accents.has(name)) return need(commands.get(name))(this);
    return make("mover", { accent: "true" }, this.argument(), make("mo", {}, accents.get(name)));
  }

  symbol(token) {
    if (token === "{") return this.sequence("}");
    if (token[0] === "\\") return this.command(token.slice(1));
    if (/\d/.test(token)) return make("mn", {}, token);
    if (/\p{L}/u.test(token)) return make("mi", {}, token);
    need(!"}&^_".includes(token));
    return make("mo", { stretchy: "false" }, plainSigns.get(token) ?? token);
  }

  // One token or group, so that \frac12 is a half.
  argument() {
    need(++this.depth <= MOST_DEPTH);
    const node = this.symbol(this.take());
    this.depth--;
    return node;
  }

  // Digits and what stands between them, as in 1,000.5, are one number.
  restOfNumber() {
    const start = this.at;
    const isDigit = (at) => /^\d$/.test(this.tokens[at]);
    while (isDigit(this.at) || (/^[.,]$/.test(this.tokens[this.at]) && isDigit(this.at + 1)))
      this.at++;
    return this.tokens.slice(start, this.at).join("");
  }

  scripted() {
    const base = this.argument();
    if (base.localName === "mn") base.append(this.restOfNumber());
    let below = this.skip("_") && this.argument();
    const above = this.skip("^") && this.argument();
    below ||= this.skip("_") && this.argument();
    if (!below && !above) return base;
    const hasLimits = base.localName === "mo" && withLimits.has(base.textContent);
    if (hasLimits) base.setAttribute("movablelimits", "true");
    const names = hasLimits ? ["munderover", "munder", "mover"] : ["msubsup", "msub", "msup"];
    return make(names[below && above ? 0 : below ? 1 : 2], {}, base, below, above);
  }
}

// `written` has its delimiters: $, $$, \( or \[.
export function formula(written) {
  const size = /^\$[^$]/.test(written) ? 1 : 2;
  const isBlock = /^(\$\$|\\\[)/.test(written);
  try {
    const content = new Reader(written.slice(size, -size)).sequence(undefined);
    return make("math", { display: isBlock && "block" }, content);
  } catch (error) {
    if (!(error instanceof Unknown)) throw error;
    return element("span", { class: "latex" }, written);
  }
}
