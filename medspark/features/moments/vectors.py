"""The stored moment vectors: 64 bytes per second, each pooled over that second and the two adjacent ones."""

from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.features.context.projection import Projection

VECTOR_DIM = 64
QUANTISATION_SCALE = 127
"""The Euclidean norm of a stored vector. A silent moment's vector is zero."""
TAPS = dict.fromkeys(range(-2, 4), 1.0)


class MomentVectors(NamedTuple):
    vectors: Array
    """int8 (second_count, 64)"""
    levels: Array
    """int8 (second_count,), in dBFS."""


class ClipFeatures(NamedTuple):
    """The features of a query clip, with one fingerprint per frame offset."""

    windows: MomentVectors
    fingerprints: list[Array]


def compute_moment_vectors(video: Arrays, projection: Projection) -> MomentVectors:
    """Return one quantised vector and level per second of `video`, which is as `pool_features` takes it."""
    from medspark.features.context.pooling import iter_pooled_features  # Most searches avoid its numba import.

    batches = [
        MomentVectors(
            vectors=(QUANTISATION_SCALE * projection(rows, levels)).round().astype(np.int8),
            levels=levels.round().astype(np.int8),
        )
        for rows, levels in iter_pooled_features(video, TAPS, step=2)
    ]
    return MomentVectors(*map(np.concatenate, zip(*batches, strict=True)))
