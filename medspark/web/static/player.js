// The page's single audio element. Starting playback stops any earlier playback.

const audio = document.body.appendChild(new Audio());
let playback = null;

/** Play `url` from `start_s` to `end_s`. `onProgress` receives the position in seconds, and null when playback ends. */
export function playAudio(url, start_s, end_s, onProgress) {
  stopAudio();
  const currentPlayback = (playback = { end_s, onProgress });
  if (audio.src !== url) audio.src = url;
  audio.currentTime = start_s;
  onProgress(start_s);
  // The browser's autoplay policy rejects play() before the first user gesture.
  audio.play().then(onAnimationFrame, () => playback === currentPlayback && stopAudio());
}

export function stopAudio() {
  audio.pause();
  playback?.onProgress(null);
  playback = null;
}

function updateProgress() {
  if (playback && (audio.ended || audio.currentTime >= playback.end_s)) stopAudio();
  playback?.onProgress(audio.currentTime);
}

function onAnimationFrame() {
  updateProgress();
  if (playback) requestAnimationFrame(onAnimationFrame);
}

audio.addEventListener("timeupdate", updateProgress); // A hidden tab gets no animation frames.
