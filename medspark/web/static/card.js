// The card of one hit: file name, time range, spectrogram, score timeline and buttons.

import { buildApiUrl, enqueueRequest, fetchOrThrow, startQueuedRequests } from "./api.js";
import { drawAxis, drawCurve, findElement, formatTimestamp, getFileName, positionElement } from "./dom.js";
import * as player from "./player.js";

const VIEW_WIDTHS_S = [10, 30, 60]; // The last is the server's maximum preview duration.
const MIN_PLAYBACK_DURATION_S = 2;

const cardsByNode = new WeakMap();
const visibilityObserver = new IntersectionObserver(
  (entries) => entries.forEach((entry) => cardsByNode.get(entry.target).setVisible(entry.isIntersecting)),
  { rootMargin: "400px" },
);
let requestedCard = null; // The card with the latest playback request. Its audio may still be loading.

export function stopPlayback() {
  requestedCard = null;
  player.stopAudio();
}

export class Card {
  #audioUrlPromise = null;
  #isVisible = false;
  #timelineRequest = null;
  #widths;

  /** `review` may be null. `onAction(action, card)` is called when a button is clicked. `width_s` is the minimum view width. */
  constructor(hit, review, onAction, width_s = VIEW_WIDTHS_S[0]) {
    this.review = review;
    this.node = findElement("#card").content.firstElementChild.cloneNode(true);
    this.node.addEventListener("click", (event) => {
      const action = event.target.closest("[data-action]")?.dataset.action;
      if (action && !(event.detail > 1 && ["yes", "no", "skip"].includes(action))) onAction(action, this);
    });
    findElement(".plot", this.node).addEventListener("click", (event) =>
      this.play(this.getTimeAtPointer(event), this.view.end_s),
    );
    findElement(".name", this.node).textContent = getFileName(hit.path);
    findElement(".directory bdi", this.node).textContent = hit.path.slice(0, -getFileName(hit.path).length);
    findElement(".file", this.node).title = hit.path;
    findElement(".verdicts", this.node).hidden = findElement(".curve", this.node).ariaHidden = !review;
    this.hit = hit;
    this.#widths = VIEW_WIDTHS_S.filter(
      (width) => width >= Math.max(width_s, Math.min(hit.end_s - hit.start_s + 2, 30)),
    );
    this.#updateView();
    this.update(hit);
    cardsByNode.set(this.node, this);
    visibilityObserver.observe(this.node);
  }

  /** Render the span and score of `hit`, without changing the view. */
  update(hit) {
    this.hit = hit;
    const time = `${formatTimestamp(hit.start_s)}–${formatTimestamp(Math.ceil(hit.end_s))}`;
    const score = findElement(".score", this.node);
    findElement(".time", this.node).textContent = time;
    score.hidden = hit.score == null;
    score.textContent = hit.score?.toFixed(2);
    score.classList.toggle("detected", hit.detected === true);
    score.title =
      { true: "The score reaches the threshold", false: "The score is under the threshold" }[hit.detected] ??
      "The score";
    this.node.ariaLabel = `${getFileName(hit.path)}, ${time}`;
    positionElement(findElement(".span", this.node), hit, this.view);
    this.renderMark();
  }

  renderMark() {
    const mark = this.review?.getMark(this.hit);
    this.node.dataset.mark = mark ?? "";
    for (const button of this.node.querySelectorAll(".verdicts button"))
      button.ariaPressed = button.dataset.action === mark;
  }

  getTimeAtPointer(event) {
    const bounds = findElement(".plot", this.node).getBoundingClientRect();
    const fraction = Math.min(Math.max((event.clientX - bounds.left) / bounds.width, 0), 1);
    return this.view.start_s + fraction * (this.view.end_s - this.view.start_s);
  }

  /** Switch to the next wider view and play all of it, or from the widest to the narrowest and play the hit. */
  cycleViewWidth() {
    if (!this.#canWiden) return;
    const isWidest = this.#isWidest;
    this.#widths.push(this.#widths.shift());
    if (isWidest) this.#widths.sort((a, b) => a - b);
    this.#releaseAudio();
    this.#updateView();
    this.update(this.hit);
    this.#loadAudio();
    return isWidest ? this.play() : this.play(this.view.start_s, this.view.end_s);
  }

  get #canWiden() {
    return Math.min(...this.#widths) < this.hit.duration_s;
  }

  get #isWidest() {
    return this.#widths[0] >= Math.min(VIEW_WIDTHS_S.at(-1), this.hit.duration_s);
  }

  togglePlayback() {
    return this.node.classList.contains("playing") ? stopPlayback() : this.play();
  }

  async play(start_s = this.hit.start_s, end_s = Math.max(this.hit.end_s, start_s + MIN_PLAYBACK_DURATION_S)) {
    stopPlayback();
    requestedCard = this;
    startQueuedRequests(); // The audio request may be queued, and is now urgent.
    const view = this.view;
    const url = await this.#loadAudio();
    if (!url || requestedCard !== this || view !== this.view) return;
    player.playAudio(url, start_s - view.start_s, end_s - view.start_s, (time) => {
      this.node.classList.toggle("playing", time !== null);
      findElement(".playhead", this.node).style.translate = `${(100 * time) / (view.end_s - view.start_s)}cqw`;
    });
  }

  setVisible(isVisible) {
    this.#isVisible = isVisible;
    if (isVisible) this.#loadAudio();
    else if (requestedCard !== this) this.#releaseAudio();
  }

  /** Invalidate the timeline after the query changes, and fetch it again if the card is visible. */
  redrawTimeline() {
    this.#timelineRequest = null;
    if (this.#isVisible) this.#drawTimeline();
  }

  remove() {
    if (requestedCard === this) stopPlayback();
    visibilityObserver.unobserve(this.node);
    this.#isVisible = false;
    this.#releaseAudio();
    this.node.remove();
  }

  /** Set `view` to a span that is centred on the hit, or that shows its start if the hit is too long. */
  #updateView() {
    const { id, start_s, end_s, duration_s } = this.hit;
    const width = this.#widths[0];
    const centredStart = Math.min((start_s + end_s - width) / 2, start_s - 1);
    const viewStart = Math.max(Math.min(centredStart, duration_s - width), 0);
    this.view = { id, start_s: viewStart, end_s: Math.min(viewStart + width, duration_s) };
    drawAxis(findElement(".axis", this.node), this.view);
    findElement("[data-action=widen]", this.node).disabled = !this.#canWiden;
    findElement("[data-action=widen] span", this.node).textContent = this.#canWiden && this.#isWidest ? "Less" : "More";
  }

  /** Resolve to the object URL of the view's audio, or to null if the request failed or was cancelled. */
  #loadAudio() {
    this.#drawTimeline();
    const view = this.view;
    const errorNode = findElement(".error", this.node);
    const fetchAudio = async () => {
      if (this.#audioUrlPromise !== audioUrlPromise) return null; // The card left the viewport while queued.
      const blob = await (await fetchOrThrow(buildApiUrl("sound.wav", view))).blob();
      if (view === this.view) findElement("img", this.node).src = buildApiUrl("spectrogram.png", view);
      errorNode.hidden = true;
      return URL.createObjectURL(blob);
    };
    const showError = (error) => {
      Object.assign(errorNode, { hidden: false, textContent: error.message });
      this.#audioUrlPromise = null;
      return null;
    };
    const isUrgent = () => requestedCard === this || this.node.classList.contains("current");
    const audioUrlPromise = (this.#audioUrlPromise ??= enqueueRequest(fetchAudio, isUrgent).catch(showError));
    return audioUrlPromise;
  }

  #releaseAudio() {
    this.#audioUrlPromise?.then((url) => url && URL.revokeObjectURL(url));
    this.#audioUrlPromise = null;
  }

  async #drawTimeline() {
    if (!this.review || this.#timelineRequest?.view === this.view) return;
    const currentRequest = (this.#timelineRequest = { view: this.view });
    const points = await this.review.fetchTimeline(this.view);
    if (this.#timelineRequest === currentRequest)
      drawCurve(findElement(".curve", this.node), points, currentRequest.view);
  }
}
