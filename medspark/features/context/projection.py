"""An unsupervised projection from pooled features to short unit vectors, fitted to the collection."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from medspark.core.arrays import Array, Arrays

FIT_SAMPLE_DURATION_S = 10_000
"""The approximate duration of the sample that a projection is fitted to."""

_SILENT_DB = -85
_CLIP_LIMIT = 2.5  # standard deviations
_EMBEDDING_WEIGHT = 2
_COMPONENT_COUNT = 256
_SHRINKAGE_DELTA_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class Projection:
    mean: Array
    scale: Array
    limit: Array
    """Each input is standardised, and clipped to this magnitude."""
    matrix: Array
    """(feature_count, width)"""

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        return cls(mean=arrays["mean"], scale=arrays["scale"], limit=arrays["limit"], matrix=arrays["matrix"])

    def to_arrays(self) -> Arrays:
        """Return the arrays by their stored keys."""
        return {"mean": self.mean, "scale": self.scale, "limit": self.limit, "matrix": self.matrix}

    def __call__(self, rows: Array, levels: Array) -> Array:
        """Return (window_count, width) unit vectors for `rows`. A window whose level in dBFS is silent gets zeros."""
        projected = ((rows - self.mean) / self.scale).clip(-self.limit, self.limit) @ self.matrix
        return projected * (is_audible(levels) / (np.linalg.norm(projected, axis=1) + np.float32(1e-12)))[:, None]


def is_audible(levels: Array) -> Array:
    """Return a mask of the `levels`, in dBFS, that are above the silence threshold."""
    return levels > _SILENT_DB


def fit_projection(sample: Iterable[tuple[tuple[str, int], Array]], index_width: int, width: int) -> Projection | None:
    """Return a projection fitted to `sample`, or None if all its blocks are empty.

    The directions have high variance over the collection and low variance between consecutive seconds, as in slow
    feature analysis (Wiskott and Sejnowski, 2002). With C the covariance of the windows and N that of their deltas,
    scaled to a mean variance of 1, they are the solutions of C v = λ (N + I) v with the largest λ. Each window is first
    normalised to the same length, so that a few outliers do not dominate the directions.

    Args:
        sample: Keyed blocks of windows, each (second_count, feature_count), in any order.
        index_width: The number of leading columns that are context features. The others are embeddings.
        width: The output dimension.
    """
    from scipy.linalg import eigh

    blocks = [rows for _, rows in sorted(sample, key=lambda block: block[0]) if len(rows)]
    if not blocks:
        return None
    rows = np.vstack(blocks, dtype=np.float32)
    mean = rows.sum(axis=0) / (len(rows) + 1)  # The + 1 keeps identical rows from being centred on zero.
    rows -= mean
    scale, limit = np.sqrt(np.mean(rows**2, axis=0)) + 1e-3, np.full(len(mean), _CLIP_LIMIT, np.float32)
    if len(mean) > index_width:  # Embedding values share one scale, and rare large ones are the most informative.
        scale[index_width:] = np.sqrt(np.mean(scale[index_width:] ** 2)) / _EMBEDDING_WEIGHT
        limit[index_width:] = np.inf
    rows = (rows / scale).clip(-limit, limit)
    rows /= np.sqrt(np.mean(rows**2, axis=1, keepdims=True)) + 1e-6
    variances, components = eigh(
        rows.T @ rows / len(rows), subset_by_index=(len(mean) - _COMPONENT_COUNT, len(mean) - 1)
    )

    boundary_indices = np.cumsum([len(block) for block in blocks[:-1]], dtype=int) - 1
    deltas = np.delete(np.diff(rows @ components, axis=0), boundary_indices, axis=0).astype(float)
    delta_covariance = deltas.T @ deltas
    # In a small sample, some noise directions vary slowly by chance.
    shrinkage_factor = len(deltas) ** 2 / (len(deltas) ** 2 + _SHRINKAGE_DELTA_COUNT**2)
    delta_covariance *= shrinkage_factor * _COMPONENT_COUNT / max(np.trace(delta_covariance), 1e-9)
    _, directions = eigh(np.diag(variances.astype(float)), delta_covariance + np.eye(_COMPONENT_COUNT))
    matrix = components @ directions[:, -width:]
    return Projection(mean=mean, scale=scale, limit=limit, matrix=matrix.astype(np.float32))
