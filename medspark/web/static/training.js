// The progress of training and scoring. The server holds the state, so every tab shows it, also after a reload.

import { getJson, sendJson } from "./api.js";
import { findElement, formatTimestamp } from "./dom.js";
import { searchByName } from "./navigation.js";

const POLL_INTERVAL_MS = 700;
const STEP_TITLES = { train: "Step 1 of 2: training", score: "Step 2 of 2: scoring" };

const panel = findElement("#training");
let isPolling = false;

const isActive = (state) => state.status === "running" || state.status === "stopping";

export async function startTraining(review) {
  await pollUntilFinished(await sendJson("POST", `${review.path}/training`));
}

export async function resumeTraining() {
  const state = await getJson("training");
  if (isActive(state)) await pollUntilFinished(state);
}

async function pollUntilFinished(state) {
  if (isPolling) return;
  isPolling = true;
  try {
    for (renderState(state); isActive(state); renderState(state)) {
      await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
      state = await getJson("training");
    }
  } finally {
    isPolling = false;
  }
  dispatchEvent(new Event("trained"));
}

function renderState(state) {
  const { status, event, step, seconds, log } = state;
  const lastLine = log.at(-1) ?? "Starting Spark";
  const [title, detail] = {
    running: [`${STEP_TITLES[step]} “${event}”`, `${formatTimestamp(seconds)} · ${lastLine}`],
    stopping: ["Stopping…", ""],
    stopped: ["Stopped", "What was finished is kept, and training again goes on from there."],
    failed: [`“${event}” could not be ${step === "train" ? "trained" : "scored"}`, lastLine.replace(/^Error: /, "")],
    done: [`“${event}” is trained`, `It took ${formatTimestamp(seconds)}. ${lastLine}.`],
  }[status];
  panel.hidden = false;
  panel.dataset.status = status;
  if (findElement("h2", panel).textContent !== title) findElement("h2", panel).textContent = title; // So that a screen reader announces it once.
  findElement("#training-step").textContent = detail;
  findElement("pre", panel).textContent = log.join("\n");

  const progressBar = findElement("progress", panel);
  const [, completedCount, totalCount] = lastLine.replaceAll(",", "").match(/: (\d+) of (\d+) /) ?? [];
  if (totalCount) progressBar.value = completedCount / totalCount;
  else progressBar.removeAttribute("value");
  progressBar.hidden = findElement("#stop-training").hidden = !isActive(state);
  findElement("#hide-training").hidden = isActive(state);
  findElement("#show-trained").hidden = status !== "done";
  findElement("#show-trained").onclick = async () => {
    await searchByName("event", event);
    panel.hidden = true;
  };
}

findElement("#stop-training").onclick = () => sendJson("DELETE", "training");
findElement("#hide-training").onclick = () => (panel.hidden = true);
