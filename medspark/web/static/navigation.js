// Routing, and the functions that start a search. The route is in the URL's hash, so Back and reloading work.

import { buildApiUrl, fetchOrThrow, getSpan, sendJson } from "./api.js";
import { showMessage } from "./dom.js";

export const getCurrentRoute = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const buildRouteLink = (route) => `#${new URLSearchParams(route)}`;

export function navigateTo(route) {
  if (location.hash === buildRouteLink(route)) dispatchEvent(new HashChangeEvent("hashchange"));
  else location.hash = buildRouteLink(route);
}

export async function searchByName(kind, name, route = {}) {
  navigateTo({ search: (await sendJson("POST", "searches", { kind, name })).key, ...route });
}

export async function searchByMoment(span) {
  navigateTo({ search: (await sendJson("POST", "moments", getSpan(span))).key });
}

export async function searchByClip(file, limit_mb) {
  if (file.size > limit_mb * 1e6) {
    throw new Error(`${file.name} has ${Math.ceil(file.size / 1e6)} MB, and a clip may have at most ${limit_mb} MB.`);
  }
  showMessage(`Listening to ${file.name}…`);
  const response = await fetchOrThrow(buildApiUrl("clips", { name: file.name }), { method: "POST", body: file });
  navigateTo({ search: (await response.json()).key });
}
