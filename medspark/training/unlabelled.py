"""Seeded draws of the collection's unlabelled windows, for pseudo-negatives and for the calibration sample."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from medspark.core.hashing import hash_to_uint64
from medspark.detectors.windows import is_long
from medspark.inputs.labels.matching import Row
from medspark.inputs.labels.targets import Example

_LABEL_MARGIN_S = 1
"""Audio this close to a labelled interval is not treated as unlabelled, since it may continue the labelled event."""


@dataclass(frozen=True, kw_only=True)
class UnlabelledPool:
    """A uniform sample of the videos that have unlabelled audio."""

    videos: list[Row]
    """In a seeded order, so that any prefix is a uniform sample too."""
    video_count: int
    """The number of such videos in the collection."""
    labelled_examples: dict[str, list[Example]]
    """The training examples by video id."""
    window_s: float
    seed: int

    def list_windows(self, video: Row) -> list[Example]:
        """Return the video's unlabelled windows in a seeded order. A short video without labels is one window."""
        examples = self.labelled_examples.get(video["id"], [])
        whole_video = Example(id=video["id"], revision=video["revision"], group=video["id"])
        if not is_long(video["duration_s"], self.window_s):
            return [] if examples else [whole_video]
        starts_s = np.arange(int(video["duration_s"] / self.window_s)) * self.window_s
        for example in examples:
            ends_before = starts_s + self.window_s <= example.start_s - _LABEL_MARGIN_S
            starts_s = starts_s[ends_before | (starts_s >= (example.end_s or np.inf) + _LABEL_MARGIN_S)]
        rng = np.random.default_rng(hash_to_uint64(self.seed, "window", video["id"]))
        return [
            whole_video._replace(start_s=start_s, end_s=start_s + self.window_s)
            for start_s in rng.permutation(starts_s).tolist()
        ]

    def draw_windows(self, window_count: int, excluded_ids: Container[str] = ()) -> list[tuple[Example, float]]:
        """Draw up to `window_count` windows, spread as evenly as possible over the videos.

        Returns each window with its weight: the number of the collection's unlabelled windows that it represents.
        """
        videos = [video for video in self.videos if video["id"] not in excluded_ids][:window_count]
        weighted_windows: list[tuple[Example, float]] = []
        # Short videos come first, so that long ones can use the remaining budget.
        for index, video in enumerate(sorted(videos, key=lambda video: video["duration_s"])):
            windows = self.list_windows(video)
            selected = windows[: ceil((window_count - len(weighted_windows)) / (len(videos) - index))]
            weighted_windows += [
                (window, self.video_count / len(videos) * len(windows) / len(selected)) for window in selected
            ]
        return weighted_windows


def sample_unlabelled_videos(
    videos: Iterable[Row], training_examples: Sequence[Example], *, max_count: int, window_s: float, seed: int
) -> UnlabelledPool:
    """Sample up to `max_count` of `videos` in one pass. Those that a label covers entirely are skipped."""
    labelled_examples = defaultdict(list)
    for example in training_examples:
        labelled_examples[example.id].append(example)
    video_count = 0

    def has_unlabelled_audio(video: Row) -> bool:
        nonlocal video_count
        examples = labelled_examples.get(video["id"], [])
        is_partly_labelled = all(example.start_s or example.end_s for example in examples)
        result = not examples or (is_partly_labelled and is_long(video["duration_s"], window_s))
        video_count += result
        return result

    candidates = filter(has_unlabelled_audio, videos)
    sample = heapq.nsmallest(max_count, candidates, key=lambda video: hash_to_uint64(seed, "background", video["id"]))
    return UnlabelledPool(
        videos=sample, video_count=video_count, labelled_examples=dict(labelled_examples), window_s=window_s, seed=seed
    )
