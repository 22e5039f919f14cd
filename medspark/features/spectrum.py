"""Compute the per-frame descriptors from one short-time Fourier transform."""

from functools import cache

import numpy as np
import scipy.fft

from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel
from medspark.features.layout import BAND_COUNT, HOP_SAMPLES, MFCC_COUNT, SAMPLE_RATE, WINDOW_SAMPLES

FFT_SIZE = 512
ROLL_OFF = 0.85
POWER_FLOOR = 1e-10
"""The minimum power, so that digital silence is -100 dB instead of minus infinity."""

_BIN_COUNT = FFT_SIZE // 2 + 1
_HAMMING = np.hamming(WINDOW_SAMPLES + 1)[:-1].astype(np.float32)


@cache
def build_mel_filters() -> Array:
    """Return (100, bin_count): Slaney's equal-area triangular filters, from 0 Hz to the Nyquist frequency."""
    step = np.log(6.4) / 27  # the scale is linear up to 1 kHz, which is 15 mel, and logarithmic above
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, BAND_COUNT + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    frequencies_hz = np.arange(_BIN_COUNT) * SAMPLE_RATE / FFT_SIZE
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array(
        [np.interp(frequencies_hz, corner, (0, 2 / (corner[2] - corner[0]), 0)) for corner in corners], np.float32
    )


@cache
def _build_filter_groups() -> list[tuple[slice, slice, Array]]:
    """Return the filter bank's non-zero diagonal as dense (bands, bins, matrix) blocks, for a quarter of the work."""
    groups = []
    for start_band in range(0, BAND_COUNT, 25):
        filters = build_mel_filters()[start_band : start_band + 25]
        nonzero_bins = np.flatnonzero(filters.any(axis=0))
        bins = slice(nonzero_bins[0], nonzero_bins[-1] + 1)
        groups.append((slice(start_band, start_band + 25), bins, filters[:, bins].T.copy()))
    return groups


@cache
def build_dct_matrix() -> Array:
    """Return (100, 20): the orthonormal DCT-II from log mel bands to MFCCs."""
    return np.ascontiguousarray(scipy.fft.dct(np.eye(BAND_COUNT, dtype=np.float32), norm="ortho")[:, :MFCC_COUNT])


def compute_frame_features(waveform: Array, frame_count: int) -> tuple[Array, Array, Array]:
    """Return the features of `frame_count` frames, the first of which starts one hop into `waveform`.

    The preceding frame is used only for the flux.

    Returns:
        (frame_count, 5): loudness (dB), brightness (Hz), zero crossings per second, flux (dB) and roll-off (Hz).
        (frame_count, 100): the log mel band energies (dB).
        (frame_count, 20): the MFCCs.
    """
    descriptors = np.empty((frame_count + 1, 5), np.float32)
    spectrum = scipy.fft.rfft(_extract_windowed_frames(waveform, _HAMMING, descriptors))
    power = _compute_power(spectrum.view(np.float32), descriptors)
    bands = np.empty((frame_count + 1, BAND_COUNT), np.float32)
    for columns, bins, filters in _build_filter_groups():
        np.matmul(power[:, bins], filters, out=bands[:, columns])
    np.log(np.maximum(bands, POWER_FLOOR, out=bands), out=bands)
    bands *= np.float32(10 / np.log(10))
    _fill_flux(bands, descriptors)
    return descriptors[1:], bands[1:], bands[1:] @ build_dct_matrix()


@compile_kernel(fastmath=True)
def _extract_windowed_frames(waveform: Array, window: Array, descriptors: Array) -> Array:
    """Return windowed, zero-padded frames, and write the loudness and zero-crossing rate to `descriptors`."""
    frames = np.zeros((len(descriptors), FFT_SIZE), np.float32)
    for t in range(len(descriptors)):
        samples, frame = waveform[t * HOP_SAMPLES : t * HOP_SAMPLES + WINDOW_SAMPLES], frames[t]
        energy = np.float32(0)
        for i in range(WINDOW_SAMPLES):
            frame[i] = samples[i] * window[i]
            energy += samples[i] * samples[i]
        crossings, shifted, zero = np.float32(0), samples[1:], np.float32(-1e-10)
        for i in range(WINDOW_SAMPLES - 1):
            crossings += np.float32((samples[i] < zero) != (shifted[i] < zero))
        descriptors[t, 0] = 10 * np.log10(max(float(energy) / WINDOW_SAMPLES, POWER_FLOOR))
        descriptors[t, 2] = crossings * (SAMPLE_RATE / WINDOW_SAMPLES)
    return frames


@compile_kernel(fastmath=True)
def _compute_power(spectrum: Array, descriptors: Array) -> Array:
    """Return the power of an interleaved complex `spectrum`, and write brightness and roll-off to `descriptors`."""
    power = np.empty((len(descriptors), _BIN_COUNT), np.float32)
    magnitude = np.empty(_BIN_COUNT, np.float32)
    bins = np.arange(_BIN_COUNT).astype(np.float32)
    for t in range(len(descriptors)):
        components, row = spectrum[t], power[t]
        total = moment = np.float32(0)
        for k in range(_BIN_COUNT):
            row[k] = components[2 * k] * components[2 * k] + components[2 * k + 1] * components[2 * k + 1]
        for k in range(_BIN_COUNT):
            magnitude[k] = np.sqrt(row[k])
            total += magnitude[k]
            moment += bins[k] * magnitude[k]
        roll_off_bin, upper_sum, max_upper_sum = _BIN_COUNT - 1, np.float32(0), np.float32(1 - ROLL_OFF) * total
        while roll_off_bin > 0 and upper_sum + magnitude[roll_off_bin] <= max_upper_sum:
            upper_sum += magnitude[roll_off_bin]
            roll_off_bin -= 1
        descriptors[t, 1] = moment / total * (SAMPLE_RATE / FFT_SIZE) if total > 1e-18 else 0
        descriptors[t, 4] = roll_off_bin * (SAMPLE_RATE / FFT_SIZE)
    return power


@compile_kernel(fastmath=True)
def _fill_flux(bands: Array, descriptors: Array) -> None:
    """Write the spectral flux, the bands' mean increase since the previous frame, to `descriptors`."""
    for t in range(1, len(bands)):
        rise = np.float32(0)
        for k in range(BAND_COUNT):
            rise += max(bands[t, k] - bands[t - 1, k], np.float32(0))
        descriptors[t, 3] = rise / BAND_COUNT
