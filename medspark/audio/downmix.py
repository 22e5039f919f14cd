"""Convert decoded frames to mono, finite float32 samples."""

from collections.abc import Sequence
from typing import Any

import av
import numpy as np

from medspark.audio.channel_delay import DelayDetector
from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel

WINDOW_SIZE = 8192
"""Samples per downmix decision. A block is a few windows, to fit in the CPU cache; its size does not affect results."""

_MAX_SAMPLE = 2.0**32  # Float audio can be scaled like 32-bit integers. A larger value is corrupt.
_IDENTICAL_CORRELATION = 0.9999
_CROSSFADE = np.linspace(0, 1, 256, dtype=np.float32)

# For each FFmpeg sample format: the dtype, the value of silence and the value of full scale.
_SAMPLE_FORMATS = {
    "u8": ("u1", 128, 2**7),
    "s16": ("i2", 0, 2**15),
    "s32": ("i4", 0, 2**31),
    "s64": ("i8", 0, 2**63),
    "flt": ("f4", 0, 1),
    "dbl": ("f8", 0, 1),
}


class Downmixer:
    """Mix the consecutive blocks of one recording to mono.

    The output is the mean of the channels, or one channel in windows where they cancel or are delayed copies.
    """

    def __init__(self) -> None:
        self._detector = DelayDetector()
        self._selected_index: int | None = None

    def mix_channels(self, channels: Sequence[Array], rate: int) -> tuple[Array, int]:
        """Return the mix of float32 `channels` of equal length, and the number of invalid samples, which become 0."""
        mono, energies, total_energy = _mix_windows(tuple(channels))
        invalid_count = 0
        if not total_energy <= _MAX_SAMPLE**2:
            is_invalid = ~(np.abs(channels) <= _MAX_SAMPLE)
            channels = tuple(np.where(is_invalid, np.float32(0), channels))
            mono, energies, _ = _mix_windows(channels)
            invalid_count = int(is_invalid.any(axis=0).sum())
        if len(channels) > 1 and rate:  # A frame that was not decoded from a file may have no rate.
            self._replace_delayed_windows(mono, channels, energies, rate)
        return mono, invalid_count

    def _replace_delayed_windows(self, mono: Array, channels: Sequence[Array], energies: Array, rate: int) -> None:
        for window_index, (*channel_energies, mean_energy) in enumerate(energies.tolist()):
            window = slice(window_index * WINDOW_SIZE, (window_index + 1) * WINDOW_SIZE)
            are_identical = mean_energy * len(channels) >= _IDENTICAL_CORRELATION * sum(channel_energies)
            previous_index, index = self._selected_index, None
            if not are_identical and self._detector.detect_delay(channels, window, channel_energies, rate):
                min_energy = 0.5 * max(channel_energies)
                index = next(index for index, energy in enumerate(channel_energies) if energy >= min_energy)
            self._selected_index = index
            if index is None and previous_index is None:
                continue
            output = mono[window]
            previous = output if previous_index is None else channels[previous_index][window]
            fade_out = previous[: len(_CROSSFADE)].copy()
            if index is not None:
                output[:] = channels[index][window]
            if index != previous_index:  # An abrupt switch would click.
                output[: len(fade_out)] = fade_out + _CROSSFADE[: len(fade_out)] * (output[: len(fade_out)] - fade_out)


def to_mono(frame: av.AudioFrame, downmixer: Downmixer | None = None) -> tuple[Array, int]:
    """Return the frame as mono float32, and the number of invalid samples, which become 0.

    The frames of one recording share a `downmixer`, until the channel layout changes.
    """
    sample_format, sample_count = frame.format, frame.samples
    dtype, silence_value, full_scale = _SAMPLE_FORMATS[sample_format.name.removesuffix("p")]
    planes: tuple[Any, ...] = frame.planes
    if sample_format.is_planar:
        views = [np.frombuffer(plane, dtype, sample_count) for plane in planes]
    else:
        channel_count = frame.layout.nb_channels
        views = list(np.frombuffer(planes[0], dtype, channel_count * sample_count).reshape(-1, channel_count).T)
    if dtype.startswith("i"):  # One pass suffices, because integers cannot overflow or be NaN.
        views = [np.multiply(view, np.float32(1 / full_scale), dtype=np.float32) for view in views]
    elif sample_format.name != "fltp":  # Most decoders output fltp, which is used without a copy.
        with np.errstate(over="ignore", invalid="ignore"):
            views = [(view.astype(np.float32) - silence_value) * (1 / full_scale) for view in views]
    return (downmixer or Downmixer()).mix_channels(views, frame.rate)


@compile_kernel(fastmath={"reassoc", "contract"})
def _mix_windows(channels: tuple[Array, ...]) -> tuple[Array, Array, float]:
    """Return the mean of the channels, or one loud channel in the windows where they cancel.

    Also return the energies (windows, channels + 1), whose last column is that of the mean, and the channels' total.
    """
    channel_count, sample_count, total_energy = len(channels), len(channels[0]), 0.0
    mono = np.zeros(sample_count, np.float32)
    window_energies = np.zeros(((sample_count + WINDOW_SIZE - 1) // WINDOW_SIZE, channel_count + 1), np.float32)
    channel_weight = np.float32(1 / channel_count)
    for start in range(0, sample_count, WINDOW_SIZE):
        mixed = mono[start : start + WINDOW_SIZE]
        energies = window_energies[start // WINDOW_SIZE, :channel_count]
        for channel_index in range(channel_count):
            channel = channels[channel_index][start : start + WINDOW_SIZE]
            energy = np.float32(0)
            for i in range(len(mixed)):
                mixed[i] += channel_weight * channel[i]
                energy += channel[i] * channel[i]
            energies[channel_index] = energy
        total_energy += float(energies.sum())
        if channel_count == 1:
            continue
        energy = np.float32(0)
        for i in range(len(mixed)):
            energy += mixed[i] * mixed[i]
        window_energies[start // WINDOW_SIZE, channel_count] = energy
        # Uncorrelated channels sum to their total energy; the threshold is 10 dB below that.
        if energy * channel_count * channel_count < 0.1 * energies.sum():
            # Use the first loud channel. The loudest would alternate between channels of equal energy.
            selected_channel = channels[np.argmax(energies >= 0.5 * energies.max())]
            for i in range(len(mixed)):
                mixed[i] = selected_channel[start + i]
    return mono, window_energies, total_energy
