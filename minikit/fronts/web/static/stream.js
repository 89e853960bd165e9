// Follows `${base}/events`, and after any break carries on from the last event that it saw.
// It uses fetch, since EventSource cannot send the token.

import { send } from "./api.js";

const FIRST_WAIT = 250; // all in milliseconds
const LONGEST_WAIT = 5000;
const SILENCE = 45000; // several heartbeats: a connection this quiet is dead

export class EventStream {
  #url;
  #listener;
  #lastId = "";
  #connection = null;
  #closed = false;

  /** The listener has `events(list)`, `connected()`, `dropped(error)` and `gone(error)`. */
  constructor(base, listener) {
    this.#url = `${base}/events?html=1`;
    this.#listener = listener;
    addEventListener("offline", this.#hangUp);
    this.#follow();
  }

  /** The id of the last event that it delivered. */
  get seen() {
    return Number(this.#lastId) || null;
  }

  close() {
    this.#closed = true;
    removeEventListener("offline", this.#hangUp);
    this.#hangUp();
  }

  #hangUp = () => this.#connection.abort();

  async #follow() {
    let wait = FIRST_WAIT;
    while (!this.#closed) {
      const began = Date.now();
      const error = await this.#read().catch((failure) => failure);
      if (this.#closed) return;
      if (error?.status === 404) return this.#listener.gone(error);
      this.#listener.dropped(error);
      wait = Date.now() - began > LONGEST_WAIT ? FIRST_WAIT : Math.min(wait * 2, LONGEST_WAIT);
      await new Promise((resolve) => setTimeout(resolve, wait));
    }
  }

  async #read() {
    this.#connection = new AbortController();
    const headers = this.#lastId ? { "Last-Event-ID": this.#lastId } : {};
    let watchdog = setTimeout(this.#hangUp, SILENCE);
    try {
      const response = await send(this.#url, { headers, signal: this.#connection.signal });
      this.#listener.connected();
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let unfinished = "";
      for (;;) {
        const { value, done } = await reader.read();
        if (done || this.#closed) return;
        clearTimeout(watchdog);
        watchdog = setTimeout(this.#hangUp, SILENCE);
        const messages = (unfinished + value).split(/\r?\n\r?\n/);
        unfinished = messages.pop();
        this.#deliver(messages.map(fieldsOf));
      }
    } finally {
      clearTimeout(watchdog);
      this.#hangUp();
    }
  }

  #deliver(messages) {
    const events = [];
    for (const { id, event, data } of messages) {
      if (id) this.#lastId = id;
      if (data && event !== "heartbeat") events.push(JSON.parse(data));
    }
    if (events.length) this.#listener.events(events);
  }
}

function fieldsOf(message) {
  const fields = {};
  for (const line of message.split(/\r?\n/)) {
    const colon = line.indexOf(":");
    if (colon > 0) fields[line.slice(0, colon)] = line.slice(colon + 1).trimStart();
  }
  return fields;
}
