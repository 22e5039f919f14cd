"""Compute a ranking's metrics per event and overall, on a test split or across folds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.core.hashing import hash_to_uint64
from medspark.core.measures import EventMeasures, RankingMeasures
from medspark.detectors.windows import is_long
from medspark.evaluation import metrics
from medspark.evaluation.operating_points import PRECISIONS, Trials
from medspark.inputs.labels.targets import IGNORED, NEGATIVE, POSITIVE, Targets

MIN_TEST_POSITIVES = 5
_BOOTSTRAP_DRAW_COUNT, _BOOTSTRAP_BATCH_SIZE = 500, 20


class RankingPredictions(NamedTuple):
    """One ranking's predictions for the test set. `scores` and `thresholds` have the shape (examples, events)."""

    scores: Array
    thresholds: Array
    window_scores: list[Array]
    """For each example, the scores (windows, events). The example's score is their maximum."""

    @property
    def detected(self) -> Array:
        return self.scores >= self.thresholds


@dataclass(frozen=True)
class TestSet:
    """The test examples, and the fold of each."""

    targets: Targets
    folds: Array
    testable: Array
    """Boolean (events,). Events that are not testable get None for each metric, and are excluded from the means."""
    durations_s: Array
    """The duration of each example."""
    window_s: float

    @cached_property
    def fold_masks(self) -> list[Array]:
        """One example mask per fold, or a single mask of all examples if a fold has too few examples of an event."""
        label_matrix = self.targets.label_matrix[:, self.testable]
        fold_masks = [self.folds == fold for fold in np.unique(self.folds)]
        has_required_examples = all(
            ((label_matrix[fold_mask] == POSITIVE).sum(axis=0) >= MIN_TEST_POSITIVES).all()
            and (label_matrix[fold_mask] == NEGATIVE).any(axis=0).all()
            for fold_mask in fold_masks
        )
        return fold_masks if fold_masks and has_required_examples else [np.ones(len(self.folds), bool)]

    def list_event_masks(self, event_index: int) -> list[Array]:
        """Return `fold_masks` without the examples that the event ignores, or [] if the event is not testable."""
        return (
            [fold_mask & (self.targets.label_matrix[:, event_index] != IGNORED) for fold_mask in self.fold_masks]
            if self.testable[event_index]
            else []
        )


def summarise_ranking(
    test_set: TestSet, predictions: RankingPredictions, *, priors: Sequence[float], seed: int
) -> RankingMeasures:
    """Return the metrics of each event, and their means across events.

    Args:
        priors: Each event's prior, at which the operating points are computed.
        seed: The seed of the bootstrap for the MAP interval.
    """
    is_positive, scores = test_set.targets.label_matrix == POSITIVE, predictions.scores
    events = {
        name: _measure_event(test_set, predictions, event_index, priors[event_index])
        for event_index, name in enumerate(test_set.targets.events)
    }
    rows, is_counted = events.values(), ~is_positive[:, ~test_set.testable].any(axis=1)
    return {
        "map": compute_mean_ignoring_none(row["ap"] for row in rows),
        "chance_map": compute_mean_ignoring_none(row["chance_ap"] for row in rows),
        "auc": compute_mean_ignoring_none(row["auc"] for row in rows),
        "f1": compute_mean_ignoring_none(row["f1"] for row in rows),
        "best_f1": compute_mean_ignoring_none(row["best_f1"] for row in rows),
        "r0": compute_mean_ignoring_none(row["r0"] for row in rows),
        "best_r0": compute_mean_ignoring_none(row["best_r0"] for row in rows),
        "ndc": compute_mean_ignoring_none(row["ndc"] for row in rows),
        "min_ndc": compute_mean_ignoring_none(row["min_ndc"] for row in rows),
        "map_interval": _compute_map_interval(test_set, scores, seed) if test_set.testable.any() else None,
        "accuracy": compute_mean_ignoring_none(
            metrics.compute_accuracy(is_positive[fold_mask & is_counted], scores[fold_mask & is_counted])
            for fold_mask in test_set.fold_masks
        ),
        "recall": compute_mean_ignoring_none(row["recall"] for row in rows),
        "false_alarms_per_hour": compute_mean_ignoring_none(row["false_alarms_per_hour"] for row in rows),
        "events": events,
    }


def _measure_event(test_set: TestSet, predictions: RankingPredictions, event_index: int, prior: float) -> EventMeasures:
    """Return one event's metrics. Recall, false alarms and operating points are pooled across folds, not averaged."""
    is_positive_by_event = test_set.targets.label_matrix == POSITIVE
    scores = predictions.scores
    detected = predictions.detected
    is_only_event = (
        is_positive_by_event[:, event_index] & (is_positive_by_event.sum(axis=1) == 1) & test_set.testable[event_index]
    )

    def average_folds(compute_metric: Callable[[Array, Array], float], values: Array) -> float | None:
        return compute_mean_ignoring_none(
            compute_metric(is_positive_by_event[row_mask, event_index], values[row_mask, event_index])
            for row_mask in test_set.list_event_masks(event_index)
        )

    labels = test_set.targets.label_matrix[:, event_index] * test_set.testable[event_index]
    negative_indices, is_positive = np.flatnonzero(labels == NEGATIVE), labels == POSITIVE
    negative_window_scores = [
        np.append(predictions.window_scores[example_index][:, event_index], np.nan)
        for example_index in negative_indices
    ]
    durations_s = test_set.durations_s[negative_indices]
    trials = Trials(
        positives=predictions.scores[is_positive, event_index],
        negatives=np.concatenate([[], *negative_window_scores]),
        negative_count=sum(
            duration_s / test_set.window_s if is_long(duration_s, test_set.window_s) else 1
            for duration_s in durations_s.tolist()
        ),
        negative_hours=float(durations_s.sum()) / 3600,
    )
    thresholds = np.repeat(
        predictions.thresholds[negative_indices, event_index], [len(scores) for scores in negative_window_scores]
    )
    return {
        "ap": average_folds(metrics.compute_average_precision, scores),
        "chance_ap": average_folds(lambda fold_labels, _: float(fold_labels.mean()), scores),
        "auc": average_folds(metrics.compute_roc_auc, scores),
        "f1": average_folds(metrics.compute_f1, detected),
        "best_f1": average_folds(metrics.compute_best_f1, scores),
        "r0": average_folds(metrics.compute_actual_r0, detected),
        "best_r0": average_folds(metrics.compute_best_r0, scores),
        "ndc": average_folds(metrics.compute_actual_ndc, detected),
        "min_ndc": average_folds(metrics.compute_min_ndc, scores),
        "accuracy": metrics.compute_accuracy(is_positive_by_event[is_only_event], scores[is_only_event]),
        "positives": int(is_positive_by_event[:, event_index].sum()),
        "prior": prior,
        "recall": float(detected[is_positive, event_index].mean()) if is_positive.any() else None,
        "false_alarms_per_hour": trials.compute_false_alarms_per_hour(thresholds),
        "operating_points": [trials.find_operating_point(precision, prior) for precision in PRECISIONS],
    }


def _compute_map_interval(test_set: TestSet, scores: Array, seed: int) -> list[float]:
    """Return the central 95% interval of MAP under the Bayesian bootstrap.

    Each draw gives every group of examples a weight from Exp(1). Unlike resampling, that never leaves an event without
    positives.
    """
    groups, group_indices = np.unique([example.group for example in test_set.targets.examples], return_inverse=True)
    is_positive = test_set.targets.label_matrix == POSITIVE
    masks_and_events = [
        (row_mask, event_index)
        for event_index in range(is_positive.shape[1])
        for row_mask in test_set.list_event_masks(event_index)
    ]
    rng, map_draws = np.random.default_rng(hash_to_uint64(seed, "bootstrap")), []
    for _ in range(_BOOTSTRAP_DRAW_COUNT // _BOOTSTRAP_BATCH_SIZE):
        weights = rng.exponential(size=(_BOOTSTRAP_BATCH_SIZE, len(groups)))[:, group_indices]
        average_precisions = [
            metrics.compute_weighted_average_precision(
                is_positive[row_mask, event_index], scores[row_mask, event_index], weights[:, row_mask]
            )
            for row_mask, event_index in masks_and_events
        ]
        map_draws.append(np.mean(average_precisions, axis=0))
    return np.quantile(map_draws, [0.025, 0.975]).tolist()


def compute_confusion_matrix(test_set: TestSet, predictions: RankingPredictions) -> Array:
    """Return the confusion matrix (events + 1, events + 1), excluding examples with several true events.

    A row is the true event, and a column is the top detected event. The last row is background, and the last column is
    no detection.
    """
    is_positive, event_count = test_set.targets.label_matrix == POSITIVE, len(test_set.targets.events)
    true_indices = np.where(is_positive.any(axis=1), is_positive.argmax(axis=1), event_count)
    predicted_indices = np.where(
        predictions.detected.any(axis=1),
        np.where(predictions.detected, predictions.scores, -1).argmax(axis=1),
        event_count,
    )
    is_counted = (is_positive.sum(axis=1) <= 1) & (test_set.targets.label_matrix != IGNORED).any(axis=1)
    return np.bincount(
        (true_indices * (event_count + 1) + predicted_indices)[is_counted], minlength=(event_count + 1) ** 2
    ).reshape(event_count + 1, -1)


def compute_mean_ignoring_none(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return float(np.mean(defined_values)) if defined_values else None
