"""Encode a few seconds of a recording for playback."""

import io
from collections.abc import Iterable

import av
import numpy as np

from medspark.audio.clips import cut_clips, encode_wav
from medspark.audio.spectrogram import render_spectrogram_png
from medspark.audio.track import AudioBlock
from medspark.audio.types import Preview
from medspark.core.arrays import Array

_MP3_SAMPLE_RATE, _PREVIEW_SAMPLE_RATE = 16_000, 32_000
_MP3_BIT_RATE = 32_000
_TARGET_PEAK, _MAX_GAIN = 0.7, 30


def encode_mp3(blocks: Iterable[AudioBlock], duration_s: float) -> bytes:
    """Encode the first `duration_s` seconds as MP3, the only compact format that every browser plays."""
    file = io.BytesIO()
    with av.open(file, "w", "mp3") as container:
        track = container.add_stream("mp3", rate=_MP3_SAMPLE_RATE, layout="mono", options={"compression_level": "7"})
        track.codec_context.bit_rate = _MP3_BIT_RATE
        frame = av.AudioFrame.from_ndarray(
            _read_normalised_samples(blocks, duration_s, _MP3_SAMPLE_RATE)[None], "fltp", "mono"
        )
        frame.rate = _MP3_SAMPLE_RATE
        container.mux(track.encode(frame) + track.encode())
    return file.getvalue()


def build_preview(blocks: Iterable[AudioBlock], duration_s: float) -> Preview:
    """Return the first `duration_s` seconds as a WAV file and a spectrogram image."""
    waveform = _read_normalised_samples(blocks, duration_s, _PREVIEW_SAMPLE_RATE)
    return Preview(
        wav=encode_wav(waveform, _PREVIEW_SAMPLE_RATE), png=render_spectrogram_png(waveform, _PREVIEW_SAMPLE_RATE)
    )


def _read_normalised_samples(blocks: Iterable[AudioBlock], duration_s: float, rate: int) -> Array:
    """Decode only the first `duration_s` seconds, and return them peak-normalised and zero-padded to that duration."""
    waveform = np.zeros(max(round(duration_s * rate), 1), np.float32)
    for _, samples in cut_clips(blocks, [(0, duration_s)], rate):
        waveform[: len(samples)] = samples
    return waveform * np.float32(_TARGET_PEAK / max(np.abs(waveform).max(), _TARGET_PEAK / _MAX_GAIN))
