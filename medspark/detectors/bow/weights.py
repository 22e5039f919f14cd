"""Word counts, term weights and event weights: equations 3, 4 and 8 of Amid et al."""

import numpy as np

from medspark.core.arrays import Array

_EPSILON = 1e-12
_ROW_BATCH_SIZE = 512


def count_words(rows: Array, centres: Array, neighbour_count: int) -> Array:
    """Count a video's rows (segments, d) against the codebook's centres (words, d), and return (words,).

    Each row counts once, divided among its `neighbour_count` nearest words in the proportions 1, 1/2, 1/3, ...
    """
    neighbour_weights = 1 / np.arange(1, min(neighbour_count, len(centres)) + 1)
    counts, squared_norms = np.zeros(len(centres)), np.einsum("ij,ij->i", centres, centres)
    for start in range(0, len(rows), _ROW_BATCH_SIZE):
        distances = squared_norms - 2 * rows[start : start + _ROW_BATCH_SIZE] @ centres.T
        for weight in neighbour_weights / neighbour_weights.sum():
            words = distances.argmin(axis=1)
            counts += weight * np.bincount(words, minlength=len(centres))
            distances[np.arange(len(words)), words] = np.inf
    return counts.astype(np.float32)


def compute_log_entropy_weights(counts: Array) -> Array:
    """Return the term weights (words,) of n videos' counts (n, words): g = 1 + Σ p log p / log n.

    p is the fraction of a word's count that lies in each video. A uniformly distributed word gets 0. A word that
    occurs in at most one video gets 1.
    """
    fractions = counts / np.maximum(counts.sum(axis=0, dtype=np.float64), _EPSILON)
    entropy = -np.sum(fractions * np.log2(np.where(fractions > 0, fractions, 1)), axis=0)
    return np.maximum(1 - entropy / np.log2(max(len(counts), 2)), 0)


def compute_weighted_histograms(counts: Array, term_weights: Array) -> Array:
    """Return log(1 + count) × g for counts (..., words) and term weights g (words,), scaled to sum 1.

    A video whose words all have weight 0 keeps its unweighted proportions.
    """
    weighted = np.log2(1 + counts.astype(np.float64)) * np.maximum(term_weights, _EPSILON)
    return np.asarray(weighted / np.maximum(weighted.sum(axis=-1, keepdims=True), _EPSILON**2), np.float32)


def compute_event_weights(positives: Array, background: Array) -> Array:
    """Weight each word by how well it separates an event from background: w = |μk - μb| exp(-(νk + νb) / (2 max νk)).

    Where the positives do not vary, as when there is one, the background's largest variance replaces max νk.

    Parameters
    ----------
    positives, background
        Histograms (videos, words). A word's means in them are μk and μb, and its variances νk and νb.

    Returns
    -------
    w, (words,), scaled to a maximum of 1.
    """
    positive_variance, background_variance = (
        positives.var(axis=0, dtype=np.float64),
        background.var(axis=0, dtype=np.float64),
    )
    scale = positive_variance.max() if positive_variance.max() > _EPSILON else max(background_variance.max(), _EPSILON)
    mean_difference = np.abs(positives.mean(axis=0, dtype=np.float64) - background.mean(axis=0, dtype=np.float64))
    weights = mean_difference * np.exp(-0.5 * (positive_variance + background_variance) / scale)
    return weights / weights.max() if weights.max() > _EPSILON else np.ones_like(weights)
