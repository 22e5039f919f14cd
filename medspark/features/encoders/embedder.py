"""Embed a sample stream with an encoder, in batches of windows."""

from collections.abc import Iterable
from itertools import groupby

import numpy as np

from medspark.core.arrays import Array
from medspark.features.chunking import OverlapChunker
from medspark.features.encoders.spec import Encoder
from medspark.features.layout import HOP_SAMPLES, count_segments


class Embedder:
    """Embeds one recording block by block, so that feature extraction can consume the same blocks."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._window_samples = encoder.window_segments * encoder.spec.hop_samples
        margin = encoder.margin_samples
        self._chunker = OverlapChunker(encoder.batch_size * self._window_samples, before=margin, after=margin)
        self._embedding_bytes = bytearray()  # Grows in place; a final concatenation would double the memory.
        self._segment_count = 0

    def add_samples(self, block: Array) -> None:
        for chunk in self._chunker.iter_chunks([block]):
            self._embed_chunk(chunk)

    def finish_embeddings(self) -> Array:
        """Return (segment_count, width), with one row per segment of the index. The end is padded with silence."""
        if remaining_segments := count_segments(-(-self._chunker.sample_count // HOP_SAMPLES)) - self._segment_count:
            length = remaining_segments * self._encoder.spec.hop_samples + 2 * self._encoder.margin_samples
            remainder = self._chunker.get_remainder()[:length]
            self._embed_chunk(np.pad(remainder, (0, length - len(remainder))))
        return np.frombuffer(self._embedding_bytes, self._encoder.spec.storage_type).reshape(self._segment_count, -1)

    def _embed_chunk(self, chunk: Array) -> None:
        """Split `chunk` into windows and append their embeddings. A shorter last window is a batch of its own."""
        step, margins = self._window_samples, 2 * self._encoder.margin_samples
        windows = (chunk[start : start + step + margins] for start in range(0, len(chunk) - margins, step))
        for _, batch in groupby(windows, len):
            embeddings = self._encoder.embed_batch(np.stack(list(batch)))
            self._embedding_bytes += embeddings.tobytes()
            self._segment_count += embeddings.shape[0] * embeddings.shape[1]


def embed_blocks(encoder: Encoder, blocks: Iterable[Array]) -> Array:
    """Return (segment_count, width) embeddings for consecutive `blocks` of mono samples at 16 kHz."""
    embedder = Embedder(encoder)
    for block in blocks:
        embedder.add_samples(block)
    return embedder.finish_embeddings()
