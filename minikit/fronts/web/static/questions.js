// A card for each open question. Answers go to `${base}/answers`, and the stream tells every tab.

import { post, render } from "./api.js";
import { button, h, showRendered } from "./dom.js";

const HEADINGS = { permission: "Permission", plan: "Plan", choice: "Question", trust: "Trust", approval: "Approval" };
const FORMS = { choice: choiceForm, approval: outputForm };

export class Questions {
  #root;
  #base;
  #onLeave;
  #cards = new Map();
  #settled = new Set();

  /** `onLeave` is called when the card that had the focus goes. */
  constructor(root, base, onLeave = () => {}) {
    this.#root = root;
    this.#base = base;
    this.#onLeave = onLeave;
    root.replaceChildren();
  }

  get isWaiting() {
    return this.#cards.size > 0;
  }

  add(event) {
    if (event.type === "Asked") this.show(event.question, event.html);
    if (event.type === "Answered") this.#settle(event.question_id);
    if (event.type === "FromSubagent" && event.event.type !== "Finished") this.add(event.event);
    if (["Finished", "Reset"].includes(event.type)) [...this.#cards.keys()].forEach((id) => this.#settle(id));
    if (event.type === "Reset") this.#settled.clear();
  }

  /** The card never takes the focus, so that a key meant for a message cannot approve anything. */
  show(question, html) {
    if (this.#cards.has(question.id) || this.#settled.has(question.id)) return;
    const answer = async (body) => {
      await post(`${this.#base}/answers`, { question_id: question.id, ...body });
      this.#settle(question.id);
    };
    this.#cards.set(question.id, this.#root.appendChild(questionCard(question, html, answer)));
  }

  #settle(id) {
    const card = this.#cards.get(id);
    const hadFocus = card?.contains(document.activeElement);
    card?.remove();
    this.#cards.delete(id);
    this.#settled.add(id);
    if (hadFocus) this.#onLeave();
  }
}

function questionCard(question, html, answer) {
  const problem = h("p.bad", { role: "alert" });
  const give = (body) => answer(body).catch((error) => (problem.textContent = error.message));
  return h(
    "section.question",
    { "aria-label": "Question" },
    h("p.eyebrow", HEADINGS[question.kind] ?? "Question"),
    h("h2.prose", question.text),
    question.detail && detail(question, html),
    (FORMS[question.kind] ?? approvalForm)(question, give),
    problem,
  );
}

function detail({ detail: text, detail_kind: kind }, html) {
  const element = h(`div.detail.${kind}`, { tabindex: 0 }, h("div.code", text));
  if (html) return showRendered(element, html);
  render(text, kind).then((made) => showRendered(element, made), () => {}); // or else it stays plain
  return element;
}

function form(onSubmit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit();
  };
  return h("form", { onsubmit }, ...children);
}

function approvalForm({ rules, isForJob }, give) {
  const words = h("input", { placeholder: "Or say what to do instead", "aria-label": "What to do instead" });
  return form(
    () => give({ approved: false, feedback: words.value.trim() }),
    h(
      "div.answers",
      button("button.primary", "Yes", () => give({ approved: true })),
      rules.length > 0 && button("button", isForJob ? "Always, for this job" : "Always", () => give({ approved: true, always: true })),
      words,
      h("button", "No"),
    ),
    rules.length > 0 && h("p.quiet", isForJob ? "Until this job ends, that allows " : "Always saves ", h("code", rules.join(", "))),
  );
}

/** For the output of a workflow's step. Words that go with a yes replace that output. */
function outputForm({ detail: output }, give) {
  const words = h("textarea", { rows: 5, "aria-label": "The step's output" }, output);
  const editor = h("details", h("summary.quiet", "Edit it first"), h("div.field", words));
  // Empty feedback approves the original, so an emptied box cannot be sent.
  words.required = output !== "";
  words.oninvalid = () => (editor.open = true);
  return form(
    () => give({ approved: true, feedback: words.value === words.defaultValue ? "" : words.value }),
    editor,
    h("div.answers", h("button.primary", "Approve"), button("button", "Reject", () => give({ approved: false }))),
  );
}

function choiceForm({ choices, multiple }, give) {
  const words = h("input", { placeholder: "Or answer in your own words", "aria-label": "Your own answer" });
  const boxes = choices.map(({ label }) => h("input", { type: multiple ? "checkbox" : "radio", name: "choice", value: label }));
  const submit = () => {
    const chosen = boxes.filter((box) => box.checked).map((box) => box.value);
    const own = words.value.trim();
    const feedback = multiple ? [...chosen, own].filter(Boolean).join(", ") : own || chosen[0];
    if (feedback) give({ approved: true, feedback });
    else words.focus();
  };
  return form(
    submit,
    choices.map(({ label, description }, index) => h("label.choice", boxes[index], h("b", label), h("span.quiet", description))),
    h("div.answers", words, h("button.primary", "Answer"), button("button", "Skip", () => give({ approved: false }))),
  );
}
