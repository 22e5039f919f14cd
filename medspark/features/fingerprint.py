"""The copy detector: fingerprints distinguish a recoded copy of a recording from a similar recording.

A fingerprint has one byte per 40 ms step. Each bit is set if one of 8 cosine coefficients of the spectrum below
3 kHz increased since the previous step, similar to Haitsma and Kalker (2002). Recoding flips few bits, and an unrelated
recording differs in about half. The byte of a silent step is zero, and is never compared.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.features.layout import FRAME_WIDTH, FRAMES_PER_S, MFCC_COUNT

STEP_FRAMES = 4
STEPS_PER_S = FRAMES_PER_S // STEP_FRAMES

_SILENT_DB = -80
_FRAME_BATCH_SIZE = 100_000
_EXCERPT_S = 4
_LOW_BANDS = slice(5, 70)
_MAX_BIT_ERROR_RATE = 0.3
# The distance from chance, in standard deviations. A search tests far more alignments than a pair of videos has.
_MIN_SEARCH_DEVIATIONS, _MIN_PAIR_DEVIATIONS = 9, 6
_MAX_LAG_STEPS = 7  # Codecs prepend up to 0.25 s of silence.
_COMPARED_FRAMES = 60 * FRAMES_PER_S
_CANDIDATE_WINDOW_COUNT, _SEARCH_RADIUS_S = 64, 2
_BIT_ERROR_PENALTY, _PENALTY_PER_DB, _MAX_LEVEL_DIFFERENCE_DB = 0.05, 0.003, 10


@cache
def _get_low_band_basis() -> Array:
    """Return (cepstra, 8): the map from a frame's MFCCs to the first cosine coefficients of its bands below 3 kHz."""
    from medspark.features.spectrum import build_dct_matrix  # This imports numba, which a search by id does not need.

    bands = build_dct_matrix().T[:, _LOW_BANDS]
    return bands @ np.cos(np.pi * np.outer(np.arange(bands.shape[1]) + 0.5, np.arange(8)) / bands.shape[1])


def compute_fingerprint(frames: Array, frame_offset: int = 0) -> Array:
    """Return the uint8 (step_count,) fingerprint of `frames` (frame_count, 21), starting at `frame_offset`."""
    batch_means = [np.empty((0, 9))]
    for start_index in range(frame_offset, len(frames), _FRAME_BATCH_SIZE):
        batch = frames[start_index : start_index + _FRAME_BATCH_SIZE]
        means = batch[: len(batch) // STEP_FRAMES * STEP_FRAMES].reshape(-1, STEP_FRAMES, FRAME_WIDTH).mean(axis=1)
        batch_means.append(np.hstack([means[:, :MFCC_COUNT] @ _get_low_band_basis(), means[:, MFCC_COUNT:]]))
    steps = np.vstack(batch_means)
    has_increased = np.diff(steps[:, :8], axis=0, prepend=steps[:1, :8]) > 0
    return np.packbits(has_increased & (steps[:, 8:] > _SILENT_DB), axis=1)[:, 0]


def _match_fingerprint(query: Array, candidates: Array, min_deviations: float) -> tuple[Array, Array]:
    """Return the indices of the `candidates` (n, steps) that are copies of `query` (steps,), and their bit error rates.

    A copy's rate is at least `min_deviations` standard deviations below the 0.5 of unrelated audio.
    """
    bit_count = 8 * np.count_nonzero(query)
    if not bit_count:
        return np.empty(0, int), np.empty(0)
    error_rates = np.bitwise_count((candidates ^ query) * (query > 0)).sum(axis=1, dtype=np.uint16) / bit_count
    indices = np.flatnonzero(error_rates <= min(_MAX_BIT_ERROR_RATE, 0.5 - min_deviations * 0.5 / np.sqrt(bit_count)))
    return indices, error_rates[indices]


def compute_middle_fingerprints(frames: Array) -> list[Array]:
    """Return the fingerprints of the middle minute of `frames` (frames, 21), one for each frame offset in a step."""
    start = max(len(frames) - _COMPARED_FRAMES, 0) // 2
    middle = frames[start : start + _COMPARED_FRAMES]
    return [compute_fingerprint(middle, offset) for offset in range(STEP_FRAMES)]


def is_same_recording(left: list[Array], right: list[Array]) -> bool:
    """Return whether two results of `compute_middle_fingerprints` match at a lag of up to 0.28 s."""
    step_count = min(map(len, (*left, *right)))
    candidates = np.lib.stride_tricks.sliding_window_view(np.pad(right[0][:step_count], _MAX_LAG_STEPS), step_count)
    return any(len(_match_fingerprint(query[:step_count], candidates, _MIN_PAIR_DEVIATIONS)[0]) for query in left)


class QueryFingerprint(NamedTuple):
    """The fingerprints of an excerpt of up to 4 s of a query clip."""

    fingerprints: list[Array]
    """One per frame offset, because the clip may start anywhere in a step."""
    level: float
    """The level at the excerpt's centre, in dBFS."""


def select_loudest_excerpt(fingerprints: list[Array], levels: Array) -> QueryFingerprint:
    """Return the excerpt of `fingerprints` around the maximum of `levels`, the clip's dBFS per second."""
    step_count = min(_EXCERPT_S * STEPS_PER_S, *map(len, fingerprints))
    start_index = int(
        np.clip((levels.argmax() + 0.5) * STEPS_PER_S - step_count / 2, 0, min(map(len, fingerprints)) - step_count)
    )
    level = float(_interpolate_level(start_index + step_count / 2, levels))
    return QueryFingerprint(
        fingerprints=[fingerprint[start_index : start_index + step_count] for fingerprint in fingerprints], level=level
    )


def _interpolate_level(step_indices: Array | float, levels: Array) -> Array:
    """Return the level at `step_indices` of a fingerprint, interpolated from the per-second `levels`."""
    return np.interp(np.asarray(step_indices) / STEPS_PER_S - 0.5, np.arange(len(levels)), levels)


def mark_copies(cosines: Array, excerpt: QueryFingerprint, stored: Array, levels: Array) -> None:
    """Raise `cosines` in place to between 0.95 and 1 at each window that contains a copy of `excerpt`.

    The score decreases with the bit error rate and the level difference. Only the seconds around the video's most
    similar windows are compared.

    Args:
        cosines: (window_count,) similarities between the video's windows and the query.
        stored: The video's fingerprint, uint8 (step_count,).
        levels: (window_count,) levels of the video's windows, in dBFS.
    """
    step_count = len(excerpt.fingerprints[0])
    if not 0 < step_count <= len(stored):
        return
    is_candidate = np.zeros(len(cosines) + 2 * _SEARCH_RADIUS_S)
    is_candidate[np.argsort(-cosines, kind="stable")[:_CANDIDATE_WINDOW_COUNT] + _SEARCH_RADIUS_S] = 1
    is_near = np.convolve(is_candidate, np.ones(2 * _SEARCH_RADIUS_S + 1), "valid") > 0
    window_indices = np.minimum(
        (np.arange(len(stored) - step_count + 1) + step_count // 2) // STEPS_PER_S, len(cosines) - 1
    )
    starts = np.flatnonzero(is_near[window_indices])
    candidates = np.lib.stride_tricks.sliding_window_view(stored, step_count)[starts]
    for query in excerpt.fingerprints:
        indices, error_rates = _match_fingerprint(query, candidates, _MIN_SEARCH_DEVIATIONS)
        copy_levels = _interpolate_level(starts[indices] + step_count / 2, levels)
        level_differences = np.minimum(np.abs(copy_levels - excerpt.level), _MAX_LEVEL_DIFFERENCE_DB)
        np.maximum.at(
            cosines,
            window_indices[starts[indices]],
            1 - _BIT_ERROR_PENALTY * error_rates - _PENALTY_PER_DB * level_differences,
        )
