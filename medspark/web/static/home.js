// The home view: the available queries, or the command that makes the workspace searchable.

import { getJson } from "./api.js";
import { createChip, findElement, formatCount, formatPercent, formatTimestamp, getFileName } from "./dom.js";
import { navigateTo, searchByName } from "./navigation.js";
import { openRecording } from "./recording.js";

const MAX_SOUND_CHIPS = 18;

function fillSection(section, chips) {
  findElement(section).hidden = !chips.length;
  findElement(`${section} .chips`).replaceChildren(...chips);
}

function getNextStep({ has_sound, videos, needs_scoring, quoted_path }) {
  if (!has_sound && videos)
    return ["None of the indexed videos has sound. To see why:", `medspark status -w ${quoted_path} --videos`];
  if (!has_sound)
    return [
      "Nothing is indexed yet. Index a folder, and then reload this page:",
      `medspark index FOLDER -w ${quoted_path} --encoder yamnet`,
    ];
  if (needs_scoring)
    return ["The newest model has not scored the videos yet. To search with it:", `medspark score -w ${quoted_path}`];
  return [];
}

export async function showHome(workspace) {
  const { videos, hours, has_sound, reviews, events, sounds, quoted_path } = workspace;
  const [advice, command] = getNextStep(workspace);
  const duration = hours >= 2 ? formatCount(Math.round(hours), "hour") : formatCount(Math.ceil(60 * hours), "minute");
  document.title = "medspark";
  findElement("#size").textContent = `${formatCount(videos, "video")}, with ${duration} of sound.`;
  findElement("#next-step").hidden = !advice;
  findElement("#next-step p").textContent = advice;
  findElement("#next-step pre").textContent = command;
  findElement("#drop-zone").hidden = !has_sound;
  findElement("#home-encoder").hidden = !has_sound || sounds.length > 0;
  findElement("#home-encoder pre").textContent = `medspark index FOLDER -w ${quoted_path} --encoder yamnet`;
  fillSection(
    "#home-reviews",
    reviews.map(({ key, name, verdicts }) =>
      createChip(name, formatCount(verdicts, "verdict"), () => navigateTo({ search: key })),
    ),
  );
  fillSection(
    "#home-events",
    events.map((name) => createChip(name, "", () => searchByName("event", name))),
  );
  findElement("#home").hidden = false;
  findElement("#query").focus();

  const [soundCounts, recordings] = await Promise.all([sounds.length ? getJson("sounds") : [], getJson("videos")]);
  const detectedSounds = soundCounts.filter(({ videos }) => videos).slice(0, MAX_SOUND_CHIPS);
  fillSection(
    "#home-sounds",
    detectedSounds.map(({ sound, share }) =>
      createChip(sound, formatPercent(share), () => searchByName("sound", sound)),
    ),
  );
  fillSection(
    "#home-videos",
    recordings.map((video) =>
      createChip(getFileName(video.path), formatTimestamp(video.duration_s), () => openRecording(video)),
    ),
  );
}
