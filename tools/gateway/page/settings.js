// The visitor's settings, over those of --ui-config, and the dialog that changes them. They have
// the names that llama-server's page uses, so one --ui-config serves both.

import { element, find } from "./dom.js";

const themes = { system: "As the system", light: "Light", dark: "Dark" };
const thinking = { "": "As the model", on: "On", off: "Off" };
const yesOrNo = { true: "Yes", false: "No" };

const fields = {
  systemMessage: { label: "System message", rows: 3 },
  temperature: { label: "Temperature", number: { min: 0, step: "any" } },
  max_tokens: { label: "Most tokens", number: { min: -1 } },
  top_k: { label: "Top k", number: { min: 0 } },
  top_p: { label: "Top p", number: { min: 0, max: 1, step: "any" } },
  min_p: { label: "Min p", number: { min: 0, max: 1, step: "any" } },
  repeat_penalty: { label: "Repeat penalty", number: { min: 0, step: "any" } },
  thinking: { label: "Reasoning", choices: thinking },
  theme: { label: "Theme", choices: themes, initial: "system" },
  sendOnEnter: { label: "Enter sends", choices: yesOrNo, initial: true },
  custom: { label: "More request fields, as JSON", rows: 2, placeholder: '{"seed": 1}' },
  apiKey: { label: "API key", secret: true },
};

// Those that go into a request under their own names.
const samplers = `temperature max_tokens top_k top_p min_p repeat_penalty repeat_last_n typ_p
  presence_penalty frequency_penalty dynatemp_range dynatemp_exponent xtc_probability xtc_threshold
  dry_multiplier dry_base dry_allowed_length dry_penalty_last_n samplers`.split(/\s+/);

// Servers under different prefixes of one host keep apart.
export const storageName = `bulkhead-1 ${new URL(".", location).pathname}`;

// A browser may forbid storage. The settings then last until the page is closed.
function load() {
  try {
    return JSON.parse(localStorage.getItem(storageName)) ?? {};
  } catch {
    return {};
  }
}

let own = load();
let fromServer = {};

function fallback(name) {
  const value = fromServer[name] ?? fields[name]?.initial ?? "";
  return name === "custom" && typeof value === "object" ? JSON.stringify(value) : value;
}

export const setting = (name) => own[name] ?? fallback(name);
export const isOn = (name) => String(setting(name)) === "true";

function applyTheme() {
  document.documentElement.dataset.theme = setting("theme");
}

// Only what differs from the server's is kept, so that later changes there still arrive.
export function change(values) {
  own = { ...own, ...load(), ...values };
  for (const [name, value] of Object.entries(values))
    if (String(value) === String(fallback(name))) delete own[name];
  applyTheme();
  try {
    localStorage.setItem(storageName, JSON.stringify(own));
  } catch (error) {
    console.warn("The settings cannot be stored:", error);
  }
}

export function takeServerSettings(values) {
  fromServer = values ?? {};
  applyTheme();
}

function parseCustom(text) {
  const value = JSON.parse(text.trim() || "{}");
  if (value?.constructor !== Object) throw new Error('Expected an object, such as {"seed": 1}.');
  return value;
}

export function requestFields() {
  const request = {};
  for (const name of samplers) {
    const value = setting(name);
    if (value !== "") request[name] = name === "samplers" ? value : Number(value);
  }
  if (setting("thinking"))
    request.chat_template_kwargs = { enable_thinking: setting("thinking") === "on" };
  return { ...request, ...parseCustom(setting("custom")) };
}

function makeControl(name, { rows, number, choices, placeholder }) {
  if (rows) return element("textarea", { name, rows, placeholder });
  if (number) return element("input", { name, type: "number", ...number });
  if (!choices)
    return element("input", { name, type: "password", pattern: "[ -~]*", autocomplete: "off" });
  const options = Object.entries(choices).map(([value, text]) =>
    element("option", { value }, text),
  );
  return element("select", { name }, options);
}

export function startSettings() {
  const dialog = find("#settings");
  const form = find("form", dialog);
  const controls = form.elements;
  for (const [name, field] of Object.entries(fields))
    find(".fields", form).append(
      element(
        "label",
        { class: (field.rows || field.secret) && "wide" },
        field.label,
        makeControl(name, field),
      ),
    );
  const show = (valueOf) => {
    for (const name in fields) controls[name].value = valueOf(name);
    controls.custom.setCustomValidity("");
  };

  find("#open-settings").addEventListener("click", () => {
    show(setting);
    dialog.showModal();
  });
  controls.restore.addEventListener("click", () =>
    show((name) => (fields[name].secret ? controls[name].value : fallback(name))),
  );
  controls.cancel.addEventListener("click", () => dialog.close());
  controls.custom.addEventListener("input", () => {
    try {
      parseCustom(controls.custom.value);
      controls.custom.setCustomValidity("");
    } catch (error) {
      controls.custom.setCustomValidity(error.message);
    }
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    change(Object.fromEntries(new FormData(form)));
    dialog.close();
  });
  applyTheme();
}
