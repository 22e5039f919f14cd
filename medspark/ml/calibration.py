"""Calibrate one event's fused score against the collection, and choose its threshold.

The model is P(event | x) = sigmoid(a (x - c)), where x is the fused score standardised over the collection. The
collection's own distribution of x is treated as fixed, so each pair (a, c) implies a prevalence, and a precision and a
recall at every threshold. The posterior over (a, c) is computed on a grid.

A positive window is labelled with some probability r₁ and a negative one with r₀, both estimated from the counts. With
s = P(event | x), the likelihood is

    Π_positives s r₁  ×  Π_negatives (1 - s) r₀  ×  Π_unlabelled (s (1 - r₁) + (1 - s)(1 - r₀))

That is logistic regression when everything is labelled, and the presence-only likelihood when only a few positives
are. A fraction of the labels is assumed to be unrelated to the audio, which bounds the effect of a wrong one.
Verdicts label the top hits and not a random sample, so for them the terms in r₁ and r₀ have little weight.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit, logsumexp, softmax, xlogy

from medspark.core.arrays import Array

_BIN_COUNT, _SLOPE_COUNT, _MIDPOINT_COUNT = 96, 16, 64
_SLOPE_RANGE = (0.2, 20)  # nats per standard deviation
_MIDPOINT_MARGIN = 5  # standard deviations above the highest score
_MIN_RELATIVE_POSTERIOR = 1e-5
_SLOPE_PRIOR_MEDIAN, _LOG_SLOPE_PRIOR_STD = 2.0, 0.6
_PREVALENCE_PRIOR_MEDIAN, _LOG_ODDS_PRIOR_STD = 0.03, 2.0
_GAP_WEIGHT = 3.0  # The prior's penalty on the density of scores at the midpoint.
_LABEL_NOISE = 0.05
_VERDICTS_EFFECTIVE_COUNT = 0.5  # As evidence of prevalence, all yes verdicts count as this many random positives.
_BANDWIDTH = 0.2  # Standard deviations. Smoothing moves the best threshold to the middle of a gap in the scores.
_UNSEEN_BACKGROUND_BANDWIDTH = 0.3  # Added for the negatives, in proportion to the labelled part of the collection.
_INTERVAL_QUANTILES = (0.1, 0.9)
_EPSILON = 1e-12


@dataclass(frozen=True, kw_only=True)
class EventScores:
    """Finite fused scores of one event, each from a fit that did not train on that label."""

    positives: Array
    negatives: Array
    unlabelled: Array
    unlabelled_weights: Array
    """The number of the collection's windows that each unlabelled score represents."""
    verdict_fraction: float = 0.0
    """The fraction of the positives that are verdicts on hits, and so were selected for their high scores."""


class Estimate(NamedTuple):
    """A posterior mean and its 80% credible interval."""

    mean: float
    low: float
    high: float


class EventCalibration(NamedTuple):
    """log-likelihood ratio = scale × fused score + bias"""

    scale: float
    bias: float
    prior: float
    threshold: float
    """As a log-likelihood ratio."""
    precision: Estimate
    recall: Estimate
    f1: Estimate


def calibrate_event(scores: EventScores, prior: float | None) -> EventCalibration:
    """Fit the model that this module describes.

    Parameters
    ----------
    scores
        At least one score: positive, negative or unlabelled.
    prior
        The prevalence that probabilities and the threshold assume. With None, it is the collection's.

    Returns
    -------
    The calibration. Its threshold maximises the posterior mean of F1, as a fraction of the best possible F1.
    """
    centres, histograms, location, std = _build_histograms(scores)
    frequencies = histograms.sum(axis=0) / histograms.sum()
    positive_count = max(len(scores.positives), 1)
    rate_weight = min(1 - scores.verdict_fraction + _VERDICTS_EFFECTIVE_COUNT / positive_count, 1)
    slopes, probabilities, weights = _compute_posterior(centres, histograms, rate_weight)
    prevalences = probabilities @ frequencies

    # One logistic curve summarises the posterior: its typical slope, shifted to give its typical prevalence.
    slope, log_odds = float(np.exp(weights @ np.log(slopes))), float(weights @ logit(prevalences))
    bound = slope * np.abs(centres).max() + 1
    offset = brentq(lambda b: expit(slope * centres + b + log_odds) @ frequencies - expit(log_odds), -bound, bound)

    priors = prevalences[:, None] if prior is None else prior
    recalls = _compute_detection_rates(probabilities * frequencies, centres, _BANDWIDTH)

    def compute_precisions(negative_bandwidth: float) -> Array:
        false_alarm_rates = _compute_detection_rates((1 - probabilities) * frequencies, centres, negative_bandwidth)
        return priors * recalls / (priors * recalls + (1 - priors) * false_alarm_rates)

    # A labelled set understates the variety of background in new videos, unless unlabelled audio shows it.
    labelled_fraction = histograms[:2].sum() / histograms.sum()
    f1_scores = 2 / (
        1 / recalls + 1 / compute_precisions(_BANDWIDTH + _UNSEEN_BACKGROUND_BANDWIDTH * labelled_fraction)
    )
    utilities = weights @ (f1_scores / f1_scores.max(axis=1, keepdims=True))
    ratios = slope * centres + offset
    # A ratio below 0 would detect videos that are less likely to have the event than a random one.
    best_index = np.argmax(np.where(ratios >= min(0, ratios[-1]), utilities, -1))
    precision, recall = compute_precisions(_BANDWIDTH)[:, best_index], recalls[:, best_index]
    return EventCalibration(
        scale=slope / std,
        bias=float(offset - slope * location / std),
        prior=float(expit(log_odds)) if prior is None else prior,
        threshold=float(ratios[best_index]),
        precision=_summarise_posterior(precision, weights),
        recall=_summarise_posterior(recall, weights),
        f1=_summarise_posterior(2 / (1 / precision + 1 / recall), weights),
    )


def _build_histograms(scores: EventScores) -> tuple[Array, Array, float, float]:
    """Return standardised bin centres, histograms (3, bins) in `EventScores`' order, and the median and deviation."""
    all_scores = np.concatenate([scores.positives, scores.negatives, scores.unlabelled])
    location, std = float(np.median(all_scores)), float(all_scores.std())
    std = std if std > 1e-6 else 1.0
    low, high = (all_scores.min() - location) / std, (all_scores.max() - location) / std
    edges = np.linspace(low - _BANDWIDTH, high + _BANDWIDTH, _BIN_COUNT + 1)
    groups = (scores.positives, None), (scores.negatives, None), (scores.unlabelled, scores.unlabelled_weights)
    histograms = [np.histogram((values - location) / std, edges, weights=weights)[0] for values, weights in groups]
    return (edges[:-1] + edges[1:]) / 2, np.array(histograms, float), location, std


def _compute_posterior(centres: Array, histograms: Array, rate_weight: float) -> tuple[Array, Array, Array]:
    """Return the plausible hypotheses: slopes (hypotheses,), P(event | bin) (hypotheses, bins) and posterior weights.

    The prior is log-normal in the slope and in the odds of the prevalence, and favours a midpoint in a gap of the
    scores. A second grid covers only the plausible part of the first, since many labels make that part narrow.
    """
    slopes = coarse_slopes = np.geomspace(*_SLOPE_RANGE, _SLOPE_COUNT)
    midpoints = np.linspace(centres[0], centres[-1] + _MIDPOINT_MARGIN, _MIDPOINT_COUNT)
    for is_coarse in (True, False):
        probabilities = expit(slopes[:, None, None] * (centres - midpoints[:, None])).clip(_EPSILON, 1 - _EPSILON)
        prevalences = probabilities @ histograms.sum(axis=0) / histograms.sum()
        log_prior = -0.5 * ((logit(prevalences) - logit(_PREVALENCE_PRIOR_MEDIAN)) / _LOG_ODDS_PRIOR_STD) ** 2
        densities = (
            slopes[:, None] * ((probabilities * (1 - probabilities)) @ histograms.sum(axis=0)) / histograms.sum()
        )
        log_prior -= _GAP_WEIGHT * densities / (prevalences * (1 - prevalences))
        if is_coarse:
            log_normalisers = logsumexp(log_prior, axis=1)
        log_slope_prior = -0.5 * (np.log(slopes / _SLOPE_PRIOR_MEDIAN) / _LOG_SLOPE_PRIOR_STD) ** 2
        log_prior += (log_slope_prior - np.interp(slopes, coarse_slopes, log_normalisers))[:, None]
        posterior = softmax(log_prior + _compute_log_likelihood(probabilities, prevalences, histograms, rate_weight))
        rows, columns = np.nonzero(posterior > _MIN_RELATIVE_POSTERIOR * posterior.max())
        if is_coarse:
            slopes = np.geomspace(*_get_padded_range(slopes, rows), _SLOPE_COUNT)
            midpoints = np.linspace(*_get_padded_range(midpoints, columns), _MIDPOINT_COUNT)
    return slopes[rows], probabilities[rows, columns], posterior[rows, columns] / posterior[rows, columns].sum()


def _get_padded_range(grid: Array, indices: Array) -> tuple[float, float]:
    return grid[max(indices.min() - 1, 0)], grid[min(indices.max() + 1, len(grid) - 1)]


def _compute_log_likelihood(probabilities: Array, prevalences: Array, histograms: Array, rate_weight: float) -> Array:
    """Return the log likelihood (slopes, midpoints) of `probabilities` (slopes, midpoints, bins).

    `rate_weight`, from 0 to 1, scales the terms that assume that the labels were not selected by their scores.
    """

    def sum_logs(values: Array, counts: Array) -> Array:
        return np.log(values[..., counts > 0].clip(_EPSILON)) @ counts[counts > 0]

    positives, negatives, unlabelled = histograms
    noisy = (1 - _LABEL_NOISE) * probabilities + _LABEL_NOISE * prevalences[..., None]
    positive_rate = positives.sum() / (positives.sum() + noisy @ unlabelled + _EPSILON)
    negative_rate = negatives.sum() / (negatives.sum() + (1 - noisy) @ unlabelled + _EPSILON)
    unlabelled_probabilities = 1 - noisy * positive_rate[..., None] - (1 - noisy) * negative_rate[..., None]
    rate_terms = xlogy(positives.sum(), positive_rate) + xlogy(negatives.sum(), negative_rate)
    rate_terms += sum_logs(unlabelled_probabilities, unlabelled)
    return sum_logs(noisy, positives) + sum_logs(1 - noisy, negatives) + rate_weight * rate_terms


def _compute_detection_rates(masses: Array, centres: Array, bandwidth: float) -> Array:
    """Return the smoothed fraction of `masses` (hypotheses, bins) that reaches each bin's centre, in the same shape."""
    is_detected = expit((centres[:, None] - centres) / bandwidth)
    return (masses / masses.sum(axis=1, keepdims=True) @ is_detected).clip(_EPSILON)


def _summarise_posterior(values: Array, weights: Array) -> Estimate:
    low, high = np.quantile(values, _INTERVAL_QUANTILES, weights=weights, method="inverted_cdf").tolist()
    return Estimate(mean=float(weights @ values), low=low, high=high)
