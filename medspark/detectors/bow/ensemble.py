"""An event's ensemble of SVRs, each fitted to all of its positives and another draw of negatives (Amid et al.).

An SVR scores x as Σ_i β_i k(x, x_i) + b, over its training examples x_i. All of an event's SVRs have the same kernel,
k(x, y) = exp(-D(x, y) / mean D), where D is the weighted Jensen-Shannon divergence. So their mean has the same form,
with the mean β and the mean b, and scoring with the ensemble takes one kernel value for each example.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.detectors.bow.divergence import compute_divergence_matrix
from medspark.detectors.bow.settings import SvrSettings
from medspark.detectors.bow.weights import compute_event_weights
from medspark.detectors.negative_sampling import TrainingSets

_MAX_SCALE_EXAMPLE_COUNT = 250  # positives, and negatives, that the mean divergence is estimated from


class SvrEnsemble(NamedTuple):
    weights: Array
    """(words,), divided by the mean divergence, so that the kernel is exp(-divergence)."""
    coefficients: Array
    """(examples,): the mean β, which is zero for an example that is not a support vector of any SVR."""
    intercept: float


def fit_ensemble(histograms: Array, sets: TrainingSets, settings: SvrSettings) -> SvrEnsemble:
    """Fit an SVR to each training set, with +1 for a positive and -1 for a negative, and return their mean.

    Parameters
    ----------
    histograms
        (examples, words), each summing to 1.
    sets
        The rows of `histograms` that each SVR trains on.
    """
    # Imported lazily, so that scoring does not load scikit-learn.
    from sklearn import config_context
    from sklearn.svm import SVR

    positives, pool = histograms[sets.positives], histograms[sets.pool]
    weights = _compute_kernel_weights(positives, pool, settings)
    signs = np.repeat([1.0, -1.0], [len(positives), sets.draws.shape[1]])
    svr = SVR(kernel="precomputed", C=settings.cost, epsilon=settings.epsilon)
    coefficients, intercept = np.zeros(len(histograms)), 0.0
    # The problems are small and numerous, so scikit-learn's validation would take much of the time.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        for draw, gram in zip(sets.draws, _iter_gram_matrices(positives, pool, sets.draws, weights), strict=True):
            svr.fit(gram, signs)
            examples = np.concatenate([sets.positives, sets.pool[draw]])
            coefficients[examples[svr.support_]] += svr.dual_coef_[0]
            intercept += float(svr.intercept_[0])
    return SvrEnsemble(
        weights=weights, coefficients=coefficients / len(sets.draws), intercept=intercept / len(sets.draws)
    )


def _compute_kernel_weights(positives: Array, pool: Array, settings: SvrSettings) -> Array:
    """Return the words' weights (words,), scaled so that the mean divergence between two examples is 1."""
    weights = compute_event_weights(positives, pool) if settings.divergence == "wjsd" else np.ones(positives.shape[1])
    sample = np.concatenate([positives[:_MAX_SCALE_EXAMPLE_COUNT], pool[:_MAX_SCALE_EXAMPLE_COUNT]])
    mean = compute_divergence_matrix(sample, sample, weights[None]).sum(dtype=np.float64) / (
        len(sample) * (len(sample) - 1)
    )
    return weights / max(mean, 1e-4)  # below that, the examples differ only by rounding


def _iter_gram_matrices(positives: Array, pool: Array, draws: Array, weights: Array) -> Iterator[Array]:
    """For each draw from the pool, yield the kernel among the positives and then the draw's negatives.

    Values that the draws share are computed once. Each matrix overwrites the previous one.
    """

    def compute_kernel(left: Array, right: Array) -> Array:
        return np.exp(-compute_divergence_matrix(left, right, weights[None])[0])

    positive_count, draw_size = len(positives), draws.shape[1]
    pool_indices, negative_indices = np.unique(draws, return_inverse=True)
    negatives = pool[pool_indices]
    cross_kernel = compute_kernel(negatives, positives)
    # Precompute the kernel among all negatives only if it has fewer values than the draws' kernels together.
    negative_kernel = compute_kernel(negatives, negatives) if len(pool_indices) ** 2 <= draws.size * draw_size else None
    gram = np.empty((positive_count + draw_size, positive_count + draw_size))
    gram[:positive_count, :positive_count] = compute_kernel(positives, positives)
    for draw in negative_indices.reshape(draws.shape):
        gram[positive_count:, :positive_count] = cross_kernel[draw]
        gram[:positive_count, positive_count:] = gram[positive_count:, :positive_count].T
        gram[positive_count:, positive_count:] = (
            compute_kernel(negatives[draw], negatives[draw])
            if negative_kernel is None
            else negative_kernel[draw][:, draw]
        )
        yield gram
