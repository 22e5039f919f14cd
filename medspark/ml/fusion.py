"""Learn the weights that combine the detectors' raw scores into one fused score.

The model is logistic regression. With s_d the standardised score of detector d, the log-likelihood ratio of event e is

    r = Σ_d w_d s_d + b + o_e

The events share the weights w and the bias b, and each has an offset o_e. Pseudo-negatives are unlabelled videos
treated as negatives, so a fraction h_e of an event's negatives are hidden positives. The ratio of the positives'
density to that of such negatives is

    r' = r - log(h_e exp(r) + 1 - h_e)

With y = ±1 the label and K the false-alarm weight, the fit minimises

    Σ c log(1 + exp(-y (r' - log K)))  +  Gaussian priors on w, b and o  +  an exponential prior on h

A positive has c = 1, and an event's negatives together weigh K times its positives. So the fit is best near NIST's
operating point, whatever the labels' proportions. Only w is kept: `calibration` fits each event's scale and bias.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.inputs.labels.targets import IGNORED, NEGATIVE, POSITIVE

FALSE_ALARM_WEIGHT = 12.4875
"""The cost of the false-alarm rate relative to the miss rate: NIST's costs of 1 and 80, at a prior of 0.001."""

# Precisions of Gaussian priors, against a likelihood in which each positive counts once.
_PRIOR_WEIGHT_PRECISION = 4.0  # on each weight's distance from its expected fraction of the weights' sum
_SCALE_PRECISION = 0.05  # on the distance of the weights' sum from 1, and on the shared bias
_OFFSET_PRECISION = 4.0  # on each event's offset

_HIDDEN_PRIOR_RATE = 10.0  # of the exponential prior on the fraction of hidden positives
_HIDDEN_FRACTION_RANGE = (1e-4, 0.5)
_MIN_WEIGHT = 1e-2  # so that a single detector keeps its ranking, however uninformative the folds are


class _Parameters(NamedTuple):
    weights: Array
    """w, (detectors,)"""
    bias: float
    """b"""
    offsets: Array
    """o, (events,)"""
    hidden_fractions: Array
    """The fraction of positives among each event's pseudo-negatives, (events,). The optimiser holds its logarithm."""


@dataclass(frozen=True)
class _Regression:
    """The model's data: a row for each pair of an example and an event that has a label and every score."""

    inputs: Array
    """s, (pairs, detectors)"""
    labels: Array
    """y, (pairs,)"""
    events: Array
    """e, (pairs,)"""
    pair_weights: Array
    """c, (pairs,)"""
    unlabelled_fractions: Array
    """The fraction of each event's negatives that are pseudo-negatives, (events,). h is this × `hidden_fractions`."""
    prior_weights: Array
    """Each detector's expected fraction of the weights' sum, (detectors,)."""

    def fit(self) -> _Parameters:
        from scipy.optimize import minimize

        detector_count, event_count = self.inputs.shape[1], len(self.unlabelled_fractions)
        initial_vector = np.concatenate(
            [self.prior_weights, np.zeros(1 + event_count), np.full(event_count, -np.log(_HIDDEN_PRIOR_RATE))]
        )
        bounds = (
            [(_MIN_WEIGHT, None)] * detector_count
            + [(None, None)] * (1 + event_count)
            + [np.log(_HIDDEN_FRACTION_RANGE)] * event_count
        )
        result = minimize(
            self._compute_loss, initial_vector, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-12}
        )
        return self._unpack_parameters(result.x)

    def _unpack_parameters(self, vector: Array) -> _Parameters:
        weights, bias, offsets, log_hidden = np.split(
            vector, np.cumsum([self.inputs.shape[1], 1, len(self.unlabelled_fractions)])
        )
        return _Parameters(weights=weights, bias=bias[0], offsets=offsets, hidden_fractions=np.exp(log_hidden))

    def _compute_loss(self, vector: Array) -> tuple[float, Array]:
        parameters = self._unpack_parameters(vector)
        (loss, gradient), (penalty, penalty_gradient) = (
            self._compute_data_loss(parameters),
            self._compute_penalty(parameters),
        )
        return loss + penalty, gradient + penalty_gradient

    def _compute_data_loss(self, parameters: _Parameters) -> tuple[float, Array]:
        """Return the weighted logistic loss, and its gradient in the optimiser's vector."""
        from scipy.special import expit

        ratios = self.inputs @ parameters.weights + parameters.bias + parameters.offsets[self.events]
        hidden_fractions = (parameters.hidden_fractions * self.unlabelled_fractions)[self.events]
        hidden_density = hidden_fractions * np.exp(np.minimum(ratios, 100))
        density = hidden_density + 1 - hidden_fractions  # of the negatives, over that of true negatives
        margins = self.labels * (ratios - np.log(density) - np.log(FALSE_ALARM_WEIGHT))
        errors = -self.pair_weights * self.labels * expit(-margins)
        ratio_gradient = errors * (1 - hidden_density / density)
        gradient = [
            ratio_gradient @ self.inputs,
            [ratio_gradient.sum()],
            np.bincount(self.events, ratio_gradient, len(self.unlabelled_fractions)),
            np.bincount(
                self.events, errors * (hidden_fractions - hidden_density) / density, len(self.unlabelled_fractions)
            ),
        ]
        return float(self.pair_weights @ np.logaddexp(0, -margins)), np.concatenate(gradient)

    def _compute_penalty(self, parameters: _Parameters) -> tuple[float, Array]:
        """Return the priors' negative log density, and its gradient in the optimiser's vector."""
        weights, bias, offsets, hidden_fractions = parameters
        deviations, excess = weights - self.prior_weights * weights.sum(), weights.sum() - 1
        squares = (
            _PRIOR_WEIGHT_PRECISION * deviations @ deviations
            + _SCALE_PRECISION * (excess**2 + bias**2)
            + _OFFSET_PRECISION * offsets @ offsets
        )
        hidden_costs = _HIDDEN_PRIOR_RATE * hidden_fractions * self.unlabelled_fractions
        gradient = [
            _PRIOR_WEIGHT_PRECISION * (deviations - deviations @ self.prior_weights) + _SCALE_PRECISION * excess,
            [_SCALE_PRECISION * bias],
            _OFFSET_PRECISION * offsets,
            hidden_costs,
        ]
        return squares / 2 + hidden_costs.sum(), np.concatenate(gradient)


def fit_fusion_weights(
    held_out_scores: Mapping[str, Array],
    label_matrix: Array,
    pseudo_negative_count: int,
    prior_weights: Sequence[float],
) -> dict[str, float]:
    """Fit the model that this module describes.

    Parameters
    ----------
    held_out_scores
        Each detector's out-of-fold raw scores, (examples, events). A pair with a NaN score is excluded.
    label_matrix
        (examples, events) of POSITIVE, NEGATIVE and IGNORED.
    pseudo_negative_count
        The number of examples, at the end of `label_matrix`, that are pseudo-negatives.
    prior_weights
        The proportions that the detectors' weights are regularised towards.

    Returns
    -------
    Each detector's positive weight, which applies to its raw scores, not standardised ones.
    """
    scores = np.stack(list(held_out_scores.values()), axis=-1).astype(float)
    detector_count = scores.shape[-1]
    label_matrix = np.where(np.isfinite(scores).all(axis=-1), label_matrix, IGNORED)
    examples, events = np.nonzero(label_matrix)
    finite_scores, labels = scores[examples, events], label_matrix[examples, events]
    centre, scale = (
        (finite_scores.mean(axis=0), finite_scores.std(axis=0))
        if len(finite_scores)
        else (np.zeros(detector_count), np.ones(detector_count))
    )
    scale = np.where(scale > 1e-9, scale, 1)

    positive_counts, negative_counts = ((label_matrix == label).sum(axis=0) for label in (POSITIVE, NEGATIVE))
    negative_weights = FALSE_ALARM_WEIGHT * positive_counts / np.maximum(negative_counts, 1)
    pseudo_labels = label_matrix[len(label_matrix) - pseudo_negative_count :]
    unlabelled_fractions = (pseudo_labels == NEGATIVE).sum(axis=0) / np.maximum(negative_counts, 1)
    parameters = _Regression(
        inputs=(finite_scores - centre) / scale,
        labels=labels,
        events=events,
        pair_weights=np.where(labels > 0, 1, negative_weights[events]) * (negative_counts > 0)[events],
        unlabelled_fractions=unlabelled_fractions,
        prior_weights=np.divide(prior_weights, np.sum(prior_weights)),
    ).fit()
    return dict(zip(held_out_scores, (parameters.weights / scale).tolist(), strict=True))
