// The message box: its draft, its images, and sending.

import { IMAGE_TYPES, byId, h, imagesIn, recall, remember } from "./dom.js";
import { Suggestions } from "./suggestions.js";

export class Composer {
  #entry = byId("entry");
  #images = [];
  #key = "";
  #isPasted = false; // whether several lines came in at once at the start of the text
  #editsStart = false;
  #host;
  #suggestions;

  /** The host has `submit(text, images, isPasted)`, `commands()` and `complain(error)`. */
  constructor(host) {
    this.#host = host;
    this.#suggestions = new Suggestions(this.#entry, byId("suggestions"), host.commands);
    this.#entry.addEventListener("beforeinput", () => {
      this.#editsStart = !this.#entry.value.slice(0, this.#entry.selectionStart).trim();
    });
    this.#entry.addEventListener("input", () => this.#textChanged(this.#editsStart));
    this.#entry.addEventListener("keydown", (event) => this.#onKey(event));
    this.#entry.addEventListener("paste", (event) => this.#takeFiles(event, event.clipboardData));
    this.#entry.addEventListener("drop", (event) => this.#takeFiles(event, event.dataTransfer));
    byId("attach").addEventListener("click", () => byId("chooser").click());
    byId("chooser").addEventListener("change", (event) => {
      this.#takeFiles(event, event.target);
      event.target.value = ""; // so that the same file can be chosen again
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit();
    });
  }

  /** Shows the draft that is kept under this key. */
  open(key) {
    this.#key = key;
    this.#set(recall(`draft:${key}`) ?? "", recall(`images:${key}`) ?? []);
  }

  /** Keeps the present draft under another key, before any that is there already. */
  moveTo(key) {
    const [text, images] = [this.#entry.value, this.#images];
    remember(`draft:${this.#key}`, "");
    remember(`images:${this.#key}`, []);
    this.open(key);
    this.#set([text, this.#entry.value].filter(Boolean).join("\n"), [...images, ...this.#images]);
  }

  /** Puts the text before whatever is being written. */
  offer(text, images = []) {
    this.#set([text, this.#entry.value].filter(Boolean).join("\n"), [...images, ...this.#images]);
    this.focus();
  }

  /** Takes back an offer, unless it has been edited. */
  withdraw(text) {
    if (this.#entry.value === text) this.#set("", []);
  }

  focus() {
    this.#entry.focus();
  }

  #set(text, images) {
    if (this.#entry.value !== text) this.#entry.value = text;
    this.#textChanged(true);
    this.#setImages(images);
  }

  #textChanged(isAtStart) {
    this.#isPasted = (isAtStart || this.#isPasted) && this.#entry.value.trim().includes("\n");
    remember(`draft:${this.#key}`, this.#entry.value);
    this.#entry.style.height = "auto";
    this.#entry.style.height = `${this.#entry.scrollHeight}px`;
  }

  #setImages(images) {
    this.#images = images;
    remember(`images:${this.#key}`, images);
    const thumbnail = (image, index) => {
      const onclick = () => this.#setImages(images.toSpliced(index, 1));
      return h("button", { type: "button", "aria-label": "Remove this image", onclick }, image);
    };
    byId("images").replaceChildren(...imagesIn(images).map(thumbnail));
  }

  #onKey(event) {
    if (event.isComposing) return;
    if (this.#suggestions.takes(event)) return event.preventDefault();
    if (event.key === "Enter" && !event.shiftKey) {
      event.preventDefault();
      this.#submit();
    }
  }

  async #takeFiles(event, { files }) {
    if (files.length) event.preventDefault();
    for (const file of [...files]) {
      if (IMAGE_TYPES.includes(file.type)) {
        const image = await imageBlock(file);
        this.#setImages([...this.#images, image]);
      } else {
        this.#host.complain(new Error(`${file.name} is not a PNG, JPEG, GIF or WebP image. Attach a project's file with @.`));
      }
    }
  }

  async #submit() {
    const [text, images, isPasted] = [this.#entry.value, this.#images, this.#isPasted];
    if (!text.trim() && !images.length) return;
    this.#set("", []);
    this.#suggestions.hide();
    try {
      await this.#host.submit(text, images, isPasted);
    } catch (error) {
      this.offer(text, images);
      this.#host.complain(error);
    }
  }
}

function imageBlock(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(reader.error);
    reader.onload = () => {
      const data = reader.result.slice(reader.result.indexOf(",") + 1);
      resolve({ type: "image", source: { type: "base64", media_type: file.type, data } });
    };
    reader.readAsDataURL(file);
  });
}
