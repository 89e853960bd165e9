// The list of conversations or jobs, and its search.

import { get } from "./api.js";
import { byId, h, soon } from "./dom.js";
import "./session.js";

const POLL = 4000; // milliseconds; a tab's one stream is for the conversation that it shows
const CONVERSATIONS = {
  load: async (q) => (await get(`api/conversations?${new URLSearchParams({ q })}`)).conversations,
  isSearchedByService: true,
  link: "#c=",
  states: { running: "Running", waiting: "Needs you", elsewhere: "Open elsewhere" },
  empty: "Conversations appear here, the terminal's too.",
};
const UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

export class Sidebar {
  #kind;
  #entries = [];
  #current = "";
  #drawn = "";
  #list = byId("sidebar").querySelector("ul");
  #search = byId("search");

  constructor(kind = CONVERSATIONS) {
    this.#kind = kind;
    this.#search.addEventListener("input", soon(() => this.refresh(), 150));
    byId("menu").addEventListener("click", () => this.#slide(!this.#isCovering));
    document.querySelector("main").addEventListener("focusin", ({ target }) => target.id === "menu" || this.#slide(false));
    byId("scroller").addEventListener("click", () => this.#slide(false));
    byId("sidebar").addEventListener("click", ({ target }) => target.closest("a, button") && this.#slide(false));
    byId("sidebar").addEventListener("keydown", (event) => this.#onKey(event));
    addEventListener("keydown", (event) => this.#onShortcut(event));
    setInterval(() => document.hidden || this.refresh(), POLL);
  }

  select(id) {
    this.#current = id;
    this.#draw();
  }

  async refresh() {
    const query = this.#search.value;
    const entries = await this.#kind.load(query).catch(() => this.#entries); // the old list stays meanwhile
    if (query !== this.#search.value) return;
    this.#entries = entries.filter((entry) => entry.title && (this.#kind.isSearchedByService || matches(entry, query)));
    this.#draw();
  }

  /** Only in a narrow window does the list open over the page. */
  get #isCovering() {
    return document.body.classList.contains("listing") && byId("menu").checkVisibility();
  }

  #slide(isOpen) {
    if (!isOpen && this.#isCovering && byId("sidebar").contains(document.activeElement)) byId("menu").focus();
    document.body.classList.toggle("listing", isOpen);
    byId("menu").setAttribute("aria-expanded", isOpen);
    if (isOpen) byId("new").focus();
  }

  #onShortcut(event) {
    if (event.defaultPrevented || event.isComposing || byId("panel").open) return;
    if (event.key === "Escape" && this.#isCovering) return this.#onKey(event);
    if (event.key !== "k" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    this.#slide(true);
    this.#search.select();
    this.#search.focus();
  }

  #onKey(event) {
    const stops = [this.#search, ...this.#list.querySelectorAll("a")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) stops[stops.indexOf(event.target) + step]?.focus();
    else if (event.key === "Enter" && event.target === this.#search) this.refresh().then(() => this.#list.querySelector("a")?.click());
    else if (event.key === "Escape") this.#slide(false);
    else return;
    event.preventDefault();
  }

  #draw() {
    const rows = this.#entries.map((found) => ({ ...found, modified: age(found.modified), isCurrent: found.id === this.#current }));
    const empty = this.#search.value ? "Nothing has those words." : this.#kind.empty;
    const picture = JSON.stringify([rows, empty]);
    if (picture === this.#drawn) return;
    this.#drawn = picture;
    const focused = this.#list.querySelector(":focus")?.hash;
    this.#list.replaceChildren(...(rows.length ? rows.map((entry) => row(entry, this.#kind)) : [h("li.quiet", empty)]));
    [...this.#list.querySelectorAll("a")].find((link) => link.hash === focused)?.focus({ preventScroll: true });
  }
}

function matches({ id, title }, query) {
  const words = query.trim().toLowerCase().split(/\s+/);
  return words.every((word) => id.startsWith(word) || title.toLowerCase().includes(word));
}

function row({ id, title, modified, status, isCurrent }, { link, states }) {
  const facts = h("span.facts", h("span", modified), states[status] && h(`span.state.${status}`, states[status]));
  const attributes = { href: link + id, title, "aria-current": isCurrent && "page" };
  return h("li", h("a", attributes, h("span.name", title), facts));
}

function age(modified) {
  const seconds = Date.now() / 1000 - modified;
  const [unit, size] = UNITS.find(([, length]) => seconds >= length) ?? [];
  return unit ? `${Math.floor(seconds / size)} ${unit} ago` : "just now";
}
