"""Spectral features of each segment, both on its own and relative to the surrounding seconds."""

import numpy as np
from scipy.ndimage import correlate1d, maximum_filter1d, minimum_filter1d, uniform_filter1d

from medspark.core.arrays import Array, Arrays
from medspark.features import segment_columns
from medspark.features.segment_columns import build_gaussian_matrix, build_pooling_matrix

_LEVEL_SEGMENTS, _RANGE_SEGMENTS = 41, 21
_COMB_SPACINGS = (1, 2, 3, 4, 6, 8, 10, 13)  # in bands, between the peaks of a comb

CONTEXT_RADIUS = _LEVEL_SEGMENTS
"""The number of segments on each side that a row depends on."""


def compute_spectral_features(segments: Array) -> Arrays:
    """Return the spectral groups of `GROUP_WIDTHS`, each (segment_count, width), from (segment_count, 291)."""
    loudness, variances = segments[:, segment_columns.LOUDNESS], segments[:, segment_columns.BAND_VARIANCES]
    # A running sum would carry the rounding error of a loud interval into the silence after it.
    power = correlate1d(10 ** (loudness / 10), np.full(_LEVEL_SEGMENTS, 1 / _LEVEL_SEGMENTS), axis=0)
    local_level = 10 * np.log10(power)
    absolute = np.maximum(segments[:, segment_columns.BAND_MEANS], local_level - segment_columns.DYNAMIC_RANGE_DB)
    levels = absolute - local_level
    coarse, fine = absolute @ build_pooling_matrix(10), absolute @ build_pooling_matrix(20)
    extremes = [extreme(coarse, _RANGE_SEGMENTS, axis=0) for extreme in (minimum_filter1d, maximum_filter1d)]
    return {
        "loudness": np.maximum(loudness - local_level, -segment_columns.DYNAMIC_RANGE_DB),
        "band_levels": fine - local_level,
        "band_variances": variances @ build_pooling_matrix(20),
        "timbre": segment_columns.compute_timbre_features(segments),
        "cepstrum": segments[:, segment_columns.CEPSTRUM],
        "cepstral_variances": segments[:, segment_columns.CEPSTRAL_VARIANCES],
        "ripple": segment_columns.compute_ripple_features(levels),
        "fine_structure": _compute_fine_structure(levels, variances),
        "against_local_mean": fine - uniform_filter1d(fine, _LEVEL_SEGMENTS, axis=0),
        "against_local_range": np.hstack([coarse - extreme for extreme in extremes]),
        "against_neighbours": np.hstack(
            [np.arcsinh((coarse - adjacent) / 3) for adjacent in _get_adjacent_rows(coarse)]
        ),
    }


def _get_adjacent_rows(rows: Array) -> tuple[Array, Array]:
    """Return the previous and the next row of each row, with edge padding."""
    return np.vstack([rows[:1], rows[:-1]]), np.vstack([rows[1:], rows[-1:]])


def _compute_fine_structure(levels: Array, variances: Array) -> Array:
    """Return (segment_count, 38): statistics of the spectral peaks at three widths.

    They are the peaks' power, skewness, spacing and change over time, and their correlation with the band variances.
    """
    pooling_matrix = build_pooling_matrix(5)
    narrow, peaks, wide = (
        levels - levels @ build_gaussian_matrix(1),
        levels - levels @ build_gaussian_matrix(2.5),
        levels @ (build_gaussian_matrix(2) - build_gaussian_matrix(6)),
    )
    variance_peaks = variances - variances @ build_gaussian_matrix(2)
    squares = peaks * peaks
    peak_power, variance_peak_power = squares @ pooling_matrix + 0.05, variance_peaks**2 @ pooling_matrix + 1e-3
    combs = [
        np.einsum("ij,ij->i", peaks[:, spacing:], peaks[:, :-spacing]) / (peaks.shape[1] - spacing)
        for spacing in _COMB_SPACINGS
    ]
    return np.hstack(
        [
            np.log(narrow**2 @ pooling_matrix + 0.02),
            np.log(wide**2 @ pooling_matrix + 0.05),
            np.arcsinh((squares * peaks) @ pooling_matrix / peak_power**1.5),
            np.log(variance_peak_power),
            (peaks * variance_peaks) @ pooling_matrix / np.sqrt(peak_power * variance_peak_power),
            np.log(sum((peaks - adjacent) ** 2 for adjacent in _get_adjacent_rows(peaks)) @ pooling_matrix + 0.05),
            np.column_stack(combs) / peak_power.mean(axis=1, keepdims=True),
        ]
    )
