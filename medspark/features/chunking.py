"""Split a sample stream into fixed-size overlapping chunks, independently of the input block sizes."""

from collections.abc import Iterable, Iterator

import numpy as np

from medspark.core.arrays import Array


class OverlapChunker:
    """Produces chunks of `size` samples, with `before` and `after` context samples. Zeros precede the stream."""

    def __init__(self, size: int, *, before: int = 0, after: int = 0) -> None:
        self._size, self._padded_size = size, before + size + after
        self._pending, self._pending_length = [np.zeros(before, np.float32)], before
        self.block_count = self.sample_count = 0
        """The numbers of blocks and samples consumed so far."""

    def iter_chunks(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Consume `blocks`, and yield each chunk whose context is complete. See `get_remainder` for the tail."""
        for block in blocks:
            self.block_count, self.sample_count = self.block_count + 1, self.sample_count + len(block)
            self._pending.append(block)
            self._pending_length += len(block)
            while self._pending_length >= self._padded_size:
                samples = self.get_remainder()
                self._pending, self._pending_length = [samples[self._size :]], len(samples) - self._size
                yield samples[: self._padded_size]

    def get_remainder(self) -> Array:
        """Return the samples after the last chunk, preceded by their left context."""
        return np.concatenate(self._pending) if len(self._pending) > 1 else self._pending[0]
