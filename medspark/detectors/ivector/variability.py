"""The total variability model: a video's Gaussian means are the UBM's plus T·w, and w is its i-vector.

Statistics are centred on the UBM's means and divided by its deviations, so T is in those units.
"""

from functools import partial

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64
from medspark.detectors.ivector.ubm import compute_statistics
from medspark.ml.partitioned_dataset import PartitionedDataset, sum_blocks

_VIDEO_BATCH_SIZE = 128


def compute_centred_statistics(ubm: Arrays, rows: Array) -> Array:
    """Return one video's statistics (components, 1 + values): each Gaussian's count, then its centred first moments."""
    moments = compute_statistics(ubm, rows)
    counts = moments["counts"][:, None]
    return np.column_stack([counts, (moments["first"] - counts * ubm["means"]) / np.sqrt(ubm["variances"])])


def build_extractor(matrix: Array) -> Arrays:
    """Return T as `matrix` (components, values, rank), and each component's precomputed TᵀT as `products`."""
    return {"matrix": matrix, "products": matrix.mT @ matrix}


def _compute_posteriors(model: Arrays, videos: Array) -> tuple[Array, Array]:
    """Return the precision of each video's w, (videos, rank, rank), and its projection, (videos, rank).

    With N a component's count and F its centred first moments, they are I + Σ N TᵀT and Σ TᵀF over the components.
    The mean of w is the precision's inverse times the projection.
    """
    component_count, _, rank = model["matrix"].shape
    precisions = (videos[:, :, 0] @ model["products"].reshape(component_count, -1)).reshape(-1, rank, rank) + np.eye(
        rank
    )
    return precisions, videos[:, :, 1:].reshape(len(videos), -1) @ model["matrix"].reshape(-1, rank)


def extract_ivector(model: Arrays, video_statistics: Array) -> Array:
    """Return the posterior mean of w, (rank,), from one video's `compute_centred_statistics`."""
    precisions, projections = _compute_posteriors(model, video_statistics[None])
    return np.linalg.solve(precisions[0], projections[0])


def fit_variability(
    blocks: PartitionedDataset[Arrays], shape: tuple[int, int, int], iteration_count: int, seed: int
) -> Arrays:
    """Fit T by EM, and return the extractor with `log_likelihoods`, the mean per video before each iteration.

    Parameters
    ----------
    blocks
        Each is {"videos": (n, components, 1 + values)}, from `compute_centred_statistics`.
    shape
        T's (components, values, rank).
    """
    component_count, _, rank = shape
    matrix: Array = np.random.default_rng(hash_to_uint64(seed, "variability")).normal(0, 0.1 / np.sqrt(rank), shape)
    log_likelihoods = []
    for _ in range(iteration_count):
        totals = sum_blocks(blocks.map(partial(_compute_expectations, matrix)))
        weighted = totals["weighted"].reshape(component_count, rank, rank) + 1e-8 * np.eye(rank)
        matrix = np.linalg.solve(weighted, totals["cross"].reshape(shape).mT).mT
        # Minimum divergence: absorb the i-vectors' covariance into T, which makes EM converge in a few steps.
        matrix = matrix @ np.linalg.cholesky(totals["second"] / totals["videos"])
        log_likelihoods.append(totals["log_likelihood"] / totals["videos"])
    return {**build_extractor(matrix), "log_likelihoods": np.array(log_likelihoods)}


def _compute_expectations(matrix: Array, block: Arrays) -> Arrays:
    model, (component_count, frame_width, rank) = build_extractor(matrix), matrix.shape
    weighted, cross = np.zeros((component_count, rank * rank)), np.zeros((component_count * frame_width, rank))
    second_moment_sum, log_likelihood = np.zeros((rank, rank)), 0.0
    for start in range(0, len(block["videos"]), _VIDEO_BATCH_SIZE):
        videos = block["videos"][start : start + _VIDEO_BATCH_SIZE].astype(float)
        precisions, projections = _compute_posteriors(model, videos)
        covariances = np.linalg.inv(precisions)
        means = np.einsum("nij,nj->ni", covariances, projections)
        second_moments = covariances + means[:, :, None] * means[:, None]
        weighted += videos[:, :, 0].T @ second_moments.reshape(len(videos), -1)
        cross += videos[:, :, 1:].reshape(len(videos), -1).T @ means
        second_moment_sum += second_moments.sum(axis=0)
        log_likelihood += 0.5 * (np.sum(means * projections) - np.linalg.slogdet(precisions)[1].sum())
    sums = {"log_likelihood": np.array(log_likelihood), "videos": np.array(len(block["videos"]))}
    return {"weighted": weighted, "cross": cross, "second": second_moment_sum, **sums}
