"""Group a stream into batches, with at most one batch in memory."""

from collections.abc import Callable, Iterable, Iterator, Sized


def batch_by_size[Chunk: Sized](
    chunks: Iterable[Chunk], get_size: Callable[[Chunk], float], min_size: float
) -> Iterator[list[Chunk]]:
    """Yield lists of `chunks` whose `get_size` values sum to at least `min_size`.

    The last batch may be smaller. Empty chunks are dropped.
    """
    batch: list[Chunk] = []
    batch_size = 0.0
    for chunk in chunks:
        if len(chunk):
            batch.append(chunk)
            batch_size += get_size(chunk)
        if batch_size >= min_size:
            yield batch
            batch, batch_size = [], 0
    if batch:
        yield batch
