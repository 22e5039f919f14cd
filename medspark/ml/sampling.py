"""Build, sample and standardise blocks of keyed points: {"rows": (n, d), "keys": (n,)}."""

from collections.abc import Iterable

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64, keys_to_uniform, make_row_keys, rehash_keys
from medspark.ml.partitioned_dataset import PartitionedDataset, sum_blocks


def build_point_block(videos: Iterable[tuple[str, Array]], width: int, seed: int, fraction: float = 1.0) -> Arrays:
    """Return one block of the videos' rows, each with a key that depends only on `seed`, the video id and its index.

    Parameters
    ----------
    videos
        Pairs of a video id and its rows (n, width).
    fraction
        The probability of keeping each row. The selection does not depend on the partitioning.
    """
    blocks: list[Arrays] = [{"rows": np.empty((0, width), np.float32), "keys": np.empty(0, np.uint64)}]
    for video_id, rows in videos:
        blocks.append(
            subsample_points({"rows": rows, "keys": make_row_keys(hash_to_uint64(seed, video_id), len(rows))}, fraction)
        )
    return concatenate_blocks(blocks)


def subsample_points(block: Arrays, fraction: float) -> Arrays:
    """Return the block with each point kept with probability `fraction`, as determined by its key."""
    if fraction >= 1:
        return block
    keep_mask = keys_to_uniform(block["keys"]) < fraction
    # Rehash, because the remaining keys are no longer uniform.
    return {"rows": block["rows"][keep_mask], "keys": rehash_keys(block["keys"][keep_mask], hash_to_uint64("thinned"))}


def concatenate_blocks(blocks: Iterable[Arrays]) -> Arrays:
    block_list = list(blocks)
    return {name: np.concatenate([block[name] for block in block_list]) for name in block_list[0]}


def collect_sample(blocks: PartitionedDataset[Arrays], fraction: float) -> Array:
    """Return `fraction` of the rows, (n, d), on the driver, in an order that does not depend on the partitioning."""
    sampled = concatenate_blocks(blocks.map(lambda block: subsample_points(block, fraction)).collect())
    return sampled["rows"][np.argsort(sampled["keys"])]


def compute_mean_and_std(blocks: PartitionedDataset[Iterable[Array]]) -> Arrays:
    """Return the column statistics of blocks that hold one matrix (n, d) per video.

    They are the number of `videos`, the row `count`, and the `mean` and standard deviation (`scale`), each (d,). A
    constant column has a `scale` of 1.
    """

    def compute_sums(matrices: Iterable[Array]) -> Arrays:
        video_count, row_count, sums, squared_sums = 0, 0, np.zeros(1), np.zeros(1)
        for rows in matrices:
            video_count, row_count = video_count + 1, row_count + len(rows)
            sums = sums + rows.sum(axis=0, dtype=np.float64)
            squared_sums = squared_sums + np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        return {"videos": np.array(video_count), "count": np.array(row_count), "first": sums, "second": squared_sums}

    totals = sum_blocks(blocks.map(compute_sums))
    row_count = max(int(totals["count"]), 1)
    mean = totals["first"] / row_count
    scale = np.sqrt(np.maximum(totals["second"] / row_count - mean**2, 0))
    scale[scale <= 1e-5 * np.maximum(np.abs(mean), 1)] = 1
    counts = {name: np.asarray(totals[name]) for name in ("videos", "count")}
    return {**counts, "mean": mean.astype(np.float32), "scale": scale.astype(np.float32)}


def standardise_rows(rows: Array, normaliser: Arrays) -> Array:
    return (rows - normaliser["mean"]) / normaliser["scale"]
