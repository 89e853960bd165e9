// One open job: it joins the stream to the timeline, and draws the job's state and questions.

import { get, post } from "./api.js";
import { byId, counted, dollars, h, soon, withoutTerminalCodes } from "./dom.js";
import { showConnection } from "./notices.js";
import { Questions } from "./questions.js";
import { info } from "./session.js";
import { EventStream } from "./stream.js";
import { Timeline } from "./timeline.js";

export const STATES = {
  queued: "Queued",
  running: "Running",
  waiting: "Needs you",
  done: "Done",
  failed: "Failed",
  cancelled: "Cancelled",
  rejected: "Rejected",
  limit: "At its limit",
};
const ENDED = ["done", "failed", "cancelled"];
const LIMIT_REASONS = /^(max_(?!attempts)|repeating|output_limit)/;
const CHANGE_STATE = ["RunStarted", "Asked", "Answered", "Finished", "Reset"];
const POLL = 1500; // milliseconds; a job can change its state with no event, as when its worker dies

/** The API counts a rejection and a limit as failures, but nothing went wrong in either. */
export function shownStatus({ status, reason }) {
  if (status !== "failed") return status;
  if (reason === "rejected") return "rejected";
  return LIMIT_REASONS.test(reason) ? "limit" : "failed";
}

export class Job {
  #state = null;
  #host;
  #timeline = new Timeline(byId("timeline"), info.folder);
  #questions;
  #stream;
  #requests = 0;
  #drawnRequest = 0;
  #isClosed = false;
  #refreshSoon = soon(() => this.refresh(), 100);
  #poll = soon(() => this.refresh(), POLL);

  /** The host has `listChanged()`, `redrawing()`, `continued()` and `gone()`. */
  constructor(id, host) {
    this.id = id;
    this.base = `api/jobs/${encodeURIComponent(id)}`;
    this.#host = host;
    this.#questions = new Questions(byId("questions"), this.base, () => byId("standing").focus());
    this.#stream = new EventStream(this.base, {
      events: (events) => this.#take(events),
      connected: () => showConnection(""),
      dropped: (error) => this.#dropped(error),
      gone: host.gone,
    });
    this.refresh();
  }

  close() {
    this.#isClosed = true;
    this.#stream.close();
  }

  async cancel() {
    await post(`${this.base}/cancel`);
    await this.refresh();
    if (!this.#isClosed && !this.#hasEnded) this.#timeline.append(h("p.note", "Cancelling. Its worker has been told to stop."));
  }

  get request() {
    return this.#state.request;
  }

  get leftOut() {
    return leftOutNote(this.#state.outcome);
  }

  get #hasEnded() {
    return ENDED.includes(this.#state?.status);
  }

  async refresh() {
    if (this.#isClosed) return;
    const request = ++this.#requests;
    const state = await get(this.base).catch(() => null); // the stream reports a lost connection
    if (this.#isClosed) return;
    if (state && request > this.#drawnRequest) {
      this.#drawnRequest = request;
      this.#adopt(state);
    }
    if (!this.#hasEnded || this.#state.can_continue) this.#poll();
  }

  #adopt(state) {
    if (JSON.stringify(state) === JSON.stringify(this.#state)) return;
    if (this.#state?.can_continue) return this.#host.continued(); // perhaps in another tab
    this.#showQuestions(state.questions);
    this.#state = state;
    if (state.status === "cancelled") this.#timeline.endRun();
    drawJob(state, this.#hasEnded);
    this.#host.listChanged();
  }

  // From the state and not from events, since a job's question outlasts the run that asked it.
  #showQuestions(open) {
    const closed = (this.#state?.questions ?? []).filter(({ id }) => !open.some((question) => question.id === id));
    for (const { id } of closed) this.#questions.add({ type: "Answered", question_id: id });
    for (const question of open) this.#questions.show({ ...question, isForJob: true });
  }

  #take(events) {
    for (const event of events) {
      if (event.type === "Reset") this.#host.redrawing();
      // A reply that is still open here was cut off with its worker, and the next must not join it.
      if (event.type === "RequestStarted") this.#timeline.endRun();
      if (event.type.startsWith("Step")) workflowEntries(event).forEach((entry) => this.#timeline.append(entry));
      // The end of a run need not be the end of the job, whose outcome is drawn from its state.
      if (event.type !== "Finished") this.#timeline.add(event);
      else if (event.outcome.status !== "paused") this.#timeline.endRun();
    }
    if (events.some((event) => CHANGE_STATE.includes(event.type))) this.#refreshSoon();
  }

  async #dropped(error) {
    if (error) return showConnection(`Reconnecting… ${error.status ? error.message : "Your place is kept."}`);
    await this.refresh();
    if (this.#hasEnded) this.#stream.close();
  }
}

function workflowEntries({ type, summary, detail, outcome, next }) {
  const entry = (heading, body) => h("section.workflow", h("h2", heading), body);
  if (type === "StepFinished" && next === null) return [entry(summary), entry("Result", h("div.prose.result", outcome.text))];
  return [entry(summary, detail && h(type === "StepChecked" ? "div.code" : "div.prose", withoutTerminalCodes(detail)))];
}

/** Clears what was drawn of a job. */
export function drawNoJob(title) {
  for (const id of ["timeline", "questions"]) byId(id).replaceChildren();
  for (const id of ["actions", "standing"]) byId(id).hidden = true;
  byId("title").textContent = title;
  document.title = "Jobs · mini-agent";
}

function drawJob(state, hasEnded) {
  const { id, title, attempts, outcome } = state;
  const status = shownStatus(state);
  byId("title").textContent = title;
  document.title = `${STATES[status]} · ${title.slice(0, 60)} · mini-agent`;
  byId("report").href = `report#jobs/${id}`;
  for (const part of ["actions", "standing"]) byId(part).hidden = false;
  for (const part of ["changes", "download", "delete", "again"]) byId(part).hidden = !hasEnded;
  byId("report").hidden = !attempts;
  if (hasEnded && document.activeElement === byId("cancel")) byId("standing").focus();
  byId("cancel").hidden = hasEnded;
  byId("continue").hidden = !state.can_continue;
  const path = state.steps.filter(({ type }) => type === "StepStarted").map(({ step }) => step);
  byId("standing-words").replaceChildren(
    h("p", h(`span.state.${status}`, STATES[status]), " ", h("span.quiet", remarks(state, status).join(" "))),
    h("p.prose", state.status === "failed" && outcome.text),
    h("p.prose.quiet", path.length > 0 && `Steps: ${path.join(" → ")}`),
    leftOutNote(outcome),
  );
}

function leftOutNote(outcome) {
  const names = outcome?.changes.left_out ?? [];
  return h("p.prose", names.length > 0 && `Changed, but left out of the patch because git ignores them: ${names.join(", ")}`);
}

function remarks({ outcome, cost_usd, can_continue }, status) {
  const { added = [], modified = [], deleted = [] } = outcome?.changes ?? {};
  const changed = added.length + modified.length + deleted.length;
  return [
    status === "queued" && "It starts when a worker is free.",
    status === "running" && "It goes on if you close this page.",
    status === "failed" && "Put the cause right, and submit it again.",
    can_continue && "Continue gives it as much again.",
    changed > 0 && `Changed ${counted(changed, "file")} in its copy. Download the patch to apply it.`,
    cost_usd > 0 && `Cost ${dollars(cost_usd)}.`,
  ].filter(Boolean);
}
