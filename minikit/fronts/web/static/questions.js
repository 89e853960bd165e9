// A card for each open question. Answers go to `${base}/answers`, and the stream tells every tab.

import { post, render } from "./api.js";
import { button, h, recall, remember, showRendered } from "./dom.js";

const HEADINGS = { permission: "Permission", plan: "Plan", choice: "Question", trust: "Trust", approval: "Approval" };
const READING_TIME = 700; // milliseconds, which is longer than a double click
const FORMS = { choice: choiceForm, approval: outputForm };

export class Questions {
  #root;
  #base;
  #onLeave;
  #onUnsent;
  #timer = null; // while the cards are too new to have been read
  #cards = new Map();
  #settled = new Set();

  /** `onLeave` is called when the card that had the focus goes, and `onUnsent` with any words left in one. */
  constructor(root, base, onLeave = () => {}, onUnsent = () => {}) {
    this.#root = root;
    this.#base = base;
    this.#onLeave = onLeave;
    this.#onUnsent = onUnsent;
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
      const isInWords = body.feedback && (!body.approved || question.kind === "choice");
      if (this.#timer && !isInWords) return;
      const draft = takeDraft(question.id); // now, since the stream may settle it before the reply comes
      try {
        await post(`${this.#base}/answers`, { question_id: question.id, ...body });
      } catch (error) {
        if (this.#cards.has(question.id)) keepDraft(question.id, draft);
        else if (draft) this.#onUnsent(draft);
        throw error;
      }
      if (draft && !body.feedback) this.#onUnsent(draft);
      this.#settle(question.id);
    };
    this.#cards.set(question.id, this.#root.appendChild(questionCard(question, html, answer)));
    this.#allowTimeToRead();
  }

  /** A card has come or moved, so a click that is on its way was meant for something else. */
  #allowTimeToRead() {
    const mark = (value) => this.#root.querySelectorAll("button").forEach((each) => (each.ariaDisabled = value));
    mark("true");
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#timer = null;
      mark(null);
    }, READING_TIME);
  }

  #settle(id) {
    const card = this.#cards.get(id);
    const hadFocus = card?.contains(document.activeElement);
    const draft = takeDraft(id);
    card?.remove();
    this.#cards.delete(id);
    this.#settled.add(id);
    if (card) this.#allowTimeToRead();
    if (draft) this.#onUnsent(draft);
    if (hadFocus) this.#onLeave();
  }
}

const keepDraft = (id, text) => remember(`answer:${id}`, text);

function takeDraft(id) {
  const text = recall(`answer:${id}`);
  if (text) keepDraft(id, "");
  return text?.trim();
}

/** The box for an answer in words. What is typed in it outlasts a reload. */
function answerBox(id, placeholder, label) {
  const oninput = ({ target }) => keepDraft(id, target.value);
  return h("input", { placeholder, "aria-label": label, value: recall(`answer:${id}`), oninput });
}

function questionCard(question, html, answer) {
  const problem = h("p.bad", { role: "alert" });
  const give = (body) => answer(body).catch((error) => (problem.textContent = error.message));
  const onkeydown = (event) => event.key === "Escape" && event.preventDefault(); // or it would stop the run
  return h(
    "section.question",
    { "aria-label": "Question", onkeydown },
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

function approvalForm({ id, rules, isForJob }, give) {
  const words = answerBox(id, "Or say what to do instead", "What to do instead");
  const decide = (decision) => give({ ...decision, feedback: words.value.trim() });
  return form(
    () => decide({ approved: false }),
    h(
      "div.answers",
      button("button.primary", "Yes", () => decide({ approved: true })),
      rules.length > 0 && button("button", isForJob ? "Always, for this job" : "Always", () => decide({ approved: true, always: true })),
      words,
      h("button", "No"),
    ),
    rules.length > 0 && h("p.quiet", isForJob ? "Until this job ends, that allows " : "Always saves ", h("code", rules.join(", "))),
  );
}

/** For the output of a workflow's step. Words that go with a yes replace that output. */
function outputForm({ id, detail: output }, give) {
  const draft = recall(`answer:${id}`);
  const oninput = ({ target }) => keepDraft(id, target.value);
  const words = h("textarea", { rows: 5, "aria-label": "The step's output", oninput }, output);
  const editor = h("details", h("summary.quiet", "Edit it first"), h("div.field", words));
  if (draft) words.value = draft;
  editor.open = Boolean(draft);
  // Empty feedback approves the original, so an emptied box cannot be sent.
  words.required = output !== "";
  words.oninvalid = () => (editor.open = true);
  return form(
    () => give({ approved: true, feedback: words.value === words.defaultValue ? "" : words.value }),
    editor,
    h("div.answers", h("button.primary", "Approve"), button("button", "Reject", () => give({ approved: false }))),
  );
}

function choiceForm({ id, choices, multiple }, give) {
  const words = answerBox(id, "Or answer in your own words", "Your own answer");
  const boxes = choices.map(({ label }) => h("input", { type: multiple ? "checkbox" : "radio", name: "choice", value: label }));
  const submit = () => {
    const chosen = boxes.filter((box) => box.checked).map((box) => box.value);
    const feedback = [...chosen, words.value.trim()].filter(Boolean).join(", ");
    if (feedback) give({ approved: true, feedback });
    else words.focus();
  };
  return form(
    submit,
    choices.map(({ label, description }, index) => h("label.choice", boxes[index], h("b", label), h("span.quiet", description))),
    h("div.answers", words, h("button.primary", "Answer"), button("button", "Skip", () => give({ approved: false }))),
  );
}
