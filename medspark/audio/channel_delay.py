"""Detect channels that carry the same source with a delay, as spaced microphones do. Their mean is comb-filtered.

The measure is the generalized cross-correlation with phase transform (GCC-PHAT; Knapp and Carter, 1976). It weights
every frequency equally, so a broadband delay is detected and the phase difference of a few musical partials is not.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from medspark.core.arrays import Array

_MAX_DELAY_S = 0.01  # Microphones 3.4 m apart.
_BAND_HZ = (100, 7500)
_MIN_CHANNEL_ENERGY = 0.05  # Relative to the loudest channel. A quieter one causes a ripple of under 2 dB.
_ENTER_CORRELATION, _EXIT_CORRELATION = 0.5, 0.25  # Independent channels reach about 0.15.
_MIN_DELAYED_EXCESS = 0.2  # By how much the peak must exceed the correlation at lag 0.
_ANALYSIS_INTERVAL = 16  # In windows. Analysing every window would take as long as decoding it.
_ONSET_ENERGY_RATIO = 4.0  # A window this much louder than the last analysed one is analysed at once.


class DelayDetector:
    """Classify the consecutive windows of one recording."""

    def __init__(self) -> None:
        self._is_delayed = False
        self._analysed_energy = 0.0
        self._windows_since_analysis = 0

    def detect_delay(self, channels: Sequence[Array], window: slice, energies: list[float], rate: int) -> bool:
        """Return whether the channels are delayed copies of each other in this window.

        Args:
            channels: The samples of each channel.
            window: The indices of the window within `channels`.
            energies: Each channel's sum of squares over the window.
            rate: The sample rate in Hz.
        """
        self._windows_since_analysis += 1
        energy = max(energies)
        if self._windows_since_analysis < _ANALYSIS_INTERVAL and energy <= _ONSET_ENERGY_RATIO * self._analysed_energy:
            return self._is_delayed
        loud_channels = [
            channel[window]
            for channel, channel_energy in zip(channels, energies, strict=True)
            if channel_energy >= _MIN_CHANNEL_ENERGY * energy
        ]
        fft_size = 2048 if rate <= 48_000 else 4096
        if len(loud_channels[0]) >= fft_size:
            self._windows_since_analysis, self._analysed_energy = 0, energy
            min_correlation = _EXIT_CORRELATION if self._is_delayed else _ENTER_CORRELATION
            # A microphone array has a signal in every channel. A surround mix leaves some quiet, and is averaged.
            is_pair_or_array = len(loud_channels) in (2, len(channels))
            self._is_delayed = is_pair_or_array and _has_channel_delay(loud_channels, rate, fft_size, min_correlation)
        return self._is_delayed


def _has_channel_delay(channels: list[Array], rate: int, fft_size: int, min_correlation: float) -> bool:
    """Return whether all channels correlate with the first, one of them at a nonzero lag, in the loudest frame."""
    frames = channels[0][: len(channels[0]) // fft_size * fft_size].reshape(-1, fft_size)
    start = int(np.vecdot(frames, frames).argmax()) * fft_size
    taper, weights, lags = _build_analysis_tables(rate, fft_size)
    spectra = np.fft.rfft(np.array([channel[start : start + fft_size] for channel in channels]) * taper)
    spectra = spectra[:, : len(weights)].astype(np.complex128)  # The products can overflow float32.
    cross_spectra = spectra[1:] * spectra[0].conj()
    cross_spectra *= weights / (np.abs(cross_spectra) + 1e-30)
    correlations = np.abs(np.fft.irfft(cross_spectra.astype(np.complex64), fft_size)[:, lags])
    peaks = correlations.max(axis=1)
    return bool(peaks.min() >= min_correlation and (peaks - correlations[:, 0]).max() >= _MIN_DELAYED_EXCESS)


@cache
def _build_analysis_tables(rate: int, fft_size: int) -> tuple[Array, Array, Array]:
    """Return the taper, the bins' weights (identical channels correlate at 1) and the lags' indices, from lag 0."""
    frequencies = np.fft.rfftfreq(fft_size, 1 / rate)
    is_in_band = frequencies[frequencies <= _BAND_HZ[1]] >= _BAND_HZ[0]
    weights = is_in_band * (fft_size / 2 / max(int(is_in_band.sum()), 1))
    max_lag = min(round(_MAX_DELAY_S * rate), fft_size // 4)
    return np.hanning(fft_size).astype(np.float32), weights, np.r_[0 : max_lag + 1, -max_lag:0]
