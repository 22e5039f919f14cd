"""Pool the context features and embeddings of consecutive segments into windows, by a weighted mean.

Loud segments have more weight, so quiet background noise barely changes the window of a short, loud event.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64, keys_to_uniform, make_row_keys
from medspark.features import segment_columns
from medspark.features.context.extract import compute_context_features
from medspark.features.context.layout import INDEX_WIDTH, LOCAL_CONTRAST_COLUMNS, get_column_slice
from medspark.features.context.projection import is_audible

_TENFOLD_WEIGHT_DB = 16
_SEGMENT_BATCH_SIZE = 1000
_POOLED_COLUMNS = np.delete(np.arange(INDEX_WIDTH), LOCAL_CONTRAST_COLUMNS)

INPUT_WIDTH = len(_POOLED_COLUMNS)
BLOCK_SEGMENTS = 80

type Taps = Mapping[int, float]
"""A window function: the weight of each segment, by its offset from the window's segment index."""

type SampledBlock = tuple[tuple[str, int], Array]
"""A (video id, block index) key, and the block's pooled features, with one row per second."""


class PooledFeatures(NamedTuple):
    rows: Array
    """(window_count, feature_count): the context features, followed by any embeddings."""
    levels: Array
    """(window_count,), in dBFS."""


def iter_pooled_features(video: Arrays, taps: Taps, step: int) -> Iterator[PooledFeatures]:
    """Yield the result of `pool_features` for every `step`-th segment of `video`, in batches of several minutes."""
    for start_index in range(0, len(video["segments"]), _SEGMENT_BATCH_SIZE):
        yield pool_features(video, range(start_index, start_index + _SEGMENT_BATCH_SIZE, step), taps)


def pool_features(video: Arrays, segment_range: range, taps: Taps) -> PooledFeatures:
    """Return one window, weighted by `taps`, for each index in `segment_range` that exists in `video`.

    `video` has the arrays `segments`, `frames` and optionally `embeddings`.
    """
    context_slice = slice(max(segment_range.start + min(taps), 0), segment_range.stop + max(taps))
    inputs = compute_context_features(video["segments"], video["frames"], context_slice.start, context_slice.stop)
    # Keep only the spectral shape.
    inputs[:, get_column_slice("band_levels", "band_levels")] -= inputs[:, get_column_slice("loudness", "loudness")]
    embeddings = [video["embeddings"][context_slice]] if "embeddings" in video else []
    inputs = np.hstack([inputs[:, _POOLED_COLUMNS], *embeddings], dtype=np.float32)
    window_indices = (
        np.arange(segment_range.start, min(segment_range.stop, len(video["segments"])), segment_range.step)
        - context_slice.start
    )

    def compute_weighted_means(values: Array, weights: Array) -> Array:
        padded = np.pad(np.hstack([values * weights, weights]), ((-min(taps), max(taps)), (0, 0)))
        sums = np.einsum(
            "t,wtc->wc",
            np.array([*taps.values()], np.float32),
            padded[np.add.outer(window_indices, [*taps]) - min(taps)],
        )
        return sums[:, :-1] / sums[:, -1:]

    loudness = video["segments"][context_slice][:, segment_columns.LOUDNESS]
    levels = 10 * np.log10(compute_weighted_means(10 ** (loudness / 10), np.ones_like(loudness)))
    return PooledFeatures(
        rows=compute_weighted_means(inputs, 10 ** (loudness / _TENFOLD_WEIGHT_DB)), levels=levels[:, 0]
    )


def sample_block_indices(video_id: str, segment_count: int, fraction: float) -> list[int]:
    """Return the indices of a video's sampled blocks. Each is selected with probability `fraction`, by its hash."""
    block_count = -(-segment_count // BLOCK_SEGMENTS)
    block_keys = make_row_keys(hash_to_uint64("stretches", video_id), block_count)
    return np.flatnonzero(keys_to_uniform(block_keys) < fraction).tolist()


def iter_sampled_blocks(video_id: str, video: Arrays, fraction: float, taps: Taps) -> Iterator[SampledBlock]:
    """Yield the audible windows of the blocks that `sample_block_indices` selects, as input to `fit_projection`."""
    for block_index in sample_block_indices(video_id, len(video["segments"]), fraction):
        rows, levels = pool_features(
            video, range(block_index * BLOCK_SEGMENTS, (block_index + 1) * BLOCK_SEGMENTS, 2), taps
        )
        yield (video_id, block_index), rows[is_audible(levels)].astype(np.float16)
