"""A detector with its learned state, which is sufficient to score a video."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from medspark.core.arrays import Array, Arrays, add_key_prefix, select_by_prefix
from medspark.detectors.protocol import Detector, RawScores
from medspark.detectors.windows import ScoringWindows
from medspark.features.layout import SEGMENT_S
from medspark.workspace.index_table import VideoFeatures

_SEGMENT_BATCH_SIZE = 1000
_MARGIN_SEGMENT_COUNT = 44  # segments on each side that a segment's encoding, or its score, may depend on


def encode_segments(
    detector: Detector,
    front_end: Arrays,
    video: VideoFeatures,
    start_index: int,
    end_index: int,
    dtype: DTypeLike = np.float32,
) -> Array:
    """Return (end_index - start_index, width): a range of the whole video's encoded segments, computed in batches.

    `detector.scores_segments` must be true. `end_index` is exclusive.
    """
    batches = []
    for start in range(start_index, end_index, _SEGMENT_BATCH_SIZE + 2 * _MARGIN_SEGMENT_COUNT):
        end, left_margin = (
            min(start + _SEGMENT_BATCH_SIZE + 2 * _MARGIN_SEGMENT_COUNT, end_index),
            min(start, _MARGIN_SEGMENT_COUNT),
        )
        rows = detector.encode(
            front_end, video.slice_time((start - left_margin) * SEGMENT_S, (end + _MARGIN_SEGMENT_COUNT) * SEGMENT_S)
        )
        # A duration can round to one segment more than the index has, and then the last is repeated.
        batches.append(
            rows[np.arange(left_margin, left_margin + end - start).clip(max=len(rows) - 1)].astype(dtype, copy=False)
        )
    return np.concatenate(batches)


@dataclass(frozen=True)
class FittedDetector:
    detector: Detector
    front_end: Arrays
    model: Arrays
    learned_mask: Array
    """(events,): whether the model has the event, which requires a positive and a negative training example."""
    output_indices: list[int] | None = None
    """The indices of the events to return scores for, or None for all events."""

    @property
    def event_count(self) -> int:
        return len(self.output_indices or self.learned_mask)

    def to_arrays(self) -> Arrays:
        # Saved models store the front end under the prefix "base".
        return {
            **add_key_prefix("base", self.front_end),
            **add_key_prefix("model", self.model),
            "learned": self.learned_mask,
        }

    @classmethod
    def from_arrays(cls, detector: Detector, arrays: Arrays, output_indices: list[int] | None = None) -> FittedDetector:
        return cls(
            detector=detector,
            front_end=select_by_prefix("base", arrays),
            model=select_by_prefix("model", arrays),
            learned_mask=arrays["learned"],
            output_indices=output_indices,
        )

    def score(self, video: VideoFeatures) -> RawScores:
        """Return the raw scores (events,): NaN for an event that was not learned, and for a video without features."""
        return self.score_encoded(self.detector.encode(self.front_end, video) if video.arrays else None)

    def score_windows(self, video: VideoFeatures, windows: ScoringWindows) -> RawScores:
        """Return raw scores (windows, events), and a timeline of the windows' segments if the detector has one."""
        if not self.detector.scores_segments or not self.learned_mask.any():
            return RawScores(scores=np.array([self.score(video.slice_time(*span)).scores for span in windows.spans]))
        start_index, end_index = windows.edges[[0, -1]].tolist()
        if len(windows.spans) == 1:
            raw_scores = self.score_encoded(
                encode_segments(self.detector, self.front_end, video, start_index, end_index)
            )
            return raw_scores._replace(scores=raw_scores.scores[None])
        batches = []
        for start in range(start_index, end_index, _SEGMENT_BATCH_SIZE):
            end, left_margin = (
                min(start + _SEGMENT_BATCH_SIZE, end_index),
                min(start - start_index, _MARGIN_SEGMENT_COUNT),
            )
            encoded = encode_segments(
                self.detector, self.front_end, video, start - left_margin, min(end + _MARGIN_SEGMENT_COUNT, end_index)
            )
            batches.append(cast(Array, self.score_encoded(encoded).timeline)[left_margin : left_margin + end - start])
        timeline = np.concatenate(batches)
        return RawScores(scores=np.maximum.reduceat(timeline, windows.edges[:-1] - start_index), timeline=timeline)

    def score_encoded(self, encoded: Array | None) -> RawScores:
        if encoded is None or not self.learned_mask.any():
            return RawScores(scores=np.full(self.event_count, np.nan, np.float32))
        scores, timeline = self.detector.score(self.model, encoded)
        return RawScores(
            scores=self._expand_to_output_events(scores),
            timeline=None if timeline is None else self._expand_to_output_events(timeline),
        )

    def _expand_to_output_events(self, values: Array) -> Array:
        expanded = np.full((*values.shape[:-1], len(self.learned_mask)), np.nan, np.float32)
        expanded[..., self.learned_mask] = values
        return expanded if self.output_indices is None else expanded[..., self.output_indices]
