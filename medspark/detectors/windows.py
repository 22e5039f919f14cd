"""Scoring windows. A long recording is scored as many short ones, so that its length does not dilute an event."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from medspark.core.arrays import Array
from medspark.features.layout import SEGMENT_S
from medspark.workspace.index_table import VideoFeatures

_MIN_OVERLAPPING_WINDOW_S = 10  # shorter windows do not overlap, to limit their number
_SAMPLE_CHUNK_COUNT, _SAMPLE_CHUNK_S = 20, 60


@dataclass(frozen=True, kw_only=True)
class ScoringWindows:
    """The windows over an interval of a video. Each segment belongs to the window whose centre is nearest."""

    spans: list[tuple[float, float]]
    """Each window's start and end, in seconds from the start of the video."""
    edges: Array
    """(windows + 1,): window i has the video's segments from `edges[i]` up to `edges[i + 1]`."""

    def expand_to_segments(self, values: Array) -> Array:
        """Repeat each row of (windows, ...) for its segments."""
        return np.repeat(values, np.diff(self.edges), axis=0)


def is_long(duration_s: float, window_s: float) -> bool:
    """Return whether an interval of `duration_s` is scored in windows. A `window_s` of 0 disables windows."""
    return 0 < 2 * window_s < duration_s


def make_scoring_windows(start_s: float, end_s: float, window_s: float) -> ScoringWindows:
    """Return one window if the interval is at most 2 × `window_s`, and otherwise evenly spaced ones of `window_s`.

    Windows of at least 10 s overlap by half.
    """
    start_index = int(start_s / SEGMENT_S)
    end_index = max(round(end_s / SEGMENT_S), start_index + 1)
    if not is_long(end_s - start_s, window_s):
        return ScoringWindows(spans=[(start_s, end_s)], edges=np.array([start_index, end_index]))
    width = ceil(window_s / SEGMENT_S)
    hop = width / 2 if window_s >= _MIN_OVERLAPPING_WINDOW_S else width
    starts = (
        np.linspace(start_index, end_index - width, ceil((end_index - start_index - width) / hop) + 1)
        .round()
        .astype(int)
    )
    return ScoringWindows(
        spans=[(start * SEGMENT_S, (start + width) * SEGMENT_S) for start in starts.tolist()],
        edges=np.concatenate([[start_index], (starts[:-1] + starts[1:] + width) // 2, [end_index]]),
    )


def subsample_long_video(video: VideoFeatures, start_s: float = 0, end_s: float | None = None) -> VideoFeatures:
    """Return the video from `start_s` to `end_s` or, if that exceeds 20 minutes, 20 evenly spaced minutes of it."""
    last_s = min(end_s or np.inf, video.duration_s)
    if last_s - start_s <= _SAMPLE_CHUNK_COUNT * _SAMPLE_CHUNK_S:
        return video.slice_time(start_s, end_s)
    starts = np.linspace(ceil(start_s), last_s - _SAMPLE_CHUNK_S - 1, _SAMPLE_CHUNK_COUNT).astype(int)
    chunks = [video.slice_time(start, start + _SAMPLE_CHUNK_S).arrays for start in starts.tolist()]
    return VideoFeatures(
        id=video.id, arrays={name: np.concatenate([chunk[name] for chunk in chunks]) for name in video.arrays}
    )
