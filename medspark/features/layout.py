"""The time resolution and the column layout of the stored features."""

from math import ceil
from typing import NamedTuple

from medspark.core.arrays import Array, Arrays

SAMPLE_RATE = 16_000
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
FRAMES_PER_S = SAMPLE_RATE // HOP_SAMPLES
SEGMENT_FRAMES = 50
SEGMENT_S = SEGMENT_FRAMES / FRAMES_PER_S
SEGMENT_SAMPLES = SEGMENT_FRAMES * HOP_SAMPLES
ROWS_PER_S = {"segments": 1 / SEGMENT_S, "frames": FRAMES_PER_S, "embeddings": 1 / SEGMENT_S}

BAND_COUNT = 100
MFCC_COUNT = 20
SEGMENT_MFCC_COUNT = 13

FRAME_NAMES = (*(f"mfcc_{i}" for i in range(MFCC_COUNT)), "log_energy")
SHAPE_NAMES = ("loudness", "brightness", "zero_crossing_rate", "flux", "roll_off")
_DESCRIPTORS = (
    *SHAPE_NAMES,
    *(f"{kind}_{i}" for kind in ("mfcc", "delta", "delta2") for i in range(SEGMENT_MFCC_COUNT)),
    *(f"band_{i}" for i in range(BAND_COUNT)),
)
SEGMENT_NAMES = (
    *(f"{name}_mean" for name in _DESCRIPTORS),
    *(f"{name}_log_variance" for name in _DESCRIPTORS),
    "pitch_mean",
    "pitch_log_variance",
    "zero_ratio",
)
FRAME_WIDTH = len(FRAME_NAMES)
SEGMENT_WIDTH = len(SEGMENT_NAMES)


def count_segments(frame_count: int) -> int:
    """Return the segment count. A final segment shorter than 0.25 s is dropped, unless it is the only one."""
    return max(1, (frame_count + SEGMENT_FRAMES // 2) // SEGMENT_FRAMES)


def slice_arrays_by_time(arrays: Arrays, start_s: float, end_s: float) -> Arrays:
    """Return the rows of each of a video's `arrays` that overlap [start_s, end_s), and at least one row of each."""
    sliced_arrays = {}
    for name, rows in arrays.items():
        start_index = min(int(start_s * ROWS_PER_S[name]), len(rows) - 1)
        sliced_arrays[name] = rows[start_index : max(ceil(min(end_s * ROWS_PER_S[name], len(rows))), start_index + 1)]
    return sliced_arrays


class Features(NamedTuple):
    segments: Array
    """(segment_count, 291)"""
    frames: Array
    """(frame_count, 21); frame t is centred at t × 10 ms."""
    music_ratio: float
