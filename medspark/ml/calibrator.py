"""The stored result of fusion and calibration: a map from the detectors' raw scores to probabilities."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from medspark.core.arrays import Array

_MAX_THRESHOLD = 1 - 1e-12


def fuse_scores(weights: Mapping[str, float], scores: Mapping[str, Array]) -> Array:
    """Return the weighted sum of the detectors' raw scores, each (..., events)."""
    return sum((weight * scores[name].astype(float) for name, weight in weights.items()), np.zeros(1))


def _convert_to_probabilities(ratios: Array, priors: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.exp(-np.logaddexp(0, -ratios - np.log(priors / (1 - priors)))).clip(max=np.nextafter(1, 0))


@dataclass(frozen=True, kw_only=True)
class Calibrator:
    """log-likelihood ratio = scale × Σ weight × raw score + bias. The lists have an entry for each event."""

    weights: dict[str, float]
    scales: list[float]
    biases: list[float]
    priors: list[float]
    thresholds: list[float]
    """As probabilities."""

    @classmethod
    def from_threshold_ratios(cls, *, threshold_ratios: list[float], priors: list[float], **fields: Any) -> Self:
        thresholds = _convert_to_probabilities(np.array(threshold_ratios), np.array(priors))
        return cls(thresholds=thresholds.clip(1 - _MAX_THRESHOLD, _MAX_THRESHOLD).tolist(), priors=priors, **fields)

    def __call__(self, scores: Mapping[str, Array]) -> Array:
        """Return probabilities (..., events); NaN where a detector has no score."""
        return _convert_to_probabilities(self.compute_ratios(scores), np.array(self.priors))

    def compute_probabilities(self, ratios: Array, event_index: int) -> Array:
        """Convert one event's log-likelihood ratios to probabilities."""
        return _convert_to_probabilities(ratios, np.array(self.priors[event_index]))

    @property
    def threshold_ratios(self) -> Array:
        """The thresholds as log-likelihood ratios."""
        thresholds, priors = np.array(self.thresholds), np.array(self.priors)
        return np.log(thresholds / (1 - thresholds) * (1 - priors) / priors)

    def compute_ratios(self, scores: Mapping[str, Array]) -> Array:
        """Return log-likelihood ratios (..., events) from each detector's raw scores (..., events)."""
        return fuse_scores(self.weights, scores) * self.scales + self.biases
