// Requests to the server. The page's URL contains the token, so every URL here is relative.

export const buildApiUrl = (path, parameters) =>
  `api/${path}${parameters ? `?${new URLSearchParams(parameters)}` : ""}`;

export const getSpan = ({ id, start_s, end_s }) => ({ id, start_s, end_s });

export const getHitKey = (span) => JSON.stringify(getSpan(span));

/** Return the response if it is successful. Otherwise throw an Error whose message is meant for the user. */
export async function fetchOrThrow(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not answer. Start medspark serve again, and open the address that it prints.");
  });
  if (response.ok) return response;
  const isJsonError = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJsonError ? (await response.json()).error : await response.text());
}

export const getJson = async (path, parameters) => (await fetchOrThrow(buildApiUrl(path, parameters))).json();

export async function sendJson(method, path, body = {}, options = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await fetchOrThrow(buildApiUrl(path), { method, headers, body: JSON.stringify(body), ...options })).json();
}

const MAX_CONCURRENT_REQUESTS = 2; // Audio requests must leave browser connections free for saving verdicts.
const queue = [];
let activeCount = 0;
let priorityCount = 0;

/** Queue `task` and resolve to its result. Tasks whose `isUrgent` returns true at dequeue time start first. */
export function enqueueRequest(task, isUrgent = () => false) {
  return new Promise((resolve) => {
    queue.push({ isUrgent, start: () => resolve(task().finally(onRequestFinished)) });
    queueMicrotask(startQueuedRequests);
  });
}

/** Run `task` immediately, and suspend non-urgent queued tasks until it settles: a new ranking makes most of them obsolete. */
export function runWithPriority(task) {
  priorityCount++;
  return task().finally(() => {
    priorityCount--;
    startQueuedRequests();
  });
}

function onRequestFinished() {
  activeCount--;
  startQueuedRequests();
}

export function startQueuedRequests() {
  while (activeCount < MAX_CONCURRENT_REQUESTS && queue.length) {
    const urgentIndex = queue.findIndex((entry) => entry.isUrgent());
    if (urgentIndex < 0 && priorityCount) return;
    activeCount++;
    queue.splice(Math.max(urgentIndex, 0), 1)[0].start();
  }
}
