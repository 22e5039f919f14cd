// The list of hits. A new ranking replaces only the cards after the pinned ones, so the card in use does not move.

import { getHitKey, getJson } from "./api.js";
import { Card } from "./card.js";
import { findElement } from "./dom.js";

const PAGE_SIZE = 20;
const MAX_HIT_COUNT = 10_000;

let usesPointer = false;
addEventListener("pointerdown", () => (usesPointer = true), true);
addEventListener("pointermove", (event) => (usesPointer ||= Boolean(event.movementX || event.movementY)), true);
addEventListener("keydown", () => (usesPointer = false), true);

export class HitList {
  cards = [];
  current = null;
  #lookaheadCount = PAGE_SIZE;
  #latestRequestId = 0;

  /** `searchOptions` has the query parameters of the hits route, or is null to list the verdicts. */
  constructor(review, searchOptions, onAction) {
    Object.assign(this, { review, searchOptions, onAction, node: findElement("#hits") });
    this.node.onpointerdown = ({ target }) => this.#setCurrentCard(target);
  }

  /** Fetch and render the ranking for the current verdicts. Resolve to the response, or to null if it was superseded. */
  async fetchRanking({ loadMore = false } = {}) {
    const requestId = ++this.#latestRequestId;
    this.#lookaheadCount += loadMore ? PAGE_SIZE : 0;
    await this.review.waitForSaves();
    const top = Math.min(this.#getPinnedCards().length + this.#lookaheadCount, MAX_HIT_COUNT);
    const response = this.searchOptions
      ? await getJson(`${this.review.path}/hits`, { ...this.searchOptions, top })
      : { hits: this.review.verdicts.reverse().slice(0, top), notes: [] };
    if (requestId !== this.#latestRequestId) return null;
    this.#renderHits(response.hits, loadMore ? this.cards : this.#getPinnedCards());
    findElement("#more-hits").hidden = response.hits.length < top;
    findElement("#end").textContent = response.hits.length < top ? this.#getEndMessage() : "";
    this.node.dispatchEvent(new CustomEvent("ranked", { detail: response }));
    return response;
  }

  #getEndMessage() {
    if (!this.searchOptions) return this.cards.length ? "" : "Nothing is judged yet. Say yes or no to some hits.";
    if (!this.searchOptions.unlabelled) return "There are no more hits.";
    const hint = this.searchOptions.occurrences
      ? ""
      : " “Every occurrence” also offers the rest of the videos that have a verdict.";
    return `There is nothing more to review.${hint}`;
  }

  /** Return the cards that must not move: all up to the last one that is current, marked or under the pointer. */
  #getPinnedCards() {
    const isPinned = (card) =>
      card === this.current || this.review.getMark(card.hit) || (usesPointer && card.node.matches(":hover"));
    return this.cards.slice(0, this.cards.findLastIndex(isPinned) + 1);
  }

  #renderHits(hits, pinnedCards) {
    const isOnePerVideo = this.searchOptions && !this.searchOptions.occurrences;
    const isDuplicate = (hit, other) =>
      hit.id === other.id && (isOnePerVideo || (hit.start_s < other.end_s && other.start_s < hit.end_s));
    const reusableCards = new Map(this.cards.slice(pinnedCards.length).map((card) => [getHitKey(card.hit), card]));
    const unpinnedCards = hits
      .filter(
        (hit) =>
          !pinnedCards.some((card) =>
            this.searchOptions ? isDuplicate(hit, card.hit) : getHitKey(hit) === getHitKey(card.hit),
          ),
      )
      .map((hit) => {
        const card = reusableCards.get(getHitKey(hit));
        reusableCards.delete(getHitKey(hit));
        card?.update(hit);
        card?.redrawTimeline();
        return card ?? this.#createCard(hit);
      });
    reusableCards.forEach((card) => card.remove());
    this.node.append(...unpinnedCards.map((card) => card.node));
    this.cards = [...pinnedCards, ...unpinnedCards];
  }

  #createCard(hit) {
    const card = new Card(hit, this.review, this.onAction);
    card.node.addEventListener("focusin", () => this.#setCurrentCard(card.node));
    return card;
  }

  #setCurrentCard(target) {
    const card = this.cards.find((card) => card.node.contains(target));
    if (!card) return;
    this.current?.node.classList.remove("current");
    this.current = card;
    card.node.classList.add("current");
  }

  /** Make `card` current. By default only keyboard input scrolls, since a pointer may be moving towards a button. */
  selectCard(card, { play, scroll = !usesPointer }) {
    if (!card) return;
    this.#setCurrentCard(card.node);
    card.node.focus({ preventScroll: true });
    if (scroll) card.node.scrollIntoView({ block: "nearest" });
    if (play) return card.play();
  }

  async moveSelection(offset, options) {
    const index = this.cards.indexOf(this.current) + offset;
    if (index >= this.cards.length && !findElement("#more-hits").hidden) await this.fetchRanking({ loadMore: true });
    return this.selectCard(this.cards[index], options);
  }

  /** Scroll to the card of `hit` and select it. If there is none, insert one at the top. */
  revealHit(hit, options) {
    if (!this.cards.some((card) => getHitKey(card.hit) === getHitKey(hit))) {
      this.cards.unshift(this.#createCard(hit));
      this.node.prepend(this.cards[0].node);
    }
    const card = this.cards.find((card) => getHitKey(card.hit) === getHitKey(hit));
    card.node.scrollIntoView({ block: "nearest" });
    return this.selectCard(card, options);
  }

  renderMarks() {
    this.cards.forEach((card) => card.renderMark());
  }

  close() {
    this.#latestRequestId++;
    this.cards.forEach((card) => card.remove());
    findElement("#more-hits").hidden = true;
    findElement("#end").textContent = "";
  }
}
