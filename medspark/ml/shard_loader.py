"""Read a rank's shard one buffer of blocks at a time, so that the shard need not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from math import ceil

import numpy as np

from medspark.core.arrays import Arrays
from medspark.core.hashing import hash_to_uint64
from medspark.ml.partitioned_dataset import ProcessGroup, Shard
from medspark.ml.training_loop import sum_over_ranks


class ShardLoader[T]:
    """Splits a shard into buffers of about `memory_mb` megabytes, each built by `build_buffer` from its blocks.

    Every rank gets the same number of buffers, some of which may be empty. A shard that fits in one buffer is cached.
    """

    def __init__(
        self,
        shard: Shard[Arrays],
        group: ProcessGroup,
        build_buffer: Callable[[Sequence[Arrays]], T],
        memory_mb: float,
        seed: int,
    ) -> None:
        self._shard, self._build_buffer, self._seed = shard, build_buffer, seed
        buffer_counts = np.zeros(group.size)
        size_in_buffers, blocks = 0.0, []
        for read_block in shard:
            blocks.append(read_block())
            size_in_buffers += sum(array.nbytes for array in blocks[-1].values()) / (memory_mb * 2**20)
            if size_in_buffers > 1 and len(shard) > 1:
                blocks.clear()
        buffer_counts[group.rank] = min(ceil(size_in_buffers), len(shard))
        self._buffer_count = int(sum_over_ranks(buffer_counts, group).max())
        self._cached_buffers = [] if self.is_streamed else [build_buffer(blocks)]

    @property
    def is_streamed(self) -> bool:
        return self._buffer_count > 1

    def iter_buffers(self, epoch: int) -> Iterator[T]:
        """Yield each buffer. The assignment of blocks to buffers is shuffled for each `epoch`."""
        if not self.is_streamed:
            yield from self._cached_buffers
            return
        order = np.random.default_rng(hash_to_uint64(self._seed, "windows", epoch)).permutation(len(self._shard))
        for indices in np.array_split(order, self._buffer_count):
            yield self._build_buffer([self._shard[index]() for index in indices])
