// The results view of one search: heading, tabs, hit list, and the panel that names and trains the event.

import { buildApiUrl, runWithPriority } from "./api.js";
import { Card } from "./card.js";
import { findElement, formatCount, formatTimestamp, showMessage } from "./dom.js";
import { HitList } from "./list.js";
import { buildRouteLink, navigateTo, searchByMoment } from "./navigation.js";
import { openRecording } from "./recording.js";
import { Review } from "./review.js";
import { startTraining } from "./training.js";

const RECOMMENDED_POSITIVE_COUNT = 10;
const LONG_RECORDING_S = 120;

let review = null;
let list = null;
let minPositiveCount = 0;

const getPlaybackOptions = () => ({ play: findElement("#autoplay").checked });

export function closeResults() {
  list?.close();
  list = null;
  findElement("#results").hidden = true;
}

export async function showResults(route, workspace) {
  closeResults();
  const nextReview = review?.key === route.search ? review : new Review(route.search);
  if (nextReview !== review) nextReview.addEventListener("change", () => nextReview === review && showVerdicts());
  review = nextReview;
  minPositiveCount = workspace.fewest_examples;
  await nextReview.refresh();
  if (nextReview !== review) return;

  const tab = route.tab ?? "review";
  const hasLongRecordings = (3600 * workspace.hours) / workspace.videos > LONG_RECORDING_S;
  const searchOptions = {
    unlabelled: tab === "review",
    occurrences: route.occurrences ? route.occurrences === "true" : hasLongRecordings,
    uncertain: route.uncertain === "true",
  };
  showHeading(route, tab, searchOptions);
  list?.close();
  const hitList = (list = new HitList(review, tab === "judged" ? null : searchOptions, dispatchAction));
  findElement("#results").hidden = false;
  findElement("#end").textContent = "Searching…";
  const response = await hitList.fetchRanking();
  if (!response) return;
  Object.assign(findElement("#notes"), { hidden: !response.notes.length, textContent: response.notes.join(" ") });
  scrollTo(0, 0);
  await hitList.selectCard(hitList.cards[0], {
    play: getPlaybackOptions().play && navigator.userActivation?.isActive,
    scroll: false,
  });
}

function showHeading(route, tab, searchOptions) {
  const { kind, title, moment } = review.metadata;
  const queryDescription = moment ? `${title} at ${formatTimestamp(moment.start_s)}` : title;
  findElement("#title").textContent = kind === "event" || kind === "sound" ? title : `Like ${queryDescription}`;
  findElement("#title").dataset.kind = { event: "trained event", sound: "sound" }[kind] ?? "";
  document.title = `${findElement("#title").textContent} · medspark`;
  findElement("#play-query").hidden = !moment;
  const queryCard = moment && new Card(moment, null, () => {});
  findElement("#play-query").onclick = () => queryCard.togglePlayback();
  for (const link of findElement("#tabs").children) {
    link.href = buildRouteLink({ ...route, tab: link.dataset.tab });
    link.ariaCurrent = link.dataset.tab === tab ? "page" : null;
  }
  for (const name of ["occurrences", "uncertain"]) {
    findElement(`#${name}`).checked = searchOptions[name];
    findElement(`#${name}`).onchange = ({ target }) => navigateTo({ ...route, [name]: target.checked });
  }
  findElement("#occurrences-label").hidden = tab === "judged";
  findElement("#uncertain-label").hidden = tab === "judged" || kind !== "event";
  findElement("#notes").hidden = true;
  findElement("#download-hits").href = buildApiUrl(`${review.path}/hits.csv`, {
    occurrences: searchOptions.occurrences,
    top: 10_000,
  });
  findElement("#download-verdicts").href = buildApiUrl(`${review.path}/verdicts.csv`);
}

function showVerdicts() {
  if (!review.metadata) return;
  const { name, kind, is_trained, expected, cluster_commands } = review.metadata;
  const yesCount = review.verdicts.filter((hit) => hit.verdict === "yes").length;
  const missingCount = is_trained ? Number(!review.verdicts.length) : minPositiveCount - yesCount;
  if (document.activeElement !== findElement("#name")) findElement("#name").value = name;
  findElement("#name").readOnly = kind === "event";
  findElement("#yes-count").textContent = `${yesCount} yes`;
  findElement("#no-count").textContent = `${review.verdicts.length - yesCount} no`;
  findElement("#train").disabled = missingCount > 0;
  findElement("#train").textContent = is_trained ? "Train again and score" : "Train and score";
  findElement("#train-hint").textContent = getTrainingHint(is_trained, yesCount, missingCount);
  Object.assign(findElement("#expected"), {
    hidden: !expected,
    textContent: expected ? formatForecast(expected, kind) : "",
  });
  findElement("#cluster-command").textContent = review.verdicts.length
    ? cluster_commands.join("\n")
    : "Judge some hits first.";
  findElement("#saved").textContent = review.isSaving
    ? "Saving…"
    : review.verdicts.length
      ? "Every verdict is saved"
      : "";
  findElement("#undo").disabled = findElement("#undo-here").disabled = !review.canUndo;
  list?.renderMarks();
}

function formatForecast({ precision, recall, detections, advice }, kind) {
  const note = (kind !== "event" && advice) || ""; // An event's own search shows the advice above its hits.
  const rates = `precision ${precision.toFixed(2)}, recall ${recall.toFixed(2)}`;
  return `Expected at its threshold: ${rates}, about ${formatCount(detections, "video")} detected. ${note}`;
}

function getTrainingHint(isTrained, yesCount, missingCount) {
  if (isTrained) return "Your verdicts are added to this event's labels.";
  if (missingCount > 0) return `Each verdict improves the ranking. To train, say yes to ${missingCount} more.`;
  return yesCount < RECOMMENDED_POSITIVE_COUNT
    ? "You can train now. Ten yeses or more make a better event."
    : "Events that you trained before remain.";
}

/** Apply the `action` of a button or a keyboard shortcut to `card`, which defaults to the current card. */
export async function dispatchAction(action, card = list?.current, { fromKeyboard = false } = {}) {
  if (action === "undo") return undoLastMark();
  if (!card) return;
  if (action === "play") return card.togglePlayback();
  if (action === "widen") return card.cycleViewWidth();
  if (action === "like") return searchByMoment(card.hit);
  if (action === "recording") return openRecording(card.hit, review, refreshRanking);
  if (action === "next" || action === "previous")
    return list.moveSelection(action === "next" ? 1 : -1, getPlaybackOptions());

  const previousMark = review.getMark(card.hit);
  if (previousMark === action && !fromKeyboard) return refreshRanking(review.setMark(card.hit, null));
  const hasChanged = previousMark !== action && !(action === "skip" && previousMark);
  const savePromise = hasChanged && review.setMark(card.hit, action);
  list.selectCard(card, { play: false });
  await Promise.all([
    list.moveSelection(1, getPlaybackOptions()),
    hasChanged && action !== "skip" && refreshRanking(savePromise),
  ]);
}

async function undoLastMark() {
  if (!list || !review.canUndo) return;
  const { hit, savePromise } = review.undoLastMark();
  await Promise.all([list.revealHit(hit, getPlaybackOptions()), refreshRanking(savePromise)]);
}

async function refreshRanking(savePromise) {
  const response = await runWithPriority(async () => {
    await savePromise;
    showMessage("");
    return list?.searchOptions && list.fetchRanking();
  });
  if (response) await review.refresh();
}

async function renameEvent() {
  const name = findElement("#name").value;
  if (name === review.metadata.name) return;
  await review.renameEvent(name).finally(() => (findElement("#name").value = review.metadata.name));
  await refreshRanking();
}

let renamePromise = null;
findElement("#name").onchange = () => (renamePromise = renameEvent()).finally(() => (renamePromise = null));
findElement("#name").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault(); // Otherwise this key press would activate the button that receives the focus.
  (findElement("#train").disabled ? (list?.current?.node ?? findElement("#query")) : findElement("#train")).focus();
};
findElement("#undo").onclick = undoLastMark;
findElement("#more-hits").onclick = () => list.fetchRanking({ loadMore: true });
findElement("#train").onclick = async () => {
  await Promise.all([renamePromise, review.waitForSaves()]);
  await startTraining(review);
};
findElement("#hits").addEventListener("ranked", ({ detail }) => {
  if (detail.command) findElement("#search-command").textContent = detail.command;
});
addEventListener("focus", () => list && review.refresh());
addEventListener("beforeunload", (event) => review?.isSaving && event.preventDefault());
