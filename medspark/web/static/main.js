// The entry point: routing, keyboard shortcuts, file drops and error reporting.

import { getJson } from "./api.js";
import { stopPlayback } from "./card.js";
import { findElement, showMessage } from "./dom.js";
import { showHome } from "./home.js";
import { getCurrentRoute, searchByClip } from "./navigation.js";
import { dispatchRecordingAction } from "./recording.js";
import { closeResults, dispatchAction, showResults } from "./results.js";
import { setSuggestions } from "./searchbox.js";
import { resumeTraining } from "./training.js";

const ACTIONS_BY_KEY = {
  y: "yes",
  n: "no",
  s: "skip",
  u: "undo",
  " ": "play",
  j: "next",
  arrowdown: "next",
  k: "previous",
  arrowup: "previous",
  m: "widen",
  r: "recording",
  l: "like",
};

let workspace = null;

async function loadWorkspace() {
  workspace = await getJson("workspace");
  setSuggestions(workspace);
}

async function showRoute() {
  const route = getCurrentRoute();
  const hash = location.hash;
  stopPlayback();
  showMessage("");
  findElement("#recording").close();
  closeResults();
  findElement("#home").hidden = true;
  if (!workspace || !route.search) await loadWorkspace();
  if (hash === location.hash) await (route.search ? showResults(route, workspace) : showHome(workspace));
}

function onKeyDown(event) {
  const { target } = event;
  const key = event.key.toLowerCase();
  const isTyping = target.matches("input:not([type=checkbox], [type=range])");
  const isHandledByControl =
    (key === " " && target.matches("button, summary, input")) ||
    (key.startsWith("arrow") && target.matches("[type=range]"));
  if (isTyping || isHandledByControl || event.ctrlKey || event.metaKey || event.altKey || findElement("#help").open)
    return;

  const isRecordingOpen = findElement("#recording").open;
  const action = (isRecordingOpen || !findElement("#results").hidden) && ACTIONS_BY_KEY[key];
  if (!action && key !== "/" && key !== "?") return;
  event.preventDefault();
  if (key === "/") return findElement("#query").focus();
  if (key === "?") return findElement("#help").showModal();
  if (event.repeat && action !== "next" && action !== "previous") return; // Auto-repeat must not save verdicts on unplayed hits.
  return isRecordingOpen ? dispatchRecordingAction(action) : dispatchAction(action, undefined, { fromKeyboard: true });
}

const searchByFile = (file) => file && searchByClip(file, workspace.upload_limit_mb);

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  // "That verdict was not saved" must not be replaced by other requests that fail with the same error.
  const { message } = event.reason;
  if (!findElement("#message span").textContent.endsWith(message)) showMessage(message, { isError: true });
});
addEventListener("hashchange", showRoute);
addEventListener("keydown", onKeyDown);
addEventListener("trained", loadWorkspace);
addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dropping");
  return searchByFile(event.dataTransfer.files[0]);
});
for (const button of document.querySelectorAll("[data-choose-clip]"))
  button.onclick = () => findElement("#clip").click();
findElement("#clip").onchange = ({ target }) => searchByFile(target.files[0])?.finally(() => (target.value = ""));
findElement("#show-help").onclick = () => findElement("#help").showModal();
findElement("#message button").onclick = () => showMessage("");

showRoute();
resumeTraining();
