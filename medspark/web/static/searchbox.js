// The search box, which suggests trained events, sounds and recordings as the user types.

import { getJson } from "./api.js";
import { createElement, findElement, formatTimestamp, getFileName, showMessage } from "./dom.js";
import { searchByName } from "./navigation.js";
import { openRecording } from "./recording.js";

const MAX_NAME_SUGGESTIONS = 8;
const DEBOUNCE_MS = 200;

const input = findElement("#query");
const listbox = findElement("#suggestions");
let nameOptions = [];
let options = [];
let selectedIndex = 0;
let debounceTimer = null;

export function setSuggestions({ events, sounds }) {
  const createOption = (kind, detail) => (text) => ({ text, detail, onSelect: () => searchByName(kind, text) });
  nameOptions = [...events.map(createOption("event", "trained event")), ...sounds.map(createOption("sound", "sound"))];
  const kinds = [events.length && "an event", sounds.length && "a sound", "a file's name"].filter(Boolean);
  input.placeholder = `Type ${kinds.join(", ")}, or drop a clip`;
}

/** Return the options that contain `text`, ordered by exact match, prefix, word prefix, then substring. */
function findMatchingNames(text) {
  const getRank = (name) =>
    [name === text, name.startsWith(text), name.includes(` ${text}`), name.includes(text)].indexOf(true);
  const ranked = nameOptions.map((option) => ({ ...option, rank: getRank(option.text.toLowerCase()) }));
  return ranked
    .filter(({ rank }) => rank >= 0)
    .sort((a, b) => a.rank - b.rank)
    .slice(0, MAX_NAME_SUGGESTIONS);
}

async function findMatchingRecordings(name) {
  const createOption = (video) => ({
    text: getFileName(video.path),
    detail: `recording, ${formatTimestamp(video.duration_s)}`,
    onSelect: () => openRecording(video),
  });
  return (await getJson("videos", { name })).map(createOption);
}

const getQueryText = () => input.value.trim().toLowerCase();

function updateSuggestions() {
  const text = getQueryText();
  clearTimeout(debounceTimer);
  selectedIndex = 0;
  renderOptions(text ? findMatchingNames(text) : []);
  if (!text) return;
  debounceTimer = setTimeout(async () => {
    const recordings = await findMatchingRecordings(text);
    if (text === getQueryText() && document.activeElement === input)
      renderOptions([...findMatchingNames(text), ...recordings]);
  }, DEBOUNCE_MS);
}

function renderOptions(newOptions) {
  options = newOptions;
  const createItem = (option, index) =>
    createElement(
      "li",
      {
        id: `suggestion-${index}`,
        role: "option",
        ariaSelected: index === selectedIndex,
        onclick: () => selectOption(option),
      },
      createElement("span", {}, option.text),
      createElement("small", {}, option.detail),
    );
  listbox.replaceChildren(...options.map(createItem));
  listbox.hidden = !options.length;
  listbox.children[selectedIndex]?.scrollIntoView({ block: "nearest" });
  input.ariaExpanded = options.length > 0;
  input.setAttribute("aria-activedescendant", options.length ? `suggestion-${selectedIndex}` : "");
}

async function selectOption(option) {
  clearTimeout(debounceTimer);
  renderOptions([]);
  await option.onSelect();
  input.value = "";
}

input.onfocus = updateSuggestions;
input.oninput = () => {
  showMessage(""); // A message would cover the suggestions.
  updateSuggestions();
};
input.onblur = () => renderOptions([]);
listbox.onmousedown = (event) => event.preventDefault(); // Keep the focus in the input until the click event.
input.onkeydown = (event) => {
  if (event.key === "Escape") return options.length ? renderOptions([]) : input.blur();
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!offset || !options.length) return;
  event.preventDefault();
  selectedIndex = (selectedIndex + offset + options.length) % options.length;
  renderOptions(options);
};
findElement("#search").onsubmit = async (event) => {
  event.preventDefault();
  if (!getQueryText()) return;
  // If nothing matches, the server's error lists the closest sound names, or explains how to enable them.
  const fallbackOption = { onSelect: () => searchByName("sound", input.value.trim()) };
  await selectOption(
    options[selectedIndex] ??
      findMatchingNames(getQueryText())[0] ??
      (await findMatchingRecordings(getQueryText()))[0] ??
      fallbackOption,
  );
};
