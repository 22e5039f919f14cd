"""Reduce an encoder's embeddings to their principal components, which train faster with no loss of accuracy."""

from collections.abc import Iterable

import numpy as np

from medspark.core.arrays import Array, Arrays, select_by_prefix
from medspark.detectors.normaliser import NORMALISER
from medspark.detectors.protocol import Corpus
from medspark.features.context.layout import INDEX_WIDTH
from medspark.ml.sampling import build_point_block, collect_sample
from medspark.workspace.index_table import VideoFeatures

COMPONENTS = "components"

_COMPONENT_COUNT, _SAMPLE_SEGMENT_COUNT = 256, 8000
_WHITENING_EXPONENT = 0.25  # each component is divided by this power of its variance


def fit_components(seed: int, corpus: Corpus, front_end: Arrays) -> Arrays:
    """Return the `matrix` (embedding, components), scaled to a mean variance of 1. Without an encoder it is empty."""
    from scipy.linalg import eigh

    normaliser = select_by_prefix(NORMALISER, front_end)
    mean = normaliser["mean"][INDEX_WIDTH:]
    if not len(mean):
        return {"matrix": np.empty((0, 0), np.float32)}

    def sample_embeddings(videos: Iterable[VideoFeatures]) -> Arrays:
        embeddings_by_id = ((video.id, video.arrays["embeddings"]) for video in videos)
        return build_point_block(embeddings_by_id, len(mean), seed, _SAMPLE_SEGMENT_COUNT / int(normaliser["count"]))

    rows = collect_sample(corpus.map(sample_embeddings), 1) - mean
    variances, eigenvectors = eigh(
        rows.T @ rows / len(rows), subset_by_index=(max(len(mean) - _COMPONENT_COUNT, 0), len(mean) - 1)
    )
    variances = np.maximum(variances, 1e-3 * variances.mean() + 1e-9)
    matrix = (
        eigenvectors * variances**-_WHITENING_EXPONENT / np.sqrt(np.mean(variances ** (1 - 2 * _WHITENING_EXPONENT)))
    )
    return {"matrix": matrix.astype(np.float32)}


def project_embeddings(embeddings: Array, front_end: Arrays) -> Array:
    """Return the principal components (segments, components) of `embeddings` (segments, embedding width)."""
    mean = select_by_prefix(NORMALISER, front_end)["mean"][INDEX_WIDTH:]
    return (embeddings - mean) @ select_by_prefix(COMPONENTS, front_end)["matrix"]
