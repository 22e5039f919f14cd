"""A 79-value summary of a whole video, for finding videos with similar audio."""

from typing import TYPE_CHECKING

import numpy as np

from medspark.core.arrays import Array
from medspark.features import segment_columns
from medspark.features.layout import SEGMENT_MFCC_COUNT

if TYPE_CHECKING:
    import pyarrow as pa

SUMMARY_WIDTH = 79
SUMMARY_TYPE = np.dtype("<f2")

_SUMMARY_MFCC_COUNT = 8
_CEPSTRAL_GROUPS = np.array([0, 1, 2, 4, 8])
_MAX_SEGMENTS = 4096


def compute_summary(segments: Array) -> Array:
    """Return float16 (79,): loudness-weighted means of `segments`, then log deviations of the level and MFCCs."""
    segments = segments[:: -(-len(segments) // _MAX_SEGMENTS)]
    loudness, cepstrum = (
        segments[:, segment_columns.LOUDNESS],
        segments[:, segment_columns.CEPSTRUM][:, :_SUMMARY_MFCC_COUNT],
    )
    level = segment_columns.compute_mean_level(loudness)
    levels = np.maximum(segments[:, segment_columns.BAND_MEANS] - level, -segment_columns.DYNAMIC_RANGE_DB)
    variances = np.add.reduceat(
        segments[:, segment_columns.CEPSTRAL_VARIANCES].reshape(-1, 3, SEGMENT_MFCC_COUNT), _CEPSTRAL_GROUPS, 2
    )
    values = [
        levels @ segment_columns.build_pooling_matrix(10),
        segments[:, segment_columns.BAND_VARIANCES] @ segment_columns.build_pooling_matrix(10),
        segment_columns.compute_timbre_features(segments),
        cepstrum,
        variances.reshape(len(segments), -1),
        segment_columns.compute_ripple_features(levels),
    ]
    weights = np.exp((loudness[:, 0] - loudness.max()) / 10)
    deviations = np.hstack([np.maximum(loudness - level, -segment_columns.DYNAMIC_RANGE_DB), cepstrum]).std(axis=0)
    return np.append(weights @ np.hstack(values) / weights.sum(), np.log(deviations + 0.1)).astype(SUMMARY_TYPE)


def unpack_summaries(column: pa.Array) -> Array:
    """Return the index's `summary` column, which must have no nulls, as a float32 matrix (videos, 79)."""
    offsets = np.frombuffer(column.buffers()[1], np.int32)[column.offset :]
    values = np.frombuffer(column.buffers()[2], SUMMARY_TYPE, len(column) * SUMMARY_WIDTH, offsets[0])
    return values.reshape(-1, SUMMARY_WIDTH).astype(np.float32)


def compute_summary_distances(left: Array, right: Array) -> Array:
    """Return (n, m): the root-mean-square differences below 3 kHz between summaries (n, 79) and (m, 79)."""
    left, right = select_low_band_features(left), select_low_band_features(right)
    squares = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    return np.sqrt(np.maximum(squares, 0) / left.shape[1])


def select_low_band_features(summaries: Array) -> Array:
    """Return the 20 values of (n, 79) summaries that describe audio below 3 kHz, scaled to vary by about 1."""
    levels, variances, peaks, peak_persistence = (
        summaries[:, offset : offset + width] for offset, width in ((0, 6), (10, 6), (55, 5), (65, 3))
    )
    return np.hstack(
        [(levels - levels.mean(axis=1, keepdims=True)) / 3, 2 * variances, 2 * peaks, 2 * peak_persistence]
    )
