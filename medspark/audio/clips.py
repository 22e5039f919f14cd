"""Extract several clips from a recording in one decoding pass."""

import io
import wave
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from medspark.audio.resample import resample_blocks
from medspark.audio.track import AudioBlock
from medspark.core.arrays import Array


def cut_clips(
    blocks: Iterable[AudioBlock], spans: Sequence[tuple[float, float]], rate: int
) -> Iterator[tuple[int, Array]]:
    """Yield each span's index and mono samples once its end is decoded. Decoding stops after the last span.

    Args:
        blocks: The audio of the recording, from its start.
        spans: The (start_s, end_s) intervals, sorted by start. They may overlap.
        rate: The output sample rate in Hz.
    """
    bounds = [(round(start_s * rate), round(end_s * rate)) for start_s, end_s in spans]
    chunks_by_span: dict[int, list[Array]] = {}
    started_count = offset = 0  # `offset` is in samples.
    for chunk in resample_blocks(blocks, rate):
        while started_count < len(bounds) and bounds[started_count][0] < offset + len(chunk):
            chunks_by_span[started_count], started_count = [], started_count + 1
        for span_index in list(chunks_by_span):
            start, end = bounds[span_index]
            chunks_by_span[span_index].append(chunk[max(start - offset, 0) : end - offset].copy())
            if end <= offset + len(chunk):
                yield span_index, np.concatenate(chunks_by_span.pop(span_index))
        offset += len(chunk)
        if started_count == len(bounds) and not chunks_by_span:
            return
    yield from ((span_index, np.concatenate(chunks)) for span_index, chunks in chunks_by_span.items())


def encode_wav(samples: Array, rate: int) -> bytes:
    """Encode mono `samples` as a 16-bit WAV. Audio that exceeds full scale is attenuated, so that it does not clip."""
    peak = np.abs(samples).max(initial=1)
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples / peak * 32767).astype("<i2").tobytes())
    return content.getvalue()
