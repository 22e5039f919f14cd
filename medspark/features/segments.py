"""Aggregate frame features into the 291 features of each 0.5 s segment."""

import numpy as np

from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel
from medspark.features.layout import SEGMENT_FRAMES, SEGMENT_MFCC_COUNT, SEGMENT_WIDTH, SHAPE_NAMES

_VARIANCE_OFFSET = (SEGMENT_WIDTH - 3) // 2
_CEPSTRA_OFFSET = len(SHAPE_NAMES)
_BANDS_OFFSET = _CEPSTRA_OFFSET + 3 * SEGMENT_MFCC_COUNT

DELTA_RADIUS = 4
"""The number of frames on each side that a delta depends on."""
_FRAME_OFFSETS = np.arange(-DELTA_RADIUS, DELTA_RADIUS + 1)
_QUADRATIC_BASIS = _FRAME_OFFSETS**2 - np.mean(_FRAME_OFFSETS**2)
# The slope of a least-squares line, and the second derivative of a least-squares parabola.
_DELTA_FILTERS = np.array(
    [_FRAME_OFFSETS / np.sum(_FRAME_OFFSETS**2), 2 * _QUADRATIC_BASIS / np.sum(_QUADRATIC_BASIS**2)], np.float32
)


def summarise_frames(descriptors: Array, bands: Array, pitch_hz: Array) -> Array:
    """Return (segment_count, 291) statistics of frames that start at a segment boundary. The last may be short.

    `descriptors` (frame_count, 5) and `bands` (frame_count, 100) come from `compute_frame_features`, and `pitch_hz` is
    (frame_count,). `add_cepstra` completes the result.
    """
    segments = np.zeros((-(-len(descriptors) // SEGMENT_FRAMES), SEGMENT_WIDTH), np.float32)
    _fill_mean_and_variance(descriptors, segments, 0)
    _fill_mean_and_variance(bands, segments, _BANDS_OFFSET)
    _fill_pitch_statistics(pitch_hz, segments)
    return segments


def add_cepstra(segments: Array, frames: Array) -> None:
    """Fill the MFCC columns of `segments` in place from all the `frames`, and convert variances to log(1 + v)."""
    batch_size = 256
    for start_segment in range(0, len(segments), batch_size):
        start = start_segment * SEGMENT_FRAMES
        stop = min(start + batch_size * SEGMENT_FRAMES, len(frames))
        batch = segments[start_segment : start_segment + batch_size]
        _fill_mean_and_variance(append_deltas(frames, SEGMENT_MFCC_COUNT, start, stop), batch, _CEPSTRA_OFFSET)
        for columns in (batch[:, _VARIANCE_OFFSET : 2 * _VARIANCE_OFFSET], batch[:, -2]):
            np.log(1 + columns, out=columns)


def append_deltas(frames: Array, width: int, start: int, stop: int) -> Array:
    """Return (stop - start, 3 * width): `frames[start:stop, :width]`, and its first and second deltas."""
    padded = frames[np.clip(np.arange(start - DELTA_RADIUS, stop + DELTA_RADIUS), 0, len(frames) - 1), :width]
    frame_count = stop - start
    deltas = _apply_filters(np.ascontiguousarray(padded).ravel(), _DELTA_FILTERS, width, frame_count)
    return np.concatenate([padded[DELTA_RADIUS:-DELTA_RADIUS], *deltas.reshape(2, frame_count, width)], axis=1)


@compile_kernel(fastmath=True)
def _apply_filters(flat: Array, filters: Array, width: int, frame_count: int) -> Array:
    result = np.zeros((len(filters), frame_count * width), np.float32)
    for order in range(len(filters)):
        row = result[order]
        for tap in range(filters.shape[1]):
            shifted, weight = flat[tap * width :], filters[order, tap]
            for i in range(len(row)):
                row[i] += weight * shifted[i]
    return result


@compile_kernel(fastmath=True)
def _fill_mean_and_variance(values: Array, segments: Array, column_offset: int) -> None:
    width = values.shape[1]
    for s in range(len(segments)):
        rows = values[s * SEGMENT_FRAMES : (s + 1) * SEGMENT_FRAMES]
        mean, variance = np.zeros(width, np.float32), np.zeros(width, np.float32)
        frame_weight = np.float32(1 / len(rows))
        for t in range(len(rows)):
            for k in range(width):
                mean[k] += frame_weight * rows[t, k]
        for t in range(len(rows)):
            for k in range(width):
                deviation = rows[t, k] - mean[k]
                variance[k] += frame_weight * deviation * deviation
        for k in range(width):
            segments[s, column_offset + k] = mean[k]
            segments[s, _VARIANCE_OFFSET + column_offset + k] = variance[k]


@compile_kernel()
def _fill_pitch_statistics(pitch_hz: Array, segments: Array) -> None:
    for s in range(len(segments)):
        frames = pitch_hz[s * SEGMENT_FRAMES : (s + 1) * SEGMENT_FRAMES]
        harmonic = frames[frames > 0]
        if len(harmonic):
            segments[s, -3] = harmonic.mean()
            segments[s, -2] = harmonic.var()
            segments[s, -1] = len(harmonic) / len(frames)
