"""The fused model: fitted detectors, and the calibrators that convert their raw scores to probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.detectors.fitted import FittedDetector
from medspark.detectors.windows import ScoringWindows, make_scoring_windows
from medspark.features.layout import SEGMENT_S
from medspark.ml.calibrator import Calibrator
from medspark.scoring.occurrences import MIN_OCCURRENCE_RATIO, find_peaks
from medspark.workspace.index_table import VideoFeatures

_SEGMENTS_PER_TILE, _MAX_TILES_PER_WINDOW = 10, 12


class Occurrences(NamedTuple):
    """One event's occurrences in one video, by descending score. Times are in seconds from the start of the video."""

    score: Array
    start_s: Array
    end_s: Array


class Prediction(NamedTuple):
    """The fused model's output for one video. The last axis of each array is the event."""

    scores: Arrays
    """Each ranking's probabilities (events,): the maximum over the video's windows."""
    start_s: Array
    end_s: Array
    """With `start_s`, the span of the highest peak, even if that is below the threshold."""
    occurrences: list[Occurrences]
    """One entry per event, from the default ranking."""
    timeline: Array
    """The default ranking's log-likelihood ratios (segments, events)."""


@dataclass(frozen=True)
class FusedModel:
    detectors: Mapping[str, FittedDetector]
    calibrators: Mapping[str, Calibrator]
    window_s: float

    @property
    def columns(self) -> list[str]:
        return sorted({column for fitted in self.detectors.values() for column in fitted.detector.columns})

    @property
    def default_calibrator(self) -> Calibrator:
        return next(iter(self.calibrators.values()))

    def __call__(self, video: VideoFeatures, end_s: float, *, start_s: float = 0) -> Prediction:
        """Score the video from `start_s` to `end_s`, which is usually its duration."""
        windows = make_scoring_windows(start_s, end_s, self.window_s)
        scans = {name: fitted.score_windows(video, windows) for name, fitted in self.detectors.items()}
        window_scores = {name: scan.scores for name, scan in scans.items()}
        segment_scores = {
            name: windows.expand_to_segments(scan.scores) if scan.timeline is None else scan.timeline
            for name, scan in scans.items()
        }
        timeline = self.default_calibrator.compute_ratios(segment_scores)
        if all(scan.timeline is None for scan in scans.values()):
            timeline += self._compute_tile_offsets(video, windows)
        # Detectors may peak in different segments. Shift each window so that its maximum is its calibrated score.
        window_maxima = np.maximum.reduceat(timeline, windows.edges[:-1] - windows.edges[0])
        timeline += windows.expand_to_segments(self.default_calibrator.compute_ratios(window_scores) - window_maxima)

        occurrences, spans = [], np.full((2, timeline.shape[1]), [[start_s], [end_s]], float)
        for event_index, threshold in enumerate(self.default_calibrator.threshold_ratios):
            ratios, starts, ends = find_peaks(np.nan_to_num(timeline[:, event_index], nan=-1e3), threshold)
            starts_s, ends_s = ((windows.edges[0] + segments) * SEGMENT_S for segments in (starts, ends))
            starts_s, ends_s = np.maximum(starts_s, start_s), np.where(ends == len(timeline), end_s, ends_s)
            spans[:, event_index], is_listed = (starts_s[0], ends_s[0]), ratios >= MIN_OCCURRENCE_RATIO
            scores = self.default_calibrator.compute_probabilities(ratios[is_listed], event_index)
            occurrences.append(Occurrences(score=scores, start_s=starts_s[is_listed], end_s=ends_s[is_listed]))
        return Prediction(
            scores={name: calibrator(window_scores).max(axis=0) for name, calibrator in self.calibrators.items()},
            start_s=spans[0],
            end_s=spans[1],
            occurrences=occurrences,
            timeline=timeline,
        )

    def _compute_tile_offsets(self, video: VideoFeatures, windows: ScoringWindows) -> Array:
        """Localise the evidence within each window, for detectors that only score whole windows.

        Each window is split into tiles of about 5 s or more. Returns (segments, events): the log-likelihood ratio of
        each segment's tile minus the maximum over the tiles of its window.
        """
        offsets = []
        for start_segment, end_segment in pairwise(windows.edges.tolist()):
            tile_count = min(ceil((end_segment - start_segment) / _SEGMENTS_PER_TILE), _MAX_TILES_PER_WINDOW)
            if tile_count == 1:
                offsets.append(np.zeros((end_segment - start_segment, len(self.default_calibrator.biases))))
                continue
            edges = start_segment + np.arange(tile_count + 1) * (end_segment - start_segment) // tile_count
            tiles = ScoringWindows(spans=list(pairwise(edges * SEGMENT_S)), edges=edges)
            ratios = self.default_calibrator.compute_ratios(
                {name: fit.score_windows(video, tiles).scores for name, fit in self.detectors.items()}
            )
            offsets.append(tiles.expand_to_segments(ratios - ratios.max(axis=0)))
        return np.concatenate(offsets)
