"""Calibration: convert the detectors' raw scores to probabilities and thresholds for the collection."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.detectors.registry import FUSED
from medspark.inputs.labels.targets import IGNORED, NEGATIVE, POSITIVE
from medspark.ml.calibration import EventCalibration, EventScores, calibrate_event
from medspark.ml.calibrator import Calibrator, fuse_scores
from medspark.ml.fusion import fit_fusion_weights
from medspark.training.collection_sample import CollectionSample
from medspark.training.cross_fit import CrossFit
from medspark.training.dataset import Dataset

_UNLEARNED_PRIOR = 0.01  # An event that was not learned has no scores, so this only fills its entry.


class LabelledScores(NamedTuple):
    """Out-of-fold raw scores of the labelled windows, followed by those of the pseudo-negatives."""

    scores: Arrays
    """By detector, (windows, events)."""
    label_matrix: Array
    pseudo_negative_count: int
    verdict_fractions: Array
    """(events,): the fraction of each event's positive examples that are verdicts."""
    fusion_shares: Mapping[str, float]
    """Each detector's `fusion_share`."""


class RankingCalibration(NamedTuple):
    calibrator: Calibrator
    events: list[EventCalibration | None]
    """None for an event that has no scores."""


def collect_labelled_scores(
    dataset: Dataset, fits: Mapping[str, CrossFit], *, without_fold: int | None = None
) -> LabelledScores:
    """Join the fits' out-of-fold scores to the labels. `without_fold` excludes a fold, so that it can be tested."""
    window_counts = np.array([len(windows) for windows in next(iter(fits.values())).out_of_fold])
    scores = {name: np.concatenate(fit.out_of_fold) for name, fit in fits.items()}
    label_matrix = _assign_window_labels(scores, dataset.training.label_matrix, window_counts)

    # Detectors that were fitted at different times may have different pseudo-negatives, and so different mixups.
    usable_keys = (
        {key for key, auxiliary in fit.auxiliary_examples.items() if auxiliary.fold != without_fold}
        for fit in fits.values()
    )
    source_indices = {
        key: auxiliary.source_index for fit in fits.values() for key, auxiliary in fit.auxiliary_examples.items()
    }
    shared_keys = sorted(set.intersection(*usable_keys))
    mixup_keys = [key for key in shared_keys if source_indices[key] is not None]
    pseudo_negative_keys = [key for key in shared_keys if source_indices[key] is None]
    clip_indices = np.array([source_indices[key] for key in mixup_keys], int)

    is_kept = dataset.folds != without_fold
    is_kept[clip_indices] = False  # Replaced by their mixups, which resemble the collection more closely.
    window_mask = np.repeat(is_kept, window_counts)
    for name, fit in fits.items():
        scores[name] = np.vstack(
            [
                scores[name][window_mask],
                *(fit.auxiliary_examples[key].scores for key in mixup_keys + pseudo_negative_keys),
            ]
        )
    label_matrix = np.vstack([label_matrix[window_mask], dataset.training.label_matrix[clip_indices]])
    label_matrix = np.pad(label_matrix, ((0, len(pseudo_negative_keys)), (0, 0)), constant_values=NEGATIVE)
    is_positive = dataset.training.label_matrix == POSITIVE
    verdict_counts = is_positive[[example.is_reviewed for example in dataset.training.examples]].sum(axis=0)
    verdict_fractions = verdict_counts / is_positive.sum(axis=0).clip(1)
    fusion_shares = {name: fit.fitted.detector.fusion_prior_weight for name, fit in fits.items()}
    return LabelledScores(scores, label_matrix, len(pseudo_negative_keys), verdict_fractions, fusion_shares)


def _assign_window_labels(scores: Arrays, label_matrix: Array, window_counts: Array) -> Array:
    """Return labels (windows, events) by repeating each example's labels for its windows.

    Only the highest-scoring window of a long positive example is positive. Its other windows are ignored.
    """
    window_labels, end_offsets = np.repeat(label_matrix, window_counts, axis=0), np.cumsum(window_counts)
    finite_scores = (np.nan_to_num(raw_scores) for raw_scores in scores.values())
    evidence = np.sum([raw_scores / max(raw_scores.std(), 1e-9) for raw_scores in finite_scores], axis=0)
    for example_index, event_index in np.argwhere((label_matrix == POSITIVE) & (window_counts > 1)[:, None]):
        windows = slice(end_offsets[example_index] - window_counts[example_index], end_offsets[example_index])
        window_labels[windows, event_index] = IGNORED
        window_labels[windows.start + evidence[windows, event_index].argmax(), event_index] = POSITIVE
    return window_labels


def calibrate_rankings(
    labelled: LabelledScores, sample: CollectionSample, prior: float | None
) -> dict[str, RankingCalibration]:
    """Calibrate the ranking that fuses all the detectors, if there are several, and then each detector alone."""
    rankings = {FUSED: list(labelled.scores)} if len(labelled.scores) > 1 else {}
    rankings |= {name: [name] for name in labelled.scores}
    return {name: _calibrate_ranking(detectors, labelled, sample, prior) for name, detectors in rankings.items()}


def _calibrate_ranking(
    detectors: list[str], labelled: LabelledScores, sample: CollectionSample, prior: float | None
) -> RankingCalibration:
    weights = fit_fusion_weights(
        {name: labelled.scores[name] for name in detectors},
        labelled.label_matrix,
        labelled.pseudo_negative_count,
        [labelled.fusion_shares[name] for name in detectors],
    )
    labelled_count = len(labelled.label_matrix) - labelled.pseudo_negative_count
    columns = zip(
        fuse_scores(weights, labelled.scores)[:labelled_count].T,
        labelled.label_matrix[:labelled_count].T,
        fuse_scores(weights, sample.fold_scores).T,
        fuse_scores(weights, sample.final_scores).T,
        labelled.verdict_fractions,
        strict=True,
    )
    event_scores = [_build_event_scores(*column, sample.weights) for column in columns]
    events = [None if scores is None else calibrate_event(scores, prior) for scores in event_scores]
    priors = [event.prior if event else prior or _UNLEARNED_PRIOR for event in events]
    calibrator = Calibrator.from_threshold_ratios(
        weights=weights,
        scales=[event.scale if event else 1.0 for event in events],
        biases=[event.bias if event else 0.0 for event in events],
        priors=priors,
        threshold_ratios=[
            event.threshold if event else -np.log(event_prior)
            for event, event_prior in zip(events, priors, strict=True)
        ],
    )
    return RankingCalibration(calibrator, events)


def _build_event_scores(
    scores: Array,
    labels: Array,
    sample_fold_scores: Array,
    sample_final_scores: Array,
    verdict_fraction: float,
    sample_weights: Array,
) -> EventScores | None:
    """Return one event's fused scores on the scale of the final fit, or None if it has none.

    With few labels, the final fit scores much higher than a fold's fit. So each out-of-fold score is mapped to the
    final fit's score at the same quantile of the collection sample.
    """
    is_paired = np.isfinite(sample_fold_scores + sample_final_scores)
    if is_paired.any():
        fold_quantiles, final_quantiles = np.sort([sample_fold_scores[is_paired], sample_final_scores[is_paired]])
        scores = scores + np.interp(scores, fold_quantiles, final_quantiles - fold_quantiles)
    is_scored, is_sampled = np.isfinite(scores), np.isfinite(sample_final_scores)
    if not is_scored.any() and not is_sampled.any():
        return None
    ignored = scores[is_scored & (labels == IGNORED)]
    return EventScores(
        positives=scores[is_scored & (labels == POSITIVE)],
        negatives=scores[is_scored & (labels == NEGATIVE)],
        unlabelled=np.concatenate([sample_final_scores[is_sampled], ignored]),
        unlabelled_weights=np.concatenate([sample_weights[is_sampled], np.ones(len(ignored))]),
        verdict_fraction=verdict_fraction,
    )
