// The form for a new job: its draft, its checks, and submitting it once.

import { send } from "./api.js";
import { byId, recall, remember } from "./dom.js";

const DRAFT = "job-draft";

export class JobForm {
  #form = byId("job-form");
  #fields = this.#form.elements;
  #key; // lasts as long as the draft is unchanged, so that sending it again gives the same job
  #onAccepted;

  /** `onAccepted` is given the job's id. */
  constructor(onAccepted) {
    this.#onAccepted = onAccepted;
    this.#restore(recall(DRAFT) ?? {});
    this.#form.addEventListener("input", () => this.#edited());
    this.#form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit().catch((error) => this.#refuse(error.message));
    });
  }

  setShown(isShown) {
    this.#form.hidden = !isShown;
    if (isShown) this.#fields.task.focus();
  }

  get #isWorkflow() {
    return this.#fields.kind.value === "workflow";
  }

  #restore({ kind = "prompt", task = "", workflow = "", attended = false, key = newKey() }) {
    this.#fields.kind.value = kind;
    this.#fields.task.value = task;
    this.#fields.workflow.value = workflow;
    this.#fields.attended.checked = Boolean(attended);
    this.#keep(key);
  }

  #edited() {
    this.#refuse("");
    this.#keep(newKey());
  }

  #keep(key) {
    this.#key = key;
    remember(DRAFT, { ...Object.fromEntries(new FormData(this.#form)), key });
    byId("workflow-field").hidden = !this.#isWorkflow;
  }

  #refuse(words) {
    byId("refusal").textContent = words;
    if (words) byId("refusal").scrollIntoView({ block: "center" });
  }

  async #submit() {
    if (this.#form.hidden) return;
    this.#refuse("");
    const key = this.#key;
    const response = await send("api/jobs", { method: "POST", body: this.#body(), headers: { "Idempotency-Key": key } });
    const { id } = await response.json();
    // A workflow is likely to be used again, so only the task goes. What was typed meanwhile stays.
    if (key === this.#key) this.#restore({ ...recall(DRAFT), task: "", key: newKey() });
    this.#onAccepted(id);
  }

  #body() {
    const { task, attended } = this.#fields;
    if (this.#isWorkflow) return { workflow: this.#workflow(), input: task.value, attended: attended.checked };
    if (task.value.trim()) return { prompt: task.value, attended: attended.checked };
    task.focus();
    throw new Error("The job has no task. Describe what is to be done.");
  }

  #workflow() {
    try {
      return JSON.parse(this.#fields.workflow.value);
    } catch (error) {
      this.#fields.workflow.focus();
      throw new Error(`The workflow is not valid JSON. Correct it, and submit again.\n${error.message}`);
    }
  }
}

// crypto.randomUUID is missing where the page is served over plain HTTP.
const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
