"""Render a spectrogram for display, with time on the x axis and mel-scale frequency on the y axis."""

import av
import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from medspark.core.arrays import Array

MAX_FREQUENCY_HZ = 12_000
IMAGE_WIDTH, IMAGE_HEIGHT = 960, 192

_FFT_SIZE = 1024
_DYNAMIC_RANGE_DB = 58
_TILT_DB_PER_OCTAVE = 3  # Compensates for the typical spectral slope, which would leave the top half dark.
_COLOUR_MAP = [(8, 10, 28), (38, 24, 84), (110, 34, 122), (190, 58, 112), (246, 126, 86), (253, 236, 180)]


def render_spectrogram_png(samples: Array, rate: int) -> bytes:
    """Return a PNG of mono `samples` from 0 Hz to `MAX_FREQUENCY_HZ`, with the brightness relative to the peak."""
    # Frames overlap by at least half, so that no transient is missed.
    frames_per_column = -(-len(samples) // (IMAGE_WIDTH * _FFT_SIZE // 2))
    centres = (
        (np.arange(IMAGE_WIDTH * frames_per_column) + 0.5) * len(samples) / (IMAGE_WIDTH * frames_per_column)
    ).astype(int)
    frames = sliding_window_view(np.pad(samples, _FFT_SIZE // 2), _FFT_SIZE)[centres] * np.hanning(_FFT_SIZE).astype(
        "f4"
    )
    power = (np.abs(scipy.fft.rfft(frames)) ** 2).reshape(IMAGE_WIDTH, frames_per_column, -1).mean(axis=1)

    edges_hz = 700 * np.expm1(np.linspace(0, np.log1p(MAX_FREQUENCY_HZ / 700), IMAGE_HEIGHT + 1))
    bins = (edges_hz * _FFT_SIZE / rate).round().astype(int)
    bands = np.add.reduceat(power, bins, axis=1)[:, :-1] / np.maximum(np.diff(bins), 1)
    decibels = 10 * np.log10(bands + 1e-12) + _TILT_DB_PER_OCTAVE * np.log2(edges_hz[1:] + 200)
    intensities = np.clip(1 + (decibels - max(np.quantile(decibels, 0.999), 0)) / _DYNAMIC_RANGE_DB, 0, 1)
    return _encode_png((255 * intensities.T[::-1]).astype(np.uint8))


def _encode_png(intensities: Array) -> bytes:
    """Encode uint8 `intensities` of shape (IMAGE_HEIGHT, IMAGE_WIDTH) as a palette PNG."""
    stops = np.linspace(0, 255, len(_COLOUR_MAP))
    channels = (np.interp(np.arange(256), stops, channel) for channel in zip(*_COLOUR_MAP, strict=True))
    palette = np.column_stack([np.full(256, 255), *channels]).astype(np.uint8)
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = IMAGE_WIDTH, IMAGE_HEIGHT, "pal8"
    encoder.options = {"compression_level": "1"}
    frame = av.VideoFrame.from_ndarray((np.ascontiguousarray(intensities), palette), "pal8")
    return b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)]))
