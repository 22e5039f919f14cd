"""Resample audio blocks of varying sample rates to one rate."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import soxr

from medspark.audio.track import AudioBlock
from medspark.core.arrays import Array


def resample_blocks(blocks: Iterable[AudioBlock], rate: int) -> Iterator[Array]:
    """Yield the samples at `rate` Hz. Consecutive blocks of one source rate are resampled as a continuous signal."""
    for source_rate, same_rate_blocks in groupby(blocks, key=lambda block: block.rate):
        if source_rate == rate:
            yield from (block.samples for block in same_rate_blocks)
            continue
        resampler = soxr.ResampleStream(source_rate, rate, 1, dtype="float32")
        for block in same_rate_blocks:
            yield resampler.resample_chunk(block.samples)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
