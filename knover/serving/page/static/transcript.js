// The open conversation on the screen. It follows a growing reply, unless the user has scrolled up.

import { shownReply } from "./conversation.js";
import { byId, element, homeOfFocus, rebuild } from "./dom.js";
import { exchangeParts, showGrowth } from "./exchange.js";
import { isBusy } from "./replies.js";

const NEAR_THE_END = 48; // pixels
const UPWARD_KEYS = ["ArrowUp", "PageUp", "Home"];

export class Transcript {
  #actions;
  #conversation = null;
  #views = new Map(); // each exchange's element, and the state that it was built in
  #scroller = byId("scroller");
  #follows = true;
  #lastTop = 0;
  #nextFrame = null;

  constructor(actions) {
    this.#actions = actions;
    this.#scroller.addEventListener("scroll", () => this.#noteScrolling());
    // A smooth scroll starts too slowly to be noticed before the next piece of text would undo it.
    const onInput = (event) => {
      const goesUp = event.deltaY < 0 || (UPWARD_KEYS.includes(event.key) && !event.target.matches("textarea"));
      if (goesUp && this.#scroller.scrollTop > 0) this.#follows = false;
    };
    this.#scroller.addEventListener("wheel", onInput, { passive: true });
    this.#scroller.addEventListener("keydown", onInput);
    new ResizeObserver(() => this.follow()).observe(this.#scroller);
  }

  /** Builds the exchanges that are new or have changed their state, and those in `changed`. */
  show(conversation, changed = []) {
    const isOpening = conversation.id !== this.#conversation?.id;
    this.#conversation = conversation;
    this.#noteScrolling();
    const { exchanges } = conversation;
    for (const [exchange, { view }] of this.#views) {
      if (exchanges.includes(exchange)) continue;
      if (view.contains(document.activeElement)) homeOfFocus().focus();
      view.remove();
      this.#views.delete(exchange);
    }
    for (const exchange of exchanges) {
      const isLast = exchange === exchanges.at(-1);
      const state = { isLast, isWriting: isLast && isBusy(conversation) };
      const built = this.#views.get(exchange);
      const isCurrent = built?.isLast === state.isLast && built?.isWriting === state.isWriting;
      if (isCurrent && !changed.includes(exchange)) continue;
      const view = built?.view ?? byId("transcript").appendChild(element("div", { class: "exchange" }));
      rebuild(view, exchangeParts(exchange, state, this.#actions), homeOfFocus());
      this.#views.set(exchange, { view, ...state });
    }
    byId("welcome").hidden = exchanges.length > 0;
    if (isOpening) this.scrollToEnd();
  }

  /** Once in each frame: drawing every piece would fall behind a fast model, and Stop could not be pressed. */
  showGrowth() {
    this.#nextFrame ??= requestAnimationFrame(() => {
      this.#nextFrame = null;
      const exchange = this.#conversation.exchanges.at(-1);
      const built = this.#views.get(exchange);
      if (!built?.isWriting) return;
      this.#noteScrolling();
      showGrowth(built.view, shownReply(exchange));
      this.follow();
    });
  }

  scrollToEnd() {
    this.#follows = true;
    this.follow();
  }

  /** For a reply that comes all at once, which is to be read from its start. */
  followToLastExchange() {
    if (!this.#follows) return;
    this.follow();
    this.#scroller.scrollTop = Math.min(this.#scroller.scrollTop, byId("transcript").lastElementChild.offsetTop);
    this.#noteScrolling();
  }

  follow() {
    if (this.#follows) {
      this.#scroller.scrollTop = this.#scroller.scrollHeight;
      this.#lastTop = this.#scroller.scrollTop;
    }
    this.#noteScrolling();
  }

  #noteScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    const distance = scrollHeight - clientHeight - scrollTop;
    // Text that gets shorter moves the view up too, but leaves it at the end.
    if (scrollTop < this.#lastTop && distance > 1) this.#follows = false;
    if (scrollTop > this.#lastTop && distance < NEAR_THE_END) this.#follows = true;
    this.#lastTop = scrollTop;
    byId("to-end").hidden = this.#follows || distance < NEAR_THE_END;
  }
}
