// DOM and formatting functions. Strings are always inserted as text, never as HTML.

export const findElement = (selector, root = document) => root.querySelector(selector);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function createChip(text, detail, onclick) {
  const children = [createElement("span", {}, text), ...(detail ? [createElement("small", {}, detail)] : [])];
  return createElement("button", { className: "chip", onclick }, ...children);
}

export const getFileName = (path) => path.slice(path.lastIndexOf("/") + 1);

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const formatPercent = (fraction) => (fraction < 0.01 ? "<1%" : `${Math.round(100 * fraction)}%`);

/** Format `seconds` as m:ss or h:mm:ss, such as 52:33 or 1:02:07. */
export function formatTimestamp(seconds) {
  const time = new Date(1000 * Math.floor(seconds)).toISOString().slice(14, 19);
  return seconds >= 3600 ? `${Math.floor(seconds / 3600)}:${time}` : time.replace(/^0/, "");
}

/** Set the left and width of `target` to the part of `viewSpan` that `span` covers. */
export function positionElement(target, span, viewSpan) {
  const toFraction = (seconds) =>
    Math.min(Math.max((seconds - viewSpan.start_s) / (viewSpan.end_s - viewSpan.start_s), 0), 1);
  target.style.left = `${100 * toFraction(span.start_s)}%`;
  target.style.width = `${100 * (toFraction(span.end_s) - toFraction(span.start_s))}%`;
}

/** Fill `axis` with tick labels at round times within `span`. */
export function drawAxis(axis, span) {
  const duration_s = span.end_s - span.start_s;
  const step = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600].find((step) => duration_s / step <= 6) ?? 7200;
  const ticks = [];
  for (let time = Math.ceil(span.start_s / step) * step; time < span.end_s - duration_s / 10; time += step) {
    ticks.push(createElement("span", {}, formatTimestamp(time)));
    ticks.at(-1).style.left = `${(100 * (time - span.start_s)) / duration_s}%`;
  }
  axis.replaceChildren(...ticks);
}

/** Draw `points`, pairs of [time in seconds, score from 0 to 1], as an area in an SVG with a 1000 by 100 viewBox. */
export function drawCurve(svg, points, span) {
  const toX = (time) => (1000 * (time - span.start_s)) / (span.end_s - span.start_s);
  const toY = (score) => 97 - 92 * Math.max(score, 0);
  const line = points.map(([time, score]) => `L${toX(time)},${toY(score)}`).join("");
  const area = points.length ? `M-200,110V${toY(points[0][1])}${line}H1200V110z` : "";
  findElement("path", svg).setAttribute("d", area);
}

/** Show `text` in the popover until it is dismissed or replaced. An empty string hides the popover. */
export function showMessage(text, { isError = false } = {}) {
  const messageBox = findElement("#message");
  findElement("span", messageBox).textContent = text;
  messageBox.classList.toggle("error", isError);
  messageBox.togglePopover(false);
  messageBox.togglePopover(Boolean(text));
}
