"""Extract the stored features of a recording from its audio stream."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from medspark.audio.resample import resample_blocks
from medspark.audio.track import AudioBlock
from medspark.core.arrays import Array
from medspark.features import pitch
from medspark.features.chunking import OverlapChunker
from medspark.features.layout import (
    FRAME_WIDTH,
    HOP_SAMPLES,
    SAMPLE_RATE,
    SEGMENT_FRAMES,
    SEGMENT_WIDTH,
    WINDOW_SAMPLES,
    Features,
    count_segments,
)
from medspark.features.music_detection import MusicDetector
from medspark.features.segments import add_cepstra, summarise_frames
from medspark.features.settings import FeatureSettings
from medspark.features.spectrum import compute_frame_features

_CHUNK_FRAMES = 20 * SEGMENT_FRAMES  # In smaller chunks, call overhead outweighs the better cache use.
_LEFT_CONTEXT_SAMPLES = HOP_SAMPLES + WINDOW_SAMPLES // 2
_RIGHT_CONTEXT_SAMPLES = pitch.SPAN_SAMPLES - pitch.LEFT_CONTEXT_SAMPLES


def extract_audio_features(
    blocks: Iterable[AudioBlock],
    settings: FeatureSettings,
    *,
    tap_waveform: Callable[[Iterable[Array]], Iterable[Array]] = iter,
) -> Features:
    """Return the features of a recording of any length, with only a few seconds of audio in memory.

    The 16 kHz samples pass through `tap_waveform`, so that an encoder can process them without a second decode.
    """
    music_detector = MusicDetector(settings)
    # These grow in place; a final concatenation would double the memory.
    segment_bytes, frame_bytes = bytearray(), bytearray()
    for samples, frame_count in _iter_chunks(
        tap_waveform(resample_blocks(music_detector.tap_chunks(blocks), SAMPLE_RATE))
    ):
        descriptors, bands, cepstra = compute_frame_features(samples, frame_count)
        segment_bytes += summarise_frames(
            descriptors,
            bands,
            pitch.estimate_pitch(samples[_LEFT_CONTEXT_SAMPLES - pitch.LEFT_CONTEXT_SAMPLES :], frame_count),
        ).data
        frame_bytes += np.concatenate([cepstra, descriptors[:, :1]], axis=1).data
    frames = np.frombuffer(frame_bytes, np.float32).reshape(-1, FRAME_WIDTH)
    segments = np.frombuffer(segment_bytes, np.float32).reshape(-1, SEGMENT_WIDTH)
    segments = segments[: count_segments(len(frames))]
    add_cepstra(segments, frames)
    return Features(segments=segments, frames=frames, music_ratio=music_detector.estimate_music_ratio())


def _iter_chunks(blocks: Iterable[Array]) -> Iterator[tuple[Array, int]]:
    """Yield each chunk's samples, including context, and its frame count. The end is padded with silence."""
    chunker = OverlapChunker(_CHUNK_FRAMES * HOP_SAMPLES, before=_LEFT_CONTEXT_SAMPLES, after=_RIGHT_CONTEXT_SAMPLES)
    for samples in chunker.iter_chunks(blocks):
        yield samples, _CHUNK_FRAMES
    remainder = chunker.get_remainder()
    remaining_frames = max(-(-(len(remainder) - _LEFT_CONTEXT_SAMPLES) // HOP_SAMPLES), 1) if chunker.block_count else 0
    padded = np.pad(remainder, (0, _RIGHT_CONTEXT_SAMPLES + HOP_SAMPLES))
    for start_frame in range(0, remaining_frames, _CHUNK_FRAMES):
        yield padded[start_frame * HOP_SAMPLES :], min(_CHUNK_FRAMES, remaining_frames - start_frame)
