"""Estimate the fundamental frequency with YIN (de Cheveigné and Kawahara, 2002), at 8 kHz."""

import numpy as np

from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel
from medspark.features.layout import HOP_SAMPLES, SAMPLE_RATE

_DOWNSAMPLED_RATE = SAMPLE_RATE // 2
_DOWNSAMPLED_HOP = HOP_SAMPLES // 2
_HOPS_PER_FRAME = 3  # a frame's difference function sums this many hops, each computed once
_LAG_COUNT = 128  # down to 63 Hz
_MIN_LAG = 4  # up to 2 kHz
_THRESHOLD = 0.2
_SILENCE_THRESHOLD = 1e-9  # mean squared difference below which a frame is silence

_TAP_COUNT = 15
_LOW_PASS = (np.sinc(np.arange(-7, 8) * 0.4) * np.hamming(_TAP_COUNT) * 0.4).astype(np.float32)

LEFT_CONTEXT_SAMPLES = _HOPS_PER_FRAME * _DOWNSAMPLED_HOP + _LAG_COUNT // 2 + _TAP_COUNT // 2
"""The number of samples that a frame requires before its centre."""
SPAN_SAMPLES = 2 * (_HOPS_PER_FRAME * _DOWNSAMPLED_HOP + _LAG_COUNT) + _TAP_COUNT
"""The total number of samples that a frame requires."""


def estimate_pitch(samples: Array, frame_count: int) -> Array:
    """Return (frame_count,) in Hz, or 0 if aperiodic. The first frame is centred at `LEFT_CONTEXT_SAMPLES`."""
    return _run_yin(_downsample_by_two(samples[: (frame_count - 1) * HOP_SAMPLES + SPAN_SAMPLES]), frame_count)


@compile_kernel(fastmath=True)
def _downsample_by_two(samples: Array) -> Array:
    downsampled = np.empty((len(samples) - _TAP_COUNT) // 2 + 1, np.float32)
    for i in range(len(downsampled)):
        total = np.float32(0)
        for tap in range(_TAP_COUNT):
            total += _LOW_PASS[tap] * samples[2 * i + tap]
        downsampled[i] = total
    return downsampled


@compile_kernel(fastmath=True)
def _run_yin(samples: Array, frame_count: int) -> Array:
    hop_differences = np.zeros((frame_count + _HOPS_PER_FRAME - 1, _LAG_COUNT), np.float32)
    for hop in range(len(hop_differences)):
        hop_difference = hop_differences[hop]
        for j in range(hop * _DOWNSAMPLED_HOP, (hop + 1) * _DOWNSAMPLED_HOP, 4):  # Unrolled to save loads and stores.
            a, b, c, d = samples[j], samples[j + 1], samples[j + 2], samples[j + 3]
            shifted = samples[j:]
            for lag in range(_LAG_COUNT):
                e, f, g, h = a - shifted[lag], b - shifted[lag + 1], c - shifted[lag + 2], d - shifted[lag + 3]
                hop_difference[lag] += e * e + f * f + g * g + h * h

    pitch_hz = np.zeros(frame_count, np.float32)
    difference = np.empty(_LAG_COUNT, np.float32)
    for t in range(frame_count):
        for lag in range(_LAG_COUNT):
            difference[lag] = hop_differences[t, lag] + hop_differences[t + 1, lag] + hop_differences[t + 2, lag]
        cumulative_sum = np.float32(0)
        for lag in range(1, _LAG_COUNT - 1):
            current = difference[lag]
            cumulative_sum += current
            if np.float32(lag) * current < np.float32(_THRESHOLD) * cumulative_sum and current <= difference[lag + 1]:
                if lag >= _MIN_LAG and cumulative_sum > _SILENCE_THRESHOLD * lag * _HOPS_PER_FRAME * _DOWNSAMPLED_HOP:
                    previous, following = difference[lag - 1], difference[lag + 1]
                    curvature = previous - 2 * current + following
                    shift = 0.5 * (previous - following) / curvature if curvature > 0 and previous >= current else 0.0
                    pitch_hz[t] = _DOWNSAMPLED_RATE / (lag + shift)
                break
    return pitch_hz
