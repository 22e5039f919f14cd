"""The weighted Jensen-Shannon divergence of Amid et al., for many weight vectors at once.

    D(p, q) = ½ Σ_k w_k [p_k log(p_k / m_k) + q_k log(q_k / m_k)],  where m = (p + q) / 2

A word with p_k = 0 adds only w·q·log(2)/2, which is linear in q. That part is computed once for each q, as its mass
w·q, and the loops visit only the words with p_k > 0.
"""

import numba
import numpy as np

from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel

_LOG_2 = np.float32(np.log(2))
_SIMD_WIDTH = 32  # the zero padding lets loops run over whole SIMD vectors
_SQRT_HALF_BITS, _MANTISSA_BITS = int(np.float32(0.5**0.5).view(np.int32)), 23


def transpose_and_pad_histograms(histograms: Array) -> Array:
    """Return p and p·log(p) of histograms (n, words) as (2, words, padded n), the layout of `compute_divergences`."""
    padded = np.zeros((2, histograms.shape[1], -(-len(histograms) // _SIMD_WIDTH) * _SIMD_WIDTH), np.float32)
    padded[0, :, : len(histograms)] = histograms.T
    _fill_x_log_x(padded[0].ravel(), padded[1].ravel())
    return padded


def compute_divergence_matrix(left: Array, right: Array, weights: Array) -> Array:
    """Return D as (events, n, m), in nats, for histograms (n, words) and (m, words) and weights (events, words)."""
    padded, weights = transpose_and_pad_histograms(right), weights.astype(np.float32)
    return compute_divergences(left, padded, weights, weights @ padded[0])[..., : len(right)]


@compile_kernel(fastmath=True, error_model="numpy")
def compute_divergences(histograms: Array, others: Array, weights: Array, masses: Array) -> Array:
    """Compute D between each histogram and each of the others, under each event's weights.

    Parameters
    ----------
    histograms
        p, (n, words).
    others
        q, from `transpose_and_pad_histograms`: (2, words, m), where m includes the padding.
    weights
        w, (events, words).
    masses
        w·q, (events, m), which is `weights @ others[0]`.

    Returns
    -------
    (events, n, m), in nats.
    """
    event_count, other_count = masses.shape
    result = np.empty((event_count, len(histograms), other_count), np.float32)
    terms, sums = np.empty(other_count, np.float32), np.empty((event_count, other_count), np.float32)
    for row, histogram in enumerate(histograms):
        sums[:] = 0
        for word, p in enumerate(histogram):
            if p > 0:
                constant = _compute_x_log_x(p) + _LOG_2 * p
                for i in range(other_count):
                    terms[i] = constant + others[1, word, i] - _compute_x_log_x(p + others[0, word, i])
                for event in range(event_count):
                    weight = weights[event, word]
                    for i in range(other_count):
                        sums[event, i] += weight * terms[i]
        for event in range(event_count):
            for i in range(other_count):
                result[event, row, i] = max(np.float32(0.5) * (sums[event, i] + _LOG_2 * masses[event, i]), 0)
    return result


@compile_kernel(fastmath=True, error_model="numpy")
def _fill_x_log_x(values: Array, results: Array) -> None:
    for i in range(len(values)):
        results[i] = _compute_x_log_x(values[i])


@numba.njit(inline="always", fastmath=True, error_model="numpy")
def _compute_x_log_x(value: np.float32) -> np.float32:
    """Return value × log(value), or 0 for 0. numba vectorises this series, but not its own logarithm."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> np.int32(_MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32)  # from √½ to √2
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    square = ratio * ratio
    series = np.float32(2) + square * (np.float32(2 / 3) + square * (np.float32(2 / 5) + square * np.float32(2 / 7)))
    return value * (np.float32(np.int32(exponent)) * _LOG_2 + ratio * series)
