"""k-means++ (Arthur and Vassilvitskii, 2007) and Lloyd's iterations over blocks of keyed points."""

from collections.abc import Callable
from functools import partial

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64, keys_to_uniform, rehash_keys
from medspark.core.jit import compile_kernel
from medspark.ml.partitioned_dataset import PartitionedDataset, sum_blocks
from medspark.ml.sampling import collect_sample
from medspark.ml.settings import KMeansSettings

_PRODUCT_BATCH_SIZE = 1 << 16  # point-centre products per batch, so that they fit in the CPU cache
_SAMPLE_ITERATIONS, _SAMPLE_TOLERANCE = 100, 2.5e-4


def fit_kmeans(blocks: PartitionedDataset[Arrays], point_count: int, settings: KMeansSettings, seed: int) -> Array:
    """Cluster the points of all blocks.

    A pass over the blocks costs a Spark job, so by default the centres first converge on a sample.

    Parameters
    ----------
    blocks
        Keyed points: `rows` (n, d) and `keys` (n,).
    point_count
        The approximate total number of points, which sets the fraction to sample.

    Returns
    -------
    The centres (words, d). There are fewer if there are fewer distinct points.
    """
    if settings.seeding == "exact":
        centres = seed_over_blocks(blocks, settings.words, seed)
    else:
        sample_rows = collect_sample(blocks, max(settings.sample, 20 * settings.words) / point_count)
        centres = seed_in_memory(sample_rows, settings.words, seed)
        centres = run_lloyd_iterations(
            partial(compute_cluster_sums, sample_rows), centres, _SAMPLE_ITERATIONS, _SAMPLE_TOLERANCE
        )

    def compute_sums(centres: Array) -> Arrays:
        return sum_blocks(blocks.map(lambda block: compute_cluster_sums(block["rows"], centres)))

    return run_lloyd_iterations(compute_sums, centres, settings.iterations, settings.tolerance)


def run_lloyd_iterations(
    compute_sums: Callable[[Array], Arrays], centres: Array, max_iterations: int, tolerance: float
) -> Array:
    """Move each centre to the mean of its points until convergence, and return the centres (words, d).

    A centre with no points does not move.

    Parameters
    ----------
    compute_sums
        Returns `compute_cluster_sums` of all points for some centres.
    tolerance
        Stop when an iteration lowers the cost by less than about this fraction.
    """
    for _ in range(max_iterations):
        totals = compute_sums(centres)
        counts = totals["counts"][:, None]
        means = np.where(counts > 0, totals["sums"] / np.maximum(counts, 1), centres).astype(np.float32)
        cost_decrease = float(np.sum(counts * (means - centres) ** 2))
        centres = means
        if cost_decrease <= tolerance / 2 * totals["cost"]:  # reassignment about doubles the decrease
            break
    return centres


def find_nearest_centres(rows: Array, centres: Array) -> tuple[Array, Array]:
    """Return the nearest of the centres (words, d) to each of the rows (n, d), and the squared distance to it.

    It expands |x - c|² as |x|² - 2 x·c + |c|², so that most of the work is one matrix product.
    """
    words, distances = np.empty(len(rows), np.int32), np.empty(len(rows), np.float32)
    origin = centres.mean(axis=0)  # the expansion below loses precision far from the origin
    shifted = centres - origin
    squared_norms, doubled = np.einsum("ij,ij->i", shifted, shifted)[:, None], -2 * shifted
    batch_size = max(256, _PRODUCT_BATCH_SIZE // len(centres))
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size] - origin
        _pick_nearest(
            doubled @ batch.T,
            squared_norms,
            batch,
            words[start : start + batch_size],
            distances[start : start + batch_size],
        )
    return words, distances


@compile_kernel(fastmath=True)
def _pick_nearest(products: Array, squared_norms: Array, rows: Array, words: Array, distances: Array) -> None:
    """Fill `words` and `distances` (n,), given -2 x·c as `products` (words, n) and |c|² as (words, 1)."""
    words[:] = 0
    for i in range(len(rows)):
        distances[i] = products[0, i] + squared_norms[0, 0]
    for word in range(1, len(products)):
        centre_squared_norm, word_index = squared_norms[word, 0], np.int32(word)
        for i in range(len(rows)):
            distance = products[word, i] + centre_squared_norm
            words[i] = word_index if distance < distances[i] else words[i]
            distances[i] = min(distance, distances[i])
    for i in range(len(rows)):
        squared_norm = np.float32(0)
        for k in range(rows.shape[1]):
            squared_norm += rows[i, k] * rows[i, k]
        distances[i] = max(distances[i] + squared_norm, np.float32(0))


def compute_cluster_sums(rows: Array, centres: Array) -> Arrays:
    """Return the `sums` (words, d) and `counts` (words,) of each centre's rows, and their k-means `cost`."""
    words, distances = find_nearest_centres(rows, centres)
    return {
        "sums": _sum_rows_by_word(rows, words, len(centres)),
        "counts": np.bincount(words, minlength=len(centres)),
        "cost": np.array(distances.sum(dtype=np.float64)),
    }


@compile_kernel()
def _sum_rows_by_word(rows: Array, words: Array, word_count: int) -> Array:
    sums = np.zeros((word_count, rows.shape[1]))
    for i in range(len(rows)):
        word_sum = sums[words[i]]
        for k in range(rows.shape[1]):
            word_sum[k] += rows[i, k]
    return sums


def seed_in_memory(rows: Array, word_count: int, seed: int) -> Array:
    """Return up to `word_count` initial centres from `rows` (n, d), by greedy k-means++.

    Each centre is the one that lowers the cost most among a few candidates sampled by squared distance.
    """
    rng = np.random.default_rng(hash_to_uint64(seed, "k-means++"))
    rows = rows[: max(20 * word_count, 20_000)]  # the order is random, and Lloyd's iterations use the rest
    centred = rows - rows.mean(axis=0)
    squared_norms = np.einsum("ij,ij->i", centred, centred)
    rounding_errors = 1e-5 * squared_norms
    centre_indices: list[int] = []
    min_distances = np.full(len(rows), np.inf, np.float32)
    candidates = rng.integers(len(rows), size=1)
    while len(centre_indices) < word_count:
        distances = np.minimum(
            min_distances, squared_norms[candidates, None] + squared_norms - 2 * centred[candidates] @ centred.T
        )
        best = int(distances.sum(axis=1).argmin())
        centre_indices.append(candidates[best])
        min_distances = np.where(distances[best] > rounding_errors, distances[best], 0)
        cumulative_distances = np.cumsum(min_distances, dtype=np.float64)
        if not cumulative_distances[-1]:
            break
        candidates = np.searchsorted(
            cumulative_distances, rng.random(2 + int(np.log(word_count))) * cumulative_distances[-1], side="right"
        )
    return rows[centre_indices]


def seed_over_blocks(blocks: PartitionedDataset[Arrays], word_count: int, seed: int) -> Array:
    """Return up to `word_count` initial centres from all points, by exact k-means++.

    Each centre is drawn with a probability proportional to its squared distance from the previous centres. For that,
    each point draws an exponential time whose rate is its squared distance. A point has the earliest time with exactly
    that probability, and the minimum can be computed block by block.
    """
    centres: list[Array] = []
    for word in range(word_count):
        candidates = blocks.map(partial(_find_earliest_point, np.array(centres), hash_to_uint64(seed, "race", word)))
        _, earliest_point = candidates.reduce(lambda left, right: min(left, right, key=lambda candidate: candidate[0]))
        if earliest_point is None or any(np.array_equal(earliest_point, centre) for centre in centres):
            break
        centres.append(earliest_point)
    return np.array(centres)


def _find_earliest_point(centres: Array, salt: int, block: Arrays) -> tuple[float, Array | None]:
    """Return the block's earliest time and its point, or (inf, None) if no point can be drawn."""
    rows = block["rows"]
    if not len(rows):
        return np.inf, None
    rates = find_nearest_centres(rows, centres)[1] if len(centres) else 1.0
    with np.errstate(divide="ignore"):
        times = -np.log(keys_to_uniform(rehash_keys(block["keys"], salt))) / rates
    earliest_index = times.argmin()
    return (
        (float(times[earliest_index]), rows[earliest_index].copy())
        if np.isfinite(times[earliest_index])
        else (np.inf, None)
    )
