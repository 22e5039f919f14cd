"""Generate the demo's synthetic corpus: three event classes mixed into amplitude-modulated noise."""

import csv
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np

from medspark.core.arrays import Array

SAMPLE_RATE_HZ = 22_050

Synthesizer = Callable[[np.random.Generator, Array], Array]


def _synthesize_siren(rng: np.random.Generator, times_s: Array) -> Array:
    frequency_hz = rng.uniform(700, 1100) * (1 + 0.3 * np.sin(2 * np.pi * rng.uniform(0.5, 2) * times_s))
    phase = 2 * np.pi * np.cumsum(frequency_hz) / SAMPLE_RATE_HZ
    return np.sin(phase) + 0.4 * np.sin(2 * phase)


def _synthesize_applause(rng: np.random.Generator, times_s: Array) -> Array:
    claps = (rng.random(len(times_s)) < rng.uniform(15, 40) / SAMPLE_RATE_HZ).astype(float)
    return np.convolve(claps, np.exp(-np.arange(400) / 70), "same") * rng.standard_normal(len(times_s))


def _synthesize_engine(rng: np.random.Generator, times_s: Array) -> Array:
    phase_cycles = np.cumsum(rng.uniform(70, 130) * (1 + 0.1 * times_s)) / SAMPLE_RATE_HZ
    return 2 * (phase_cycles % 1) - 1 + 0.1 * rng.standard_normal(len(times_s))


def _synthesize_whistle(rng: np.random.Generator, times_s: Array) -> Array:
    frequency_hz = rng.uniform(700, 1400) * (
        1 + rng.uniform(0.05, 0.3) * np.sin(2 * np.pi * rng.uniform(1, 4) * times_s)
    )
    phase = 2 * np.pi * np.cumsum(frequency_hz) / SAMPLE_RATE_HZ
    return np.sin(phase) + rng.uniform(0, 0.4) * np.sin(2 * phase)


def _synthesize_rain(rng: np.random.Generator, times_s: Array) -> Array:
    drops = (rng.random(len(times_s)) < rng.uniform(30, 120) / SAMPLE_RATE_HZ).astype(float)
    return np.convolve(drops, np.exp(-np.arange(400) / rng.uniform(20, 70)), "same") * rng.normal(size=len(times_s))


def _synthesize_buzzer(rng: np.random.Generator, times_s: Array) -> Array:
    return 2 * (rng.uniform(90, 220) * times_s % 1) - 1


EVENTS: dict[str, Synthesizer] = {
    "applause": _synthesize_applause,
    "engine": _synthesize_engine,
    "siren": _synthesize_siren,
}
_DISTRACTORS = (_synthesize_rain, _synthesize_buzzer, _synthesize_whistle)
_DISTRACTOR_PROBABILITY = 0.5
_EASY_GAIN_RANGE, _HARD_GAIN_RANGE = (1.5, 4), (0.25, 1.5)


def _synthesize_background(rng: np.random.Generator) -> Array:
    """Return 5 to 9 s of amplitude-modulated coloured noise with an RMS of about 1."""
    sample_count = int(rng.uniform(5, 9) * SAMPLE_RATE_HZ)
    spectrum = np.fft.rfft(rng.standard_normal(sample_count))
    noise = np.fft.irfft(spectrum / (20 + np.arange(len(spectrum))) ** rng.uniform(0.2, 1), sample_count)
    envelope = 1 + 0.6 * np.sin(2 * np.pi * rng.uniform(0.1, 1) * np.arange(sample_count) / SAMPLE_RATE_HZ)
    return noise * envelope / noise.std()


def _mix_source(
    rng: np.random.Generator, samples: Array, synthesizer: Synthesizer, gain_range: tuple[float, float]
) -> None:
    """Add 2 to 4 s of `synthesizer` output to `samples` in place, with an RMS drawn from `gain_range`."""
    event_samples = synthesizer(rng, np.arange(int(rng.uniform(2, 4) * SAMPLE_RATE_HZ)) / SAMPLE_RATE_HZ)
    start_index = rng.integers(len(samples) - len(event_samples))
    samples[start_index : start_index + len(event_samples)] += (
        event_samples / event_samples.std() * rng.uniform(*gain_range)
    )


def _synthesize_scene(rng: np.random.Generator, event: str, *, hard: bool) -> Array:
    """Return float32 samples of background noise with `event` mixed in, or with no event if it is empty."""
    samples = _synthesize_background(rng)
    if event:
        _mix_source(rng, samples, EVENTS[event], _HARD_GAIN_RANGE if hard else _EASY_GAIN_RANGE)
    if hard and rng.random() < _DISTRACTOR_PROBABILITY:
        _mix_source(rng, samples, _DISTRACTORS[rng.integers(len(_DISTRACTORS))], _HARD_GAIN_RANGE)
    return np.asarray(samples * rng.uniform(0.2, 0.8) / np.abs(samples).max(), np.float32)


def _write_video(path: Path, samples: Array) -> None:
    temporary_path = path.with_name(f"._{path.name}")
    with av.open(str(temporary_path), "w") as container:
        video_stream = container.add_stream("mpeg4", rate=1, width=64, height=48)
        audio_stream = container.add_stream("aac", rate=SAMPLE_RATE_HZ, layout="mono", options={"aac_coder": "fast"})
        video_frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 96, np.uint8))
        container.mux(video_stream.encode(video_frame) + video_stream.encode())
        audio_frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
        audio_frame.rate = SAMPLE_RATE_HZ
        container.mux(audio_stream.encode(audio_frame) + audio_stream.encode())
    temporary_path.replace(path)


def make_corpus(
    output_directory: Path,
    *,
    videos_per_event: int = 15,
    background_count: int = 30,
    unlabelled_per_class: int = 2,
    hard: bool = False,
) -> tuple[Path, Path]:
    """Write `videos/` and `labels.csv` under `output_directory`, and return their paths.

    Every third labelled video is in the test split. Existing videos are not overwritten.

    Args:
        videos_per_event: The number of labelled videos of each event.
        background_count: The number of labelled background videos.
        unlabelled_per_class: The number of unlabelled videos of each event, and of background, for a search to find.
        hard: Whether to use quieter events, and to add distractor sounds that resemble them.
    """
    video_directory, labels_file = output_directory / "videos", output_directory / "labels.csv"
    video_directory.mkdir(parents=True, exist_ok=True)
    rows = [("path", "event", "split")]
    labelled_events = [*sorted([*EVENTS] * videos_per_event), *[""] * background_count]
    for video_index, event in enumerate([*labelled_events, *[*EVENTS, ""] * unlabelled_per_class]):
        path = video_directory / f"{event or 'background'}-{video_index:03d}.mp4"
        if not path.exists():
            _write_video(path, _synthesize_scene(np.random.default_rng(video_index), event, hard=hard))
        if video_index < len(labelled_events):
            rows.append((path.name, event, "train" if video_index % 3 else "test"))
    with labels_file.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return video_directory, labels_file


def make_long_recording(path: Path, *, scene_count: int = 45) -> None:
    """Write `scene_count` hard scenes of about 7 s, every third with an event, unless `path` exists."""
    if not path.exists():
        rng = np.random.default_rng([0, scene_count])
        events = cycle(name for event in EVENTS for name in ("", event, ""))
        _write_video(
            path, np.concatenate([_synthesize_scene(rng, event, hard=True) for event in islice(events, scene_count)])
        )
