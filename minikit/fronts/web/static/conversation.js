// One open conversation: it joins the stream to the timeline and the questions, and knows the state.

import { get } from "./api.js";
import { byId, dollars, h, soon } from "./dom.js";
import { Questions } from "./questions.js";
import { EventStream } from "./stream.js";
import { Timeline } from "./timeline.js";

const CHANGE_STATE = ["RunStarted", "Prompted", "Replied", "Asked", "Answered", "Compacted", "StateChanged", "Finished", "Reset"];

export class Conversation {
  state = null; // until the service has given it
  title = "";
  todos = [];
  #doing = "";
  #spent = 0;
  #hasUnpriced = false;
  #host;
  #stream;
  #commands = null;
  #isClosed = false;
  #refreshSoon = soon(() => this.refresh(), 100);
  #checkAgain = soon(() => this.#isClosed || this.refresh(), 3000); // no event says that it is free

  /** The host has `changed()`, `listChanged()`, `redrawing()`, `connection(words)`, `gone(error)` and `focus()`. */
  constructor(id, folder, host) {
    this.id = id;
    this.base = `api/conversations/${encodeURIComponent(id)}`;
    this.#host = host;
    this.timeline = new Timeline(byId("timeline"), folder);
    this.questions = new Questions(byId("questions"), this.base, host.focus);
    this.#stream = new EventStream(this.base, {
      events: (events) => this.#take(events),
      connected: () => {
        host.connection("");
        this.refresh();
      },
      dropped: (error) => host.connection(`Reconnecting… ${error?.status ? error.message : "Your place and draft are kept."}`),
      gone: host.gone,
    });
  }

  close() {
    this.#isClosed = true;
    this.#stream.close();
  }

  get activity() {
    if (this.questions.isWaiting) return "";
    return this.state?.is_running ? this.#doing || "Working" : "";
  }

  get cost() {
    if (!this.#hasUnpriced) return dollars(this.#spent);
    return this.#spent ? `${dollars(this.#spent)} + unknown` : "price unknown";
  }

  async commands() {
    return (this.#commands ??= (await get(`${this.base}/commands`)).commands);
  }

  /** Shows what a command said, which is no part of the transcript. */
  async addOutput(...content) {
    await this.refresh(); // also lets a redrawing that the command caused come first
    if (this.#isClosed) return;
    this.timeline.append(h("div.output", ...content));
    this.#host.changed();
  }

  async refresh() {
    const state = await get(this.base).catch(() => null); // the stream reports a lost connection
    if (!state || this.#isClosed) return;
    this.state = state;
    if (state.read_only) this.#checkAgain();
    state.questions.forEach((question) => this.questions.show(question));
    this.#host.changed();
    this.#host.listChanged();
  }

  #take(events) {
    for (const event of events) {
      if (event.type === "Reset") this.#forget();
      this.timeline.add(event);
      this.questions.add(event);
      this.#note(event);
      this.#charge(event);
    }
    if (events.some((event) => CHANGE_STATE.includes(event.type))) this.#refreshSoon();
    this.#host.changed();
  }

  #forget() {
    this.#host.redrawing();
    this.title = "";
    this.todos = [];
    this.#spent = 0;
    this.#hasUnpriced = false;
  }

  #note(event) {
    switch (event.type) {
      case "Prompted":
        this.title ||= event.text.slice(0, 200);
        return;
      case "RequestStarted":
      case "ThinkingDelta":
        return (this.#doing = "Thinking");
      case "TextDelta":
        return (this.#doing = "Writing");
      case "ToolStarted":
        return (this.#doing = `Running ${event.call.name}`);
      case "Progress":
        return (this.#doing = `${event.label} ${Math.round((100 * event.done) / (event.total || 1))}%`);
      case "ToolFinished":
        if (event.call.name === "TodoWrite" && !event.result.is_error) this.todos = event.call.input.todos;
        return;
      case "Finished":
        return (this.#doing = "");
    }
  }

  #charge(event) {
    if (event.type === "FromSubagent") this.#charge(event.event);
    if (event.type !== "Replied") return;
    this.#spent += event.cost_usd ?? 0;
    this.#hasUnpriced ||= event.cost_usd === null;
  }
}
