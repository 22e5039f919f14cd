"""Temporal modulation features: statistics of the band envelopes around each segment, reconstructed from MFCCs.

They distinguish textures with similar spectra, such as rain, fire and surf.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from medspark.core.arrays import Array, Arrays
from medspark.core.jit import compile_kernel
from medspark.features.layout import MFCC_COUNT, SEGMENT_FRAMES
from medspark.features.segment_columns import build_pooling_matrix
from medspark.features.spectrum import build_dct_matrix

_WINDOW_FRAMES = 64
_RATE_EDGES = (1, 2, 4, 7, 12, 20, 32)  # cycles in a window
_DOWNSAMPLING_FACTOR, _SLOW_RATE_COUNT = 4, 4
_CEPSTRAL_GROUPS = np.array([1, 4, 8, 12, 16])
_BEAT_WINDOW_FRAMES, _BEAT_FFT_SIZE = 192, 320
_LAG_EDGES = (1, 2, 3, 8, 20, 45, 110)  # frames


def compute_modulation_features(frames: Array, segment_count: int) -> Arrays:
    """Return the modulation groups of `GROUP_WIDTHS` for `segment_count` segments, from `frames` (frame_count, 21)."""
    envelopes, coarse_envelopes = _build_envelope_matrix(10).T @ frames.T, _build_envelope_matrix(4).T @ frames.T
    windows = _extract_windows(envelopes, segment_count, _WINDOW_FRAMES)
    cepstral = (
        _compute_modulation_power(_extract_windows(frames[:, 1:MFCC_COUNT].T, segment_count, _WINDOW_FRAMES))
        @ _build_cepstral_group_matrix()
    )
    slow = _compute_modulation_power(_extract_downsampled_windows(coarse_envelopes, segment_count))[
        :, :_SLOW_RATE_COUNT
    ]
    return {
        "band_modulations": np.log(_compute_modulation_power(windows) + 0.01),
        "cepstral_modulations": np.log(cepstral + 0.01),
        "slow_modulations": np.log(slow + 0.01),
        "envelope_shapes": _compute_envelope_statistics(windows),
        "beats": _compute_periodicity(coarse_envelopes, segment_count),
    }


@cache
def _build_cepstral_group_matrix() -> Array:
    """Return (19, 5): maps the powers of MFCCs 1 to 19 to a quarter of each group's sum, with the MFCCs in bels."""
    return np.add.reduceat(np.eye(MFCC_COUNT, dtype=np.float32), _CEPSTRAL_GROUPS, axis=1)[1:] / 400


@cache
def _build_envelope_matrix(band_count: int) -> Array:
    """Return (21, band_count + 1): maps a frame to its band levels and its broadband level, in dB."""
    matrix = np.zeros((MFCC_COUNT + 1, band_count + 1), np.float32)
    matrix[:-1, :-1], matrix[-1, -1] = build_dct_matrix().T @ build_pooling_matrix(band_count), 1
    return matrix


def _extract_windows(channels: Array, segment_count: int, width: int) -> Array:
    """Return (segment_count, channel_count, width): windows centred on the segments, with edge padding.

    `channels` is (channel_count, frame_count).
    """
    margin = (width - SEGMENT_FRAMES) // 2
    padded = np.empty((len(channels), segment_count * SEGMENT_FRAMES + 2 * margin), np.float32)
    available = channels[:, : padded.shape[1] - margin]
    end = margin + available.shape[1]
    padded[:, :margin], padded[:, margin:end], padded[:, end:] = available[:, :1], available, available[:, -1:]
    return sliding_window_view(padded, width, axis=1)[:, ::SEGMENT_FRAMES].swapaxes(0, 1).copy()


def _extract_downsampled_windows(envelopes: Array, segment_count: int) -> Array:
    """Return the windows of `envelopes` at a quarter of the frame rate, with mirror padding."""
    padded = np.hstack([envelopes, envelopes[:, [-1] * (-envelopes.shape[1] % _DOWNSAMPLING_FACTOR)]])
    group_sums = sum(padded[:, phase::_DOWNSAMPLING_FACTOR] for phase in range(_DOWNSAMPLING_FACTOR))
    downsampled = group_sums / np.float32(_DOWNSAMPLING_FACTOR)
    mirrored = np.hstack([downsampled, np.fliplr(downsampled)])
    centres = ((np.arange(segment_count) + 0.5) * SEGMENT_FRAMES / _DOWNSAMPLING_FACTOR).astype(int)
    frame_indices = centres[:, None] + np.arange(_WINDOW_FRAMES) - _WINDOW_FRAMES // 2
    return mirrored.take(frame_indices, axis=1, mode="wrap").swapaxes(0, 1)


@cache
def _build_modulation_filters() -> tuple[Array, Array]:
    """Return Hann-windowed, zero-mean cosines and sines, and the weights that average them into rate bands."""
    hann, cycles = np.hanning(_WINDOW_FRAMES + 2)[1:-1], np.arange(1, _RATE_EDGES[-1])
    phases = 2 * np.pi / _WINDOW_FRAMES * cycles[:, None] * np.arange(_WINDOW_FRAMES)
    basis = np.vstack([np.cos(phases), np.sin(phases)]) * hann * (4 / _WINDOW_FRAMES)
    basis -= basis.sum(axis=1, keepdims=True) * hann / hann.sum()
    rate_weights = [np.tile((low <= cycles) & (cycles < high), 2) / (high - low) for low, high in pairwise(_RATE_EDGES)]
    return basis.astype(np.float32), np.array(rate_weights, np.float32)


def _compute_modulation_power(windows: Array) -> Array:
    """Return the power (segment_count, rate_count, channel_count) of (segment_count, channel_count, 64) windows."""
    basis, rate_weights = _build_modulation_filters()
    amplitudes = basis @ windows.reshape(-1, _WINDOW_FRAMES).T
    powers = rate_weights @ np.square(amplitudes, out=amplitudes)
    return powers.reshape(len(rate_weights), len(windows), -1).swapaxes(0, 1)


@compile_kernel(fastmath=True)
def _compute_envelope_statistics(windows: Array) -> Array:
    """Return (segment_count, 7, band_count) for `windows` (segment_count, band_count, frame_count).

    The statistics are the envelope's maximum, minimum and skewness, the skewness and kurtosis of its deltas, and their
    correlations with the deltas of the next band and of the broadband envelope.
    """
    segment_count, band_count, length = windows.shape
    statistics = np.empty((segment_count, 7, band_count), np.float32)
    deltas = np.empty((band_count, length - 2), np.float32)
    for s in range(segment_count):
        for band in range(band_count):
            envelope, delta = windows[s, band], deltas[band]
            mean = envelope.sum() / np.float32(length)
            second_moment = third_moment = power = np.float32(0)
            for t in range(length):
                second_moment += (envelope[t] - mean) ** 2
                third_moment += (envelope[t] - mean) ** 3
            statistics[s, 0, band], statistics[s, 1, band] = (
                np.log1p(envelope.max() - mean),
                np.log1p(mean - envelope.min()),
            )
            statistics[s, 2, band] = np.arcsinh(third_moment / length / (second_moment / length + 0.1) ** 1.5)
            shifted = envelope[2:]
            for t in range(len(delta)):
                delta[t] = shifted[t] - envelope[t]
                power += delta[t] ** 2
            scale = np.float32((power / len(delta) + 0.1) ** -0.5)
            third_moment = fourth_moment = np.float32(0)
            for t in range(len(delta)):
                delta[t] *= scale
                third_moment += delta[t] ** 3
                fourth_moment += delta[t] ** 4
            statistics[s, 3, band], statistics[s, 4, band] = (
                np.arcsinh(third_moment / len(delta)),
                np.log1p(fourth_moment / len(delta)),
            )
        for band in range(band_count):
            band_deltas, next_band_deltas, broadband_deltas = (
                deltas[band],
                deltas[(band + 1) % band_count],
                deltas[band_count - 1],
            )
            next_band_product = broadband_product = np.float32(0)
            for t in range(len(band_deltas)):
                next_band_product += band_deltas[t] * next_band_deltas[t]
                broadband_product += band_deltas[t] * broadband_deltas[t]
            statistics[s, 5, band], statistics[s, 6, band] = (
                next_band_product / len(band_deltas),
                broadband_product / len(band_deltas),
            )
    return statistics


def _compute_periodicity(envelopes: Array, segment_count: int) -> Array:
    """Return (segment_count, envelope_count, 6): the maximum autocorrelation of the deltas in each lag range."""
    deltas = np.zeros((len(envelopes), envelopes.shape[1] + 1), np.float32)
    deltas[:, 1:-1] = np.diff(envelopes)
    spectra = scipy.fft.rfft(
        _extract_windows(deltas, segment_count, _BEAT_WINDOW_FRAMES).reshape(-1, _BEAT_WINDOW_FRAMES), _BEAT_FFT_SIZE
    )
    autocorrelation = _build_autocorrelation_matrix() @ (np.square(spectra.real) + np.square(spectra.imag)).T
    max_correlations = np.array([autocorrelation[low:high].max(axis=0) for low, high in pairwise(_LAG_EDGES)])
    return (max_correlations / (autocorrelation[0] + 1)).T.reshape(segment_count, len(envelopes), -1)


@cache
def _build_autocorrelation_matrix() -> Array:
    """Return (lag_count, bin_count): maps a power spectrum to the first lags of its autocorrelation."""
    return scipy.fft.irfft(np.eye(_BEAT_FFT_SIZE // 2 + 1), axis=0)[: _LAG_EDGES[-1]].astype(np.float32)
