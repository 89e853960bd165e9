// What opens over the conversation: its changes, its context and cost, and the model.

import { get, render } from "./api.js";
import { button, byId, counted, h, showRendered, table } from "./dom.js";

const dialog = byId("panel");
dialog.querySelector("header button").addEventListener("click", () => dialog.close());
dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());

export function show(title, content, { wide = false } = {}) {
  byId("panel-title").textContent = title;
  byId("panel-body").replaceChildren(...content);
  dialog.classList.toggle("wide", wide);
  if (!dialog.open) dialog.showModal();
  (dialog.querySelector("input, .primary") ?? byId("panel-body")).focus();
}

/** A card for each file of a diff that git made. */
export async function diffCards(diff) {
  const html = await render(diff, "diff");
  const cards = [];
  let isInHeader = false;
  for (const row of [...showRendered(h("div"), html).children]) {
    const line = row.textContent;
    if (line.startsWith("diff --git ") || !cards.length) {
      isInHeader = line.startsWith("diff --git ");
      const name = isInHeader ? line.replace(/^diff --git .* "?b\/|"$/g, "").replace(/\\(["\\])/g, "$1") : "Changes";
      cards.push(h("details.call", { open: true }, h("summary", h("code", name)), h("div.diff")));
    }
    if (line.startsWith("@@")) isInHeader = false;
    if (!(isInHeader && /^(diff|index|---|\+\+\+) /.test(line))) cards.at(-1).lastChild.append(row);
  }
  return cards;
}

export async function showChanges(base) {
  const { diff } = await get(`${base}/diff`);
  if (!diff) return show("Changes", [h("p", "This conversation has changed no files.")]);
  const cards = await diffCards(diff);
  show(`Changes to ${counted(cards.length, "file")}`, cards, { wide: true });
}

export async function showUsage(base, cost) {
  const { total, window, compacts_at, sources } = await get(`${base}/context`);
  const number = (value) => value.toLocaleString("en");
  const figure = (name, value, note) => h("div", h("dt", name), h("dd", h("b", value), h("small", note)));
  const source = ([name, size]) => [h("span", name), h("progress", { value: size, max: total }), h("code", number(size))];
  show("Context and cost", [
    h(
      "dl.totals",
      figure("Context", `${number(total)} tokens`, `of ${number(window)}; compacts near ${number(compacts_at)}`),
      figure("Cost", cost, "as /cost counts it"),
    ),
    h("div.sources", Object.entries(sources).flatMap(source)),
  ]);
}

/** A form of one field. It stays open, and says why, if `accept` throws. */
function ask(title, advice, field, label, accept, ...more) {
  const problem = h("p.bad", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      await accept(field.value.trim());
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  show(title, [h("p", advice), h("form.answers", { onsubmit }, field, h("button.primary", label), ...more), problem]);
}

export function askForModel(current, names, accept) {
  const field = h("input", { list: "models", placeholder: current, "aria-label": "Model", required: true });
  const options = h("datalist", { id: "models" }, names.map((value) => h("option", { value })));
  ask("Model", "Choose a model, or type any name. The conversation is kept.", field, "Use", accept, options);
}

/** Closes, then calls `action`, if the button with `label` is pressed. */
export function confirm(title, content, label, action) {
  const close = () => dialog.close();
  const accept = () => {
    close();
    action();
  };
  show(title, [...content, h("div.answers", button("button.primary", label, accept), button("button", "Keep it", close))]);
}

export function confirmUndo(lastPrompt, undo) {
  const advice = h("p", "The files go back to how they were before this message, and it leaves the conversation.");
  confirm("Undo the last turn?", [h("div.prompt.prose", lastPrompt), advice], "Undo it", undo);
}

/** One part of what a /command had to say. */
export async function commandOutput(part) {
  if (part.kind === "rows") return table(part.rows);
  if (part.kind === "diff") return h("div", await diffCards(part.diff));
  return h(part.kind === "verbatim" ? "div.code" : "p", part.text);
}
