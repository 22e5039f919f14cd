"""High-order linear prediction."""

import numpy as np
import scipy.fft

from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel

FFT_SIZE = 2048
ORDER = 600
NOISE_FLOOR = 1e-5
"""White noise added, relative to the spectrum's peak. It bounds the condition number, which float32 needs."""

_SIMD_STRIDE = 64  # Loops run over whole SIMD strides, including zero padding.
_FRAMES_PER_GROUP = 4  # Interleaving frames overlaps their divisions. SciPy's FFT also processes four at once.


def compute_envelopes(waveform: Array, window: Array, hop: int, bins: slice) -> Array:
    """Return (frame_count, bin_count): the LPC spectral envelope of each frame in dB, without its gain.

    Args:
        window: The analysis window, of at most FFT_SIZE - ORDER samples.
        hop: The distance between frames, in samples.
        bins: The FFT bins to return.
    """
    frame_count = (len(waveform) - len(window)) // hop + 1
    padded = np.zeros((-(-frame_count // _FRAMES_PER_GROUP) * _FRAMES_PER_GROUP, FFT_SIZE), np.float32)
    _fill_windowed_frames(waveform, window, hop, padded[:frame_count])
    spectra = scipy.fft.rfft(padded)
    _convert_to_power(spectra.view(np.float32))
    lags = scipy.fft.irfft(spectra)[:frame_count, : ORDER + 1].copy()
    lags[:, 0] += NOISE_FLOOR
    padded[:frame_count, : ORDER + 1], padded[:frame_count, ORDER + 1 : len(window)] = _run_levinson_durbin(lags), 0
    return -20 * np.log10(np.abs(scipy.fft.rfft(padded)[:frame_count, bins]) + np.float32(1e-10))


@compile_kernel(fastmath=True)
def _fill_windowed_frames(waveform: Array, window: Array, hop: int, frames: Array) -> None:
    for frame_index, frame in enumerate(frames):
        samples = waveform[frame_index * hop :]
        for i in range(len(window)):
            frame[i] = samples[i] * window[i]


@compile_kernel(fastmath=True)
def _convert_to_power(spectra: Array) -> None:
    """Replace interleaved real and imaginary parts in place by the power relative to each spectrum's peak."""
    power = np.empty(FFT_SIZE // 2 + 1, np.float32)
    for components in spectra:
        for k in range(len(power)):
            power[k] = components[2 * k] * components[2 * k] + components[2 * k + 1] * components[2 * k + 1]
        peak = np.int32(0)
        for bits in power.view(np.int32):  # Positive floats order like their bits, and an integer loop is vectorised.
            peak = max(peak, bits)
        scale = np.float32(1) / max(np.int32(peak).view(np.float32), np.float32(1e-16))
        for k in range(len(power)):
            components[2 * k], components[2 * k + 1] = power[k] * scale, 0


@compile_kernel(fastmath=True, error_model="numpy")
def _run_levinson_durbin(lags: Array) -> Array:
    """Return the (frame_count, ORDER + 1) prediction filters for the autocorrelations `lags`, by Levinson-Durbin.

    The filter is also stored reversed, so that each order takes one forward pass.
    """
    frame_count = len(lags)
    shape = frame_count, (ORDER // _SIMD_STRIDE + 2) * _SIMD_STRIDE
    forward, backward, reversed_lags = (
        np.zeros(shape, np.float32),
        np.zeros(shape, np.float32),
        np.zeros(shape, np.float32),
    )
    errors, residuals = lags[:, 0].copy(), lags[:, 1].copy()
    for frame in range(frame_count):
        forward[frame, 0] = backward[frame, ORDER] = 1
        for i in range(ORDER + 1):
            reversed_lags[frame, 1 + i] = lags[frame, ORDER - i]
    for group_start in range(0, frame_count, _FRAMES_PER_GROUP):
        for order in range(1, ORDER + 1):
            offset, length = np.uint64(ORDER - order), np.uint64((order // _SIMD_STRIDE + 1) * _SIMD_STRIDE)
            for frame in range(np.uint64(group_start), np.uint64(min(group_start + _FRAMES_PER_GROUP, frame_count))):
                if abs(residuals[frame]) >= errors[frame]:  # Rounding error dominates, so skip higher orders.
                    continue
                reflection = -residuals[frame] / errors[frame]
                errors[frame] *= np.float32(1) - reflection * reflection
                residual = np.float32(0)
                for i in range(length):
                    a, b = forward[frame, i], backward[frame, offset + i]
                    updated = a + reflection * b
                    forward[frame, i] = updated
                    backward[frame, offset + i] = b + reflection * a
                    residual += updated * reversed_lags[frame, offset + i]
                residuals[frame] = residual
    return forward[:, : ORDER + 1]
