"""Estimate the features of a mixture of two signals from the features of each.

Powers are summed per band and frame. A frame's 100 bands are not stored, so they are reconstructed from its MFCCs,
which give the spectral envelope, and its segment's band means, which give the peaks.
"""

from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.features.layout import BAND_COUNT, MFCC_COUNT, SEGMENT_FRAMES, SEGMENT_NAMES
from medspark.features.segment_columns import BAND_MEANS, BAND_VARIANCES, LOUDNESS, NATS_PER_DB
from medspark.features.segments import add_cepstra
from medspark.features.spectrum import build_dct_matrix

# A signal's variance is weighted by its power fraction to this exponent: 2 for stationary signals, 1 if they alternate.
_VARIANCE_MIX_EXPONENT = 1.5
_VARIANCE_COLUMNS = [index for index, name in enumerate(SEGMENT_NAMES) if name.endswith("variance")]
_LOUDNESS_VARIANCE_COLUMN = SEGMENT_NAMES.index("loudness_log_variance")


class _FrameLevels(NamedTuple):
    decibels: Array
    """(segment_count, 50 frames, 101): the bands, and then the loudness."""
    missing_variance: Array
    """(segment_count, 100): the part of each band's stored variance that the MFCCs do not reconstruct."""


def mix_features(background: Arrays, foreground: Arrays, gain_db: float) -> Arrays:
    """Return the `segments`, `frames` and any `embeddings` of `background` plus `foreground` scaled by `gain_db`.

    Both inputs must have the same segment count.
    """
    background_levels, foreground_levels = _estimate_levels(background), _estimate_levels(foreground)
    foreground_powers = np.exp((foreground_levels.decibels + np.float32(gain_db)) * NATS_PER_DB)
    powers = np.exp(background_levels.decibels * NATS_PER_DB) + foreground_powers
    decibels, fractions = np.log(powers) / NATS_PER_DB, (foreground_powers / powers).mean(axis=1)
    band_fractions, fraction = fractions[:, :BAND_COUNT], fractions[:, BAND_COUNT:]

    # The louder signal dominates the pitch and the spectral shape.
    segments = _interpolate_arrays(background["segments"], foreground["segments"], fraction)
    # `add_cepstra` takes the logarithms again.
    segments[:, _VARIANCE_COLUMNS] = np.expm1(segments[:, _VARIANCE_COLUMNS])
    means, variances = decibels.mean(axis=1), decibels.var(axis=1)
    segments[:, BAND_MEANS], segments[:, LOUDNESS] = means[:, :BAND_COUNT], means[:, BAND_COUNT:]
    missing_variance = (1 - band_fractions) ** _VARIANCE_MIX_EXPONENT * background_levels.missing_variance
    missing_variance = missing_variance + band_fractions**_VARIANCE_MIX_EXPONENT * foreground_levels.missing_variance
    segments[:, BAND_VARIANCES] = variances[:, :BAND_COUNT] + missing_variance
    segments[:, _LOUDNESS_VARIANCE_COLUMN] = variances[:, BAND_COUNT]
    frame_levels = decibels.reshape(-1, BAND_COUNT + 1)
    frames = np.hstack([frame_levels[:, :BAND_COUNT] @ build_dct_matrix(), frame_levels[:, BAND_COUNT:]])
    add_cepstra(segments, frames)
    embeddings = (
        {"embeddings": _interpolate_arrays(background["embeddings"], foreground["embeddings"], fraction)}
        if "embeddings" in background
        else {}
    )
    return {"segments": segments, "frames": frames, **embeddings}


def _interpolate_arrays(start: Array, end: Array, fraction: Array) -> Array:
    return start + fraction * (end - start)


def _estimate_levels(arrays: Arrays) -> _FrameLevels:
    segments = arrays["segments"]
    frame_indices = np.arange(len(segments) * SEGMENT_FRAMES).clip(max=len(arrays["frames"]) - 1)
    frames = arrays["frames"][frame_indices.reshape(-1, SEGMENT_FRAMES)]
    envelopes = frames[..., :MFCC_COUNT] @ build_dct_matrix().T
    bands = envelopes + (segments[:, BAND_MEANS] - envelopes.mean(axis=1))[:, None]
    return _FrameLevels(
        decibels=np.concatenate([bands, frames[..., MFCC_COUNT:]], axis=2),
        missing_variance=np.maximum(np.expm1(segments[:, BAND_VARIANCES]) - envelopes.var(axis=1), 0),
    )
