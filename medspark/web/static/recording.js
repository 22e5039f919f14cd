// The recording dialog: the full timeline, all occurrences, and selection of any span to play, label or search by.

import { buildApiUrl, getHitKey, getJson } from "./api.js";
import { Card } from "./card.js";
import {
  createChip,
  createElement,
  drawAxis,
  drawCurve,
  findElement,
  formatCount,
  formatTimestamp,
  getFileName,
  positionElement,
} from "./dom.js";
import { searchByMoment } from "./navigation.js";

const MAX_OCCURRENCE_COUNT = 10_000;
const DEFAULT_MOMENT_DURATION_S = 2;
const VIEW_WIDTH_S = 30;
const DRAG_THRESHOLD_PX = 6;

const dialog = findElement("#recording");
const slider = findElement("input[type=range]", dialog);
const fields = findElement("#stretch").elements;
let state = null; // { video, review, fullSpan, occurrences, card, onClose, isLoaded } while the dialog is open.

/** Open the dialog. `hit` is a video, with an optional span to select. `review` may be null. */
export async function openRecording(hit, review = null, onClose = () => {}) {
  const video = { id: hit.id, path: hit.path, duration_s: hit.duration_s };
  const fullSpan = { id: hit.id, start_s: 0, end_s: hit.duration_s };
  const currentState = (state = { video, review, fullSpan, occurrences: [], card: null, onClose });
  findElement("#recording-name").textContent = getFileName(hit.path);
  findElement("#recording-occurrences").hidden = !review;
  dialog.classList.toggle("unscored", !review);
  slider.max = hit.duration_s;
  drawAxis(findElement(":scope > .axis", dialog), fullSpan);
  drawCurve(findElement(".overview svg", dialog), [], fullSpan);
  dialog.showModal();
  showHit(hit.end_s ? hit : createMoment(0), { play: false });
  if (!review) return;

  findElement("h3", dialog).textContent = "Looking for occurrences…";
  const searchOptions = { video: hit.id, occurrences: true, top: MAX_OCCURRENCE_COUNT };
  findElement("#download-occurrences").href = buildApiUrl(`${review.path}/hits.csv`, searchOptions);
  review.addEventListener("change", showOccurrences);
  const [{ hits }, points] = await Promise.all([
    getJson(`${review.path}/hits`, searchOptions),
    review.fetchTimeline(fullSpan),
  ]);
  if (state !== currentState) return;
  drawCurve(findElement(".overview svg", dialog), points, fullSpan);
  currentState.occurrences = hits;
  currentState.isLoaded = true;
  const hasThreshold = hits.some((other) => other.detected !== null);
  findElement("#weak").parentElement.hidden = !hasThreshold;
  findElement("#weak").checked = !hasThreshold || !hits.some((other) => other.detected);
  findElement("#best-first").checked = !hasThreshold;
  showOccurrences();
}

function createMoment(start_s, end_s = start_s + DEFAULT_MOMENT_DURATION_S) {
  const roundSeconds = (seconds) => Math.round(100 * seconds) / 100;
  const clampedEnd = Math.min(roundSeconds(end_s), state.video.duration_s);
  return { ...state.video, start_s: roundSeconds(Math.max(Math.min(start_s, clampedEnd - 0.5), 0)), end_s: clampedEnd };
}

function showHit(hit, { play, focus = true }) {
  state.card?.remove();
  const card = (state.card = new Card(hit, state.review, dispatchRecordingAction, VIEW_WIDTH_S));
  card.node.classList.add("current");
  findElement("#recording-card").append(card.node);
  enableDragSelection(card);
  showSelectedSpan();
  if (focus) card.node.focus({ preventScroll: true });
  if (play) return card.play();
}

function showSelectedSpan() {
  const { start_s, end_s } = state.card.hit;
  slider.value = fields.start_s.value = start_s;
  slider.ariaValueText = formatTimestamp(start_s);
  fields.end_s.value = end_s;
  showOccurrences();
}

/** Make a drag on the plot select a span and play it. The click event that ends the drag is suppressed. */
function enableDragSelection(card) {
  const plot = findElement(".plot", card.node);
  let pointerDownEvent = null;
  let hasDragged = false;
  plot.onpointerdown = (event) => {
    [pointerDownEvent, hasDragged] = [event, false];
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    hasDragged ||= pointerDownEvent && Math.abs(event.clientX - pointerDownEvent.clientX) > DRAG_THRESHOLD_PX;
    if (!pointerDownEvent || !hasDragged) return;
    card.update(
      createMoment(...[card.getTimeAtPointer(pointerDownEvent), card.getTimeAtPointer(event)].sort((a, b) => a - b)),
    );
    showSelectedSpan();
  };
  plot.onpointerup = plot.onpointercancel = () => {
    pointerDownEvent = null;
    if (hasDragged) card.play();
  };
  const suppressClick = (event) => hasDragged && plot.contains(event.target) && event.stopPropagation();
  card.node.addEventListener("click", suppressClick, true);
}

function getListedOccurrences() {
  const hits = state.occurrences.filter((hit) => hit.detected || findElement("#weak").checked);
  return findElement("#best-first").checked ? hits : hits.toSorted((a, b) => a.start_s - b.start_s);
}

function showOccurrences() {
  const hits = getListedOccurrences();
  const applyHitState = (node, hit) => {
    node.dataset.mark = state.review.getMark(hit) ?? "";
    node.classList.toggle("current", getHitKey(hit) === getHitKey(state.card.hit));
    return node;
  };
  const chips = hits.map((hit) =>
    applyHitState(
      createChip(formatTimestamp(hit.start_s), hit.score.toFixed(2), () => showHit(hit, { play: true })),
      hit,
    ),
  );
  const marks = hits.map((hit) => {
    const mark = applyHitState(createElement("div"), hit);
    positionElement(mark, hit, state.fullSpan);
    mark.style.opacity = 0.25 + 0.75 * Math.max(hit.score, 0);
    return mark;
  });
  findElement(".chips", dialog).replaceChildren(...chips);
  findElement(".marks", dialog).replaceChildren(...marks);
  if (state.isLoaded) findElement("h3", dialog).textContent = formatCount(hits.length, "occurrence");
  state.card.renderMark();
}

function moveSelection(offset) {
  const hits = getListedOccurrences();
  const { hit } = state.card;
  const index = hits.findIndex((other) => getHitKey(other) === getHitKey(hit));
  const adjacentHit =
    offset > 0
      ? hits.find((other) => other.start_s > hit.start_s)
      : hits.findLast((other) => other.start_s < hit.start_s);
  const next = index >= 0 || findElement("#best-first").checked ? hits[index + offset] : adjacentHit;
  return next && showHit(next, { play: findElement("#autoplay").checked });
}

export async function dispatchRecordingAction(action, card = state.card) {
  if (action === "play") return card.togglePlayback();
  if (action === "widen") return card.cycleViewWidth();
  if (action === "like") return searchByMoment(card.hit);
  if (action === "next" || action === "previous") return moveSelection(action === "next" ? 1 : -1);
  if (!state.review) return;
  if (action === "undo" && state.review.canUndo) {
    const { hit, savePromise } = state.review.undoLastMark();
    await Promise.all([savePromise, hit.id === state.video.id ? showHit(hit, { play: false }) : dialog.close()]);
  } else if (["yes", "no", "skip"].includes(action)) {
    const hasChanged = action !== "skip" || !state.review.getMark(card.hit);
    await Promise.all([hasChanged && state.review.setMark(card.hit, action), moveSelection(1)]);
  }
}

slider.onchange = () => showHit(createMoment(slider.valueAsNumber), { play: true, focus: false });
findElement("#stretch").onchange = () => {
  const [start_s, end_s] = [fields.start_s.valueAsNumber || 0, fields.end_s.valueAsNumber];
  return showHit(createMoment(start_s, end_s > start_s ? end_s : undefined), { play: true, focus: false });
};
findElement("#weak").onchange = findElement("#best-first").onchange = showOccurrences;
findElement("#undo-here").onclick = () => dispatchRecordingAction("undo");
dialog.onclose = () => {
  const closedState = state;
  state = null;
  closedState.review?.removeEventListener("change", showOccurrences);
  closedState.card.remove();
  return closedState.onClose();
};
