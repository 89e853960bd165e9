// The menu over the message box: /commands, their arguments, and @files.

import { get } from "./api.js";
import { h } from "./dom.js";

const MAX_SHOWN = 30;

export class Suggestions {
  #entry;
  #list;
  #commands;
  #items = []; // each has `label`, `about`, and `text`, which replaces all before the caret
  #chosen = 0;

  /** `commands` is an async function that gives the conversation's commands. */
  constructor(entry, list, commands) {
    this.#entry = entry;
    this.#list = list;
    this.#commands = commands;
    entry.addEventListener("input", () => this.#update());
    entry.addEventListener("blur", () => this.hide());
    list.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus in the box
  }

  hide() {
    this.#show([]);
  }

  /** Gives whether the key was the menu's. */
  takes({ key, shiftKey }) {
    const item = this.#items[this.#chosen];
    if (!item || shiftKey) return false;
    const step = { ArrowDown: 1, ArrowUp: this.#items.length - 1 }[key];
    const isTypedInFull = item.text.trim() === this.#typed.trim();
    if (step !== undefined) this.#show(this.#items, (this.#chosen + step) % this.#items.length);
    else if (key === "Escape") this.hide();
    else if (key === "Tab" || (key === "Enter" && !isTypedInFull)) this.#accept(item);
    else return false;
    return true;
  }

  get #typed() {
    return this.#entry.value.slice(0, this.#entry.selectionStart);
  }

  async #update() {
    const typed = this.#typed;
    this.hide(); // so that Enter cannot take what was offered for earlier text
    const items = await this.#find(typed).catch(() => []); // sending will say what is wrong
    if (typed === this.#typed) this.#show(items.slice(0, MAX_SHOWN));
  }

  async #find(typed) {
    const mention = typed.match(/(?<=^|\s)@(\S*)$/);
    if (mention) {
      const { files } = await get(`api/files?q=${encodeURIComponent(mention[1])}`);
      const before = typed.slice(0, mention.index);
      return files.map((path) => ({ label: path, text: before + mentionOf(path) }));
    }
    const [command, name, argument] = typed.match(/^\/([\w:.-]*)(?: (\S+))?$/) ?? [];
    if (!command) return [];
    const commands = await this.#commands();
    if (argument) {
      const choices = commands.find((known) => known.name === name)?.completions ?? [];
      const matching = choices.filter((choice) => choice.startsWith(argument)).sort();
      return matching.map((choice) => ({ label: choice, text: `/${name} ${choice}` }));
    }
    return commands
      .filter((known) => known.name.startsWith(name))
      .sort((one, other) => (other.name === name) - (one.name === name))
      .map((known) => ({ label: `/${known.name} ${known.hint}`, about: known.description, text: `/${known.name} ` }));
  }

  #accept({ text }) {
    this.#entry.setRangeText(text, 0, this.#entry.selectionStart, "end");
    this.#entry.dispatchEvent(new Event("input"));
  }

  #show(items, chosen = 0) {
    this.#items = items;
    this.#chosen = chosen;
    const option = (item, index) => {
      const attributes = { id: `suggestion-${index}`, role: "option", "aria-selected": String(index === chosen) };
      return h("li", { ...attributes, onclick: () => this.#accept(item) }, h("code", item.label), h("span.quiet", item.about));
    };
    this.#list.replaceChildren(...items.map(option));
    this.#list.hidden = !items.length;
    this.#list.children[chosen]?.scrollIntoView({ block: "nearest" });
    this.#entry.setAttribute("aria-activedescendant", items.length ? `suggestion-${chosen}` : "");
  }
}

function mentionOf(path) {
  if (path.includes(" ")) return `@"${path}" `;
  return path.endsWith("/") ? `@${path}` : `@${path} `;
}
