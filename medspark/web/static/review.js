// The verdicts of one search. Updates are optimistic: a verdict is shown immediately, and rolled back if saving fails.

import { enqueueRequest, getHitKey, getJson, getSpan, sendJson } from "./api.js";

const TIMELINE_BATCH_SIZE = 100;

export class Review extends EventTarget {
  #verdicts = new Map();
  #skippedKeys = new Set();
  #undoStack = [];
  #pendingSaves = new Map();
  #changeCount = 0;
  #pendingTimelineRequests = [];

  constructor(key) {
    super();
    this.key = key;
    this.path = `reviews/${encodeURIComponent(key)}`;
  }

  /** Reload the metadata and the verdicts from the server, including verdicts from other tabs. */
  async refresh() {
    await this.waitForSaves();
    const changeCount = this.#changeCount;
    this.metadata = await getJson(this.path);
    if (changeCount === this.#changeCount)
      this.#verdicts = new Map(this.metadata.verdicts.map((hit) => [getHitKey(hit), hit]));
    this.#emitChange();
  }

  async renameEvent(name) {
    await sendJson("PUT", `${this.path}/name`, { name });
    await this.refresh();
  }

  /** The hits that have a verdict, oldest first. */
  get verdicts() {
    return [...this.#verdicts.values()];
  }

  get isSaving() {
    return this.#pendingSaves.size > 0;
  }

  get canUndo() {
    return this.#undoStack.length + this.#verdicts.size > 0;
  }

  /** Return "yes", "no", "skip" or null. */
  getMark(hit) {
    return this.#verdicts.get(getHitKey(hit))?.verdict ?? (this.#skippedKeys.has(getHitKey(hit)) ? "skip" : null);
  }

  setMark(hit, mark) {
    this.#undoStack.push({ hit, mark: this.getMark(hit) });
    return this.#applyMark(hit, mark);
  }

  /** Revert the last mark or, after a reload, the last verdict. Return its hit and the promise of the save request. */
  undoLastMark() {
    const { hit, mark } = this.#undoStack.pop() ?? { hit: this.verdicts.at(-1), mark: null };
    return { hit, savePromise: this.#applyMark(hit, mark) };
  }

  waitForSaves() {
    return Promise.allSettled(this.#pendingSaves.values());
  }

  async #applyMark(hit, mark) {
    const key = getHitKey(hit);
    const previousVerdict = this.#verdicts.get(key)?.verdict ?? null;
    const verdict = mark === "skip" ? null : mark;
    this.#skippedKeys[mark === "skip" ? "add" : "delete"](key);
    if (verdict === previousVerdict) return this.#emitChange();
    // Saves of one hit are sequential, and saves of different hits concurrent. With `keepalive` they survive a reload.
    const saveVerdict = () =>
      sendJson("PUT", `${this.path}/verdict`, { span: getSpan(hit), verdict }, { keepalive: true });
    const savePromise = this.#pendingSaves.get(key)?.then(saveVerdict, saveVerdict) ?? saveVerdict();
    this.#pendingSaves.set(key, savePromise);
    this.#setLocalVerdict(hit, verdict);
    try {
      await savePromise;
    } catch (error) {
      this.#undoStack = this.#undoStack.filter((entry) => getHitKey(entry.hit) !== key);
      this.#setLocalVerdict(hit, previousVerdict);
      throw new Error(`That verdict was not saved. ${error.message}`);
    } finally {
      if (this.#pendingSaves.get(key) === savePromise) this.#pendingSaves.delete(key);
      this.#emitChange();
    }
  }

  #setLocalVerdict(hit, verdict) {
    this.#changeCount++;
    this.#verdicts.delete(getHitKey(hit));
    if (verdict) this.#verdicts.set(getHitKey(hit), { ...hit, verdict });
    this.#emitChange();
  }

  #emitChange() {
    this.dispatchEvent(new Event("change"));
  }

  /** Resolve to the [time in seconds, score] pairs within `span`. Calls made within 30 ms are batched into one request. */
  fetchTimeline(span) {
    if (!this.#pendingTimelineRequests.length) setTimeout(() => enqueueRequest(() => this.#fetchTimelines()), 30);
    return new Promise((resolve) => this.#pendingTimelineRequests.push({ span: getSpan(span), resolve }));
  }

  async #fetchTimelines() {
    while (this.#pendingTimelineRequests.length) {
      const batch = this.#pendingTimelineRequests.splice(0, TIMELINE_BATCH_SIZE);
      const timelines = sendJson(
        "POST",
        `${this.path}/timelines`,
        batch.map(({ span }) => span),
      );
      batch.forEach(({ resolve }, index) => resolve(timelines.then((results) => results[index])));
    }
  }
}
