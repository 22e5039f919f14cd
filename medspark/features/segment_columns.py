"""Column slices and level-invariant transforms of the stored segment features."""

from functools import cache

import numpy as np

from medspark.core.arrays import Array
from medspark.features.layout import BAND_COUNT, SEGMENT_NAMES

DYNAMIC_RANGE_DB = 60
"""Bands further than this below the recording's level are clamped, because their values depend on the codec."""

NATS_PER_DB = np.float32(np.log(10) / 10)
"""`exp(decibels * NATS_PER_DB)` converts to power several times faster than `10 ** (decibels / 10)`."""


def _get_column_slice(first_name: str, last_name: str) -> slice:
    return slice(SEGMENT_NAMES.index(first_name), SEGMENT_NAMES.index(last_name) + 1)


LOUDNESS = _get_column_slice("loudness_mean", "loudness_mean")
BAND_MEANS = _get_column_slice("band_0_mean", "band_99_mean")
BAND_VARIANCES = _get_column_slice("band_0_log_variance", "band_99_log_variance")
CEPSTRUM = _get_column_slice("mfcc_1_mean", "mfcc_12_mean")
CEPSTRAL_VARIANCES = _get_column_slice("mfcc_0_log_variance", "delta2_12_log_variance")
_POSITIVE_COLUMNS = [
    SEGMENT_NAMES.index(f"{name}_mean") for name in ("brightness", "zero_crossing_rate", "flux", "roll_off", "pitch")
]
_LOG_OFFSETS = np.array([50, 50, 0.1, 50, 50], np.float32)
_SHAPE_VARIANCES = _get_column_slice("loudness_log_variance", "roll_off_log_variance")
_HARMONICITY = _get_column_slice("pitch_log_variance", "zero_ratio")


@cache
def build_pooling_matrix(group_count: int) -> Array:
    """Return (100, group_count): a matrix that averages groups of adjacent bands."""
    return np.eye(group_count, dtype=np.float32).repeat(BAND_COUNT // group_count, axis=0) * (group_count / BAND_COUNT)


@cache
def build_gaussian_matrix(sigma_bands: float) -> Array:
    """Return (100, 100): a Gaussian filter along frequency, with a standard deviation of `sigma_bands`."""
    offsets = np.arange(-round(4 * sigma_bands), round(4 * sigma_bands) + 1)
    weights = np.exp(-0.5 * (offsets / sigma_bands) ** 2)
    columns = [
        np.bincount((band + offsets).clip(0, BAND_COUNT - 1), weights / weights.sum(), BAND_COUNT)
        for band in range(BAND_COUNT)
    ]
    return np.column_stack(columns).astype(np.float32)


def compute_mean_level(decibels: Array) -> Array:
    """Return the mean power of `decibels`, in dB."""
    return 10 * np.log10(np.mean(10 ** (decibels / 10)))


def compute_timbre_features(segments: Array) -> Array:
    """Return (segment_count, 12): the spectral shape and the pitch, on logarithmic scales."""
    return np.hstack(
        [
            np.log(segments[:, _POSITIVE_COLUMNS] + _LOG_OFFSETS),
            segments[:, _SHAPE_VARIANCES],
            segments[:, _HARMONICITY],
        ]
    )


def compute_ripple_features(levels: Array) -> Array:
    """Return (segment_count, 15): the strength of the spectral peaks, and their persistence between segments."""
    peaks = levels - levels @ build_gaussian_matrix(2)
    peak_persistence = peaks * np.vstack([np.zeros_like(peaks[:1]), peaks[:-1]])
    return np.hstack(
        [np.log(peaks**2 @ build_pooling_matrix(10) + 0.05), np.arcsinh(peak_persistence @ build_pooling_matrix(5))]
    )
