"""Measure how far floating-point audio exceeds full scale, and compute the gain that brings it back into range."""

from math import ceil, log2

import numpy as np

from medspark.core.arrays import Array

_MAX_OVERSHOOT = 2.0  # +6 dBFS. Lossy codecs overshoot full scale by less.
_WINDOW_SIZE = 2048
_MAX_CREST_FACTOR = 20.0  # A window with a higher peak-to-RMS ratio has isolated corrupt samples.
_MIN_LOSSY_WINDOWS = 8  # A corrupt packet of a lossy codec can decode to any level, and spans fewer windows.


class LevelMeter:
    """Track the peak of a recording, ignoring corrupt samples so that they cannot attenuate all of it."""

    def __init__(self, *, is_lossless: bool) -> None:
        self._min_overloaded_windows = 1 if is_lossless else _MIN_LOSSY_WINDOWS
        self._nonzero_windows = self._overloaded_windows = 0
        self._peak = 0.0

    def measure_block(self, samples: Array, *, is_damaged: bool) -> float:
        """Record the level of `samples`, unless the block `is_damaged`, and return their peak."""
        peak = float(max(samples.max(), -samples.min()))
        if is_damaged or not peak:
            return peak
        if peak <= _MAX_OVERSHOOT:
            self._nonzero_windows += ceil(len(samples) / _WINDOW_SIZE)
            return peak
        windows = np.pad(samples, (0, -len(samples) % _WINDOW_SIZE)).reshape(-1, _WINDOW_SIZE)
        peaks, rms = np.abs(windows).max(axis=1), np.sqrt(np.square(windows).mean(axis=1))
        overloaded = peaks[(peaks > _MAX_OVERSHOOT) & (peaks <= _MAX_CREST_FACTOR * rms)]
        self._nonzero_windows += int(np.count_nonzero(peaks))
        self._overloaded_windows += len(overloaded)
        self._peak = float(overloaded.max(initial=self._peak))
        return peak

    def compute_gain(self, *, has_decode_errors: bool) -> float:
        """Return the power of two that puts the peak between -6 and 0 dBFS, or 1 if the audio is within range.

        With `has_decode_errors`, loud windows may be corrupt packets, so most of the audio must be out of range.
        """
        is_mostly_overloaded = 2 * self._overloaded_windows > self._nonzero_windows
        is_partly_overloaded = self._overloaded_windows >= self._min_overloaded_windows and not has_decode_errors
        return 2.0 ** -ceil(log2(self._peak)) if is_mostly_overloaded or is_partly_overloaded else 1.0
