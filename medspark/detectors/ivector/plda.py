"""From i-vectors to event scores: length normalisation, WCCN, and two-covariance PLDA."""

import numpy as np

from medspark.core.arrays import Array, Arrays

_EPSILON = 1e-9


def _normalise_length(vectors: Array, centre: Array) -> Array:
    centred = vectors - centre
    return centred / np.maximum(np.linalg.norm(centred, axis=-1, keepdims=True), _EPSILON)


def fit_plda(vectors: Array, class_membership: Array, event_count: int, shrinkage: float) -> Arrays:
    """Fit the model in which a class centre is drawn from N(0, B), and its examples from N(centre, W).

    WCCN makes the within-class covariance W the identity, and a rotation then makes the between-class
    covariance B diagonal, so that PLDA's likelihoods are sums over the dimensions.

    Parameters
    ----------
    vectors
        The i-vectors, (examples, rank).
    class_membership
        A mask (examples, classes). The first `event_count` classes get scores, and the last may be background.
    shrinkage
        From 0 to 1: how far W moves towards a multiple of the identity.

    Returns
    -------
    `centre`, `origin` (rank,) and `projection` (rank, rank), which take an i-vector to that space; B's diagonal,
    `between` (rank,); and the `means` and `variances` (events, rank) of a new example of each event.
    """
    centre = vectors.mean(axis=0)
    points, width = _normalise_length(vectors, centre), vectors.shape[1]
    counts = class_membership.sum(axis=0)
    means = class_membership.T @ points / counts[:, None]
    residuals = np.concatenate(
        [points[in_class] - mean for in_class, mean in zip(class_membership.T, means, strict=True)]
    )
    within = residuals.T @ residuals / max(len(residuals) - len(means), 1)
    isotropic = max(np.trace(within), 1e-3) / width * np.eye(width)
    wccn = np.linalg.cholesky(np.linalg.inv((1 - shrinkage) * within + shrinkage * isotropic))
    origin = means.mean(axis=0)
    offsets = (means - origin) @ wccn
    between, rotation = np.linalg.eigh(offsets.T @ offsets / max(len(means) - 1, 1))
    between = np.maximum(between, 0)
    # Given n examples, a class centre's posterior mean is nB / (nB + 1) times their mean.
    reliability = counts[:event_count, None] * between / (counts[:event_count, None] * between + 1)
    return {
        "centre": centre,
        "origin": origin,
        "projection": wccn @ rotation,
        "between": between,
        "means": reliability * (offsets[:event_count] @ rotation),
        "variances": 1 + between * (1 - reliability),
    }


def compute_log_likelihood_ratios(model: Arrays, vector: Array) -> Array:
    """Return (events,): log p(vector | the event's examples) - log p(vector | a new class)."""
    point = (_normalise_length(vector, model["centre"]) - model["origin"]) @ model["projection"]

    def compute_log_density(offsets: Array, variances: Array) -> Array:
        return -0.5 * np.sum(offsets**2 / variances + np.log(variances), axis=-1)

    return compute_log_density(point - model["means"], model["variances"]) - compute_log_density(
        point, 1 + model["between"]
    )
