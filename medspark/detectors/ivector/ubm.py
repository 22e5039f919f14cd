"""The universal background model: a mixture of diagonal Gaussians, fitted by EM over blocks of points."""

from functools import partial

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.ml.kmeans import fit_kmeans
from medspark.ml.partitioned_dataset import PartitionedDataset, sum_blocks
from medspark.ml.settings import KMeansSettings

VARIANCE_FLOOR = 1e-2
"""Added to every variance (the data's is 1), so that no Gaussian collapses onto digital silence."""

_FRAME_BATCH_SIZE = 1024


def initialise_ubm(blocks: PartitionedDataset[Arrays], point_count: int, component_count: int, seed: int) -> Arrays:
    """Return a mixture of up to `component_count` equally weighted isotropic Gaussians at k-means centres.

    `point_count` is the approximate number of points in `blocks`.
    """
    means = fit_kmeans(
        blocks, point_count, KMeansSettings(words=max(component_count, 2), sample=30_000, iterations=0), seed
    )[:component_count]
    return {"weights": np.full(len(means), 1 / len(means)), "means": means, "variances": np.full(means.shape, 0.5)}


def compute_statistics(ubm: Arrays, rows: Array) -> Arrays:
    """Compute the Baum-Welch statistics of some frames. p is a Gaussian's posterior probability for a frame x.

    Parameters
    ----------
    ubm
        `weights` (components,), and `means` and `variances` (components, values).
    rows
        Standardised frames, (frames, values).

    Returns
    -------
    `counts` Σ p (components,); `first` Σ p·x and `second` Σ p·x² (components, values); and the frames' total
    `log_likelihood`, in nats.
    """
    means, precisions = ubm["means"].astype(float), 1 / ubm["variances"]
    width = means.shape[1]
    constants = np.log(ubm["weights"]) + 0.5 * (np.log(precisions / (2 * np.pi)) - means**2 * precisions).sum(axis=1)
    # The log densities are linear in (x, x², 1), and so are the statistics: one product each.
    factors = np.column_stack([means * precisions, -0.5 * precisions, constants]).astype(np.float32)
    sums, log_likelihood = np.zeros(factors.shape), 0.0
    for start in range(0, len(rows), _FRAME_BATCH_SIZE):
        batch = rows[start : start + _FRAME_BATCH_SIZE]
        powers = np.concatenate([batch, batch * batch, np.ones((len(batch), 1), np.float32)], axis=1)
        posteriors = factors @ powers.T
        maxima = posteriors.max(axis=0)
        posteriors -= maxima
        np.exp(np.maximum(posteriors, -40, out=posteriors), out=posteriors)  # the floor avoids slow denormals
        totals = posteriors.sum(axis=0)
        posteriors *= 1 / totals
        sums += posteriors @ powers
        log_likelihood += (maxima + np.log(totals)).sum(dtype=np.float64)
    moments = {"first": sums[:, :width], "second": sums[:, width:-1], "counts": sums[:, -1]}
    return {**moments, "log_likelihood": np.array(log_likelihood)}


def fit_ubm(blocks: PartitionedDataset[Arrays], ubm: Arrays, iteration_count: int) -> Arrays:
    """Return the mixture after `iteration_count` EM steps, and `log_likelihoods`, the mean per frame before each.

    A step sums `compute_statistics` over the blocks. Then
    weight ∝ Σ p, mean = Σ p·x / Σ p and variance = Σ p·x² / Σ p - mean².
    """
    log_likelihoods = []
    for _ in range(iteration_count):
        totals = sum_blocks(blocks.map(partial(_compute_block_statistics, ubm)))
        counts = np.maximum(totals["counts"], 1e-30)[:, None]
        means = totals["first"] / counts
        variances = np.maximum(totals["second"] / counts - means**2, 0) + VARIANCE_FLOOR
        ubm = {"weights": counts[:, 0] / counts.sum(), "means": means, "variances": variances}
        log_likelihoods.append(totals["log_likelihood"] / counts.sum())
    return {**ubm, "log_likelihoods": np.array(log_likelihoods)}


def _compute_block_statistics(ubm: Arrays, block: Arrays) -> Arrays:
    return compute_statistics(ubm, block["rows"])
