"""The music detector of Amid et al.: spectral peaks are stable for longer in music than in speech."""

from collections.abc import Iterable, Iterator
from math import sqrt

import numpy as np
import soxr

from medspark.audio.track import AudioBlock
from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel
from medspark.features import lpc
from medspark.features.layout import SEGMENT_S
from medspark.features.settings import FeatureSettings

SAMPLE_RATE = 44_100
WINDOW_SAMPLES = 1323  # 30 ms
HOP_SAMPLES = 1102  # 25 ms
PRE_EMPHASIS = 0.97
BINS = slice(2, 175)
"""43 Hz to 3.8 kHz: every codec preserves this band, so no codec's cut-off adds a stable edge to it."""
LINE_FRAMES = 7
THRESHOLD = 0.25
"""Tuned on seven music recordings, three speakers and environmental audio."""

_FLAT_DB = 0.3  # Prevents the ripple of a flat spectrum from counting as edges.
_MIN_CANDIDATE_COUNT = 64  # A long recording retains between this many and twice as many segments.
_THRESHOLD_MARGIN = 0.06  # A segment this close to the threshold gets a fractional vote.
_MIN_DECISIVE_VOTES = 4  # The number of votes of exactly 0 or 1 that early stopping requires.
_MAX_EXAMINED_SEGMENTS = 40
_STANDARD_ERRORS = 1.9
_HAMMING = np.hamming(WINDOW_SAMPLES).astype(np.float32)


def compute_stable_edge_ratio(segment: AudioBlock) -> float:
    """Return the fraction of the spectral edges of `segment` that form lines along the time axis."""
    samples = (
        segment.samples if segment.rate == SAMPLE_RATE else soxr.resample(segment.samples, segment.rate, SAMPLE_RATE)
    )
    samples = samples[1:] - np.float32(PRE_EMPHASIS) * samples[:-1]
    if len(samples) < WINDOW_SAMPLES + (LINE_FRAMES + 1) * HOP_SAMPLES:
        return 0.0
    return float(_compute_line_fraction(lpc.compute_envelopes(samples, _HAMMING, HOP_SAMPLES, BINS)))


@compile_kernel(fastmath=True)
def _compute_line_fraction(image: Array) -> float:
    """Return the fraction of edge magnitude in `image` (frame_count, bin_count) that is stable over time.

    It applies a Sobel filter along frequency, then a morphological opening along time to the edges of each sign.
    """
    slopes = image[:, 2:] - image[:, :-2]
    edges = (slopes[:-2] + 2 * slopes[1:-1] + slopes[2:]) / np.float32(8)
    opening = np.zeros_like(edges)
    width = edges.shape[1]
    for start in range(len(edges) - LINE_FRAMES + 1):
        low, high = edges[start].copy(), edges[start].copy()
        for t in range(start + 1, start + LINE_FRAMES):
            for k in range(width):
                low[k], high[k] = min(low[k], edges[t, k]), max(high[k], edges[t, k])
        for t in range(start, start + LINE_FRAMES):
            for k in range(width):
                opening[t, k] = max(opening[t, k], max(low[k], -high[k]))
    return float(opening.mean() / (np.abs(edges).mean() + _FLAT_DB))


def _compute_vote(segment: AudioBlock) -> float:
    """Return 1 for music and 0 otherwise. Fractional votes near the threshold smooth the ratio of a small sample."""
    return min(max(0.5 + (compute_stable_edge_ratio(segment) - THRESHOLD) / (2 * _THRESHOLD_MARGIN), 0.0), 1.0)


class MusicDetector:
    """Samples segments from an audio stream, and estimates the fraction of them that are music."""

    def __init__(self, settings: FeatureSettings) -> None:
        self._settings = settings
        self._segment_count = 0
        self._vote_sum = 0.0
        self._stride = 1
        self._candidates: list[AudioBlock] = []

    def tap_chunks(self, blocks: Iterable[AudioBlock]) -> Iterator[AudioBlock]:
        """Yield `blocks` unchanged, and collect segments from them."""
        remainder = AudioBlock(np.empty(0, np.float32), SAMPLE_RATE)
        for block in blocks:
            yield block
            samples, segment_samples = block.samples, int(block.rate * SEGMENT_S)
            if block.rate == remainder.rate and len(remainder.samples):
                missing_samples = segment_samples - len(remainder.samples)
                remainder = AudioBlock(np.concatenate([remainder.samples, samples[:missing_samples]]), block.rate)
                if len(remainder.samples) < segment_samples:
                    continue
                self._add_segment(remainder)
                samples = samples[missing_samples:]
            complete_samples = len(samples) // segment_samples * segment_samples
            for start in range(0, complete_samples, segment_samples):
                self._add_segment(AudioBlock(samples[start : start + segment_samples], block.rate))
            remainder = AudioBlock(samples[complete_samples:], block.rate)
        if not self._segment_count and len(remainder.samples):
            self._add_segment(remainder)

    def _add_segment(self, segment: AudioBlock) -> None:
        if self._settings.music_segments == "all":
            self._vote_sum += _compute_vote(segment)
        elif self._segment_count % self._stride == 0:
            # With a stride above 1, each view would keep a whole block in memory.
            self._candidates.append(segment if self._stride == 1 else AudioBlock(segment.samples.copy(), segment.rate))
            if len(self._candidates) > 2 * _MIN_CANDIDATE_COUNT:
                self._candidates = self._candidates[::2]
                self._stride *= 2
        self._segment_count += 1

    def estimate_music_ratio(self) -> float:
        """Return the fraction of music segments. Sampling stops once it differs significantly from `music_verdict`."""
        if not self._candidates:
            return self._vote_sum / max(self._segment_count, 1)
        ratio_threshold, segment_count = self._settings.music_verdict, self._segment_count
        vote_sum, decisive_count, examined_count = 0.0, 0, 0
        candidate_indices = _make_golden_ratio_order(len(self._candidates))[:_MAX_EXAMINED_SEGMENTS]
        for examined_count, index in enumerate(candidate_indices, start=1):
            vote = _compute_vote(self._candidates[index])
            vote_sum, decisive_count = vote_sum + vote, decisive_count + (vote in (0, 1))
            # The standard error of a sample without replacement, if the true ratio equalled the threshold.
            variance = ratio_threshold * (1 - ratio_threshold) / examined_count
            standard_error = sqrt(variance * (segment_count - examined_count) / max(segment_count - 1, 1))
            if (
                decisive_count >= _MIN_DECISIVE_VOTES
                and abs(vote_sum / examined_count - ratio_threshold) > _STANDARD_ERRORS * standard_error
            ):
                break
        return vote_sum / examined_count


def _make_golden_ratio_order(index_count: int) -> list[int]:
    """Return a permutation of `range(index_count)` in which every prefix is evenly distributed."""
    positions = (0.5 + np.arange(index_count) * (sqrt(5) - 1) / 2) % 1
    return [int(rank) for rank in positions.argsort().argsort()]
