// Follows the end of a timeline until the reader scrolls away, and keeps their place over a reload.

import { recall, remember, soon } from "./dom.js";

const NEAR_END = 40; // pixels

export class Place {
  #scroller;
  #content;
  #latest;
  #key = "";
  #following = true;
  #wanted = null; // a place that has not been drawn yet
  #lastTop = 0;

  /** `latest` is the button that leads back to the end. */
  constructor(scroller, content, latest) {
    this.#scroller = scroller;
    this.#content = content;
    this.#latest = latest;
    const save = soon(() => this.#save(), 200);
    scroller.addEventListener("scroll", () => {
      this.#noteScroll();
      save();
    });
    for (const name of ["wheel", "touchmove", "keydown"]) {
      scroller.addEventListener(name, () => (this.#wanted = null), { passive: true });
    }
    // What the reader unfolds must not slide away from under them.
    content.addEventListener("click", ({ target }) => target.closest("summary") && this.#setFollowing(false));
    latest.addEventListener("click", () => this.follow());
    addEventListener("pagehide", () => this.#save());
    const observer = new ResizeObserver(() => this.#adjust());
    observer.observe(content);
    observer.observe(scroller);
  }

  /** Call it before the content is cleared, for another conversation or to be drawn again. */
  open(key) {
    this.#save();
    this.#key = `place:${key}`;
    this.#wanted = recall(this.#key);
    this.#setFollowing(!this.#wanted);
  }

  follow() {
    this.#wanted = null;
    this.#setFollowing(true);
    this.#adjust();
  }

  get #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    return scrollHeight - scrollTop - clientHeight < NEAR_END;
  }

  #setFollowing(following) {
    this.#following = following;
    this.#latest.hidden = following || this.#isAtEnd;
  }

  #noteScroll() {
    const top = this.#scroller.scrollTop;
    const wentUp = top < this.#lastTop;
    this.#lastTop = top;
    if (!this.#wanted) this.#setFollowing(this.#isAtEnd || (this.#following && !wentUp));
  }

  #adjust() {
    if (this.#wanted) this.#restore();
    else if (this.#following && this.#content.firstChild) this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastTop = this.#scroller.scrollTop;
    this.#setFollowing(this.#following);
  }

  #offsetOf(group) {
    return this.#scroller.getBoundingClientRect().top - group.getBoundingClientRect().top;
  }

  #restore() {
    const { index, offset } = this.#wanted;
    const group = this.#content.children[index];
    if (!group) return;
    group.classList.add("laid-out");
    this.#scroller.scrollTop += offset - this.#offsetOf(group);
    if (Math.abs(offset - this.#offsetOf(group)) < 2) this.#wanted = null;
  }

  #save() {
    if (!this.#key || this.#wanted) return;
    const groups = [...this.#content.children];
    const index = Math.max(groups.findLastIndex((group) => this.#offsetOf(group) >= 0), 0);
    const isAway = !this.#following && !this.#isAtEnd && groups.length > 0;
    remember(this.#key, isAway ? { index, offset: this.#offsetOf(groups[index]) } : null);
  }
}
