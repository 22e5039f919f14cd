"""Metrics of one ranking. A NaN score ranks last, and the order of tied scores has no effect.

Unless documented otherwise, `is_positive`, `scores` and `detected` have the shape (examples,). In the formulas,
there are P positives and N negatives, and TP_k and FP_k of them reach the k-th highest distinct score.
"""

import numpy as np

from medspark.core.arrays import Array
from medspark.ml.fusion import FALSE_ALARM_WEIGHT

R0_SLOPE = 12.5


def replace_nan_scores(scores: Array) -> Array:
    """Return `scores` with NaN replaced by -inf, so that unscored examples rank last."""
    return np.where(np.isnan(scores), -np.inf, scores)


def count_positives_by_threshold(
    is_positive: Array, scores: Array, weights: Array | None = None
) -> tuple[Array, Array]:
    """Return TP_k and FP_k, each of shape (distinct scores,).

    With `weights` (draws, examples), examples count by their weight, and the shape is (draws, distinct scores).
    """
    negated_scores = -replace_nan_scores(scores)
    order = np.argsort(negated_scores)
    is_last_of_tie = np.append(negated_scores[order][1:] != negated_scores[order][:-1], True)
    counts = np.ones(len(order)) if weights is None else weights[..., order]
    true_positives, false_positives = (
        np.cumsum(counts * mask[order], axis=-1)[..., is_last_of_tie] for mask in (is_positive, ~is_positive)
    )
    return true_positives, false_positives


def compute_average_precision(is_positive: Array, scores: Array) -> float:
    """Return AP = sum over k of (TP_k - TP_k-1) / P × TP_k / (TP_k + FP_k). Precision is not interpolated."""
    return float(compute_weighted_average_precision(is_positive, scores, None))


def compute_weighted_average_precision(is_positive: Array, scores: Array, weights: Array | None) -> Array:
    """Return the AP (draws,) under each row of `weights` (draws, examples)."""
    true_positives, false_positives = count_positives_by_threshold(is_positive, scores, weights)
    return (
        np.sum(np.diff(true_positives, prepend=0) * true_positives / (true_positives + false_positives), axis=-1)
        / true_positives[..., -1]
    )


def compute_roc_auc(is_positive: Array, scores: Array) -> float:
    """Return AUC = sum over k of (FP_k - FP_k-1) × (TP_k + TP_k-1) / (2 × P × N).

    That is the probability that a positive outranks a negative, where a tie counts half.
    """
    true_positives, false_positives = count_positives_by_threshold(is_positive, scores)
    return float(
        np.diff(false_positives, prepend=0)
        @ (true_positives - np.diff(true_positives, prepend=0) / 2)
        / (true_positives[-1] * false_positives[-1])
    )


def compute_f1(is_positive: Array, detected: Array) -> float:
    """Return F1 = 2 TP / (P + TP + FP) of the detections."""
    return float(2 * detected[is_positive].sum() / (is_positive.sum() + detected.sum()))


def compute_best_f1(is_positive: Array, scores: Array) -> float:
    """Return the highest F1 over all thresholds."""
    true_positives, false_positives = count_positives_by_threshold(is_positive, scores)
    return float(np.max(2 * true_positives / (is_positive.sum() + true_positives + false_positives)))


def compute_best_r0(is_positive: Array, scores: Array) -> float:
    """Return the highest R0 over the thresholds that retrieve something. It can be negative."""
    return float(_compute_r0(is_positive, *count_positives_by_threshold(is_positive, scores)).max())


def compute_min_ndc(is_positive: Array, scores: Array) -> float:
    """Return the lowest NDC over all thresholds. It is at most 1, the cost of retrieving nothing."""
    return float(min(_compute_ndc(is_positive, *count_positives_by_threshold(is_positive, scores)).min(), 1))


def compute_actual_r0(is_positive: Array, detected: Array) -> float:
    return float(_compute_r0(is_positive, detected[is_positive].sum(), detected[~is_positive].sum()))


def compute_actual_ndc(is_positive: Array, detected: Array) -> float:
    return float(_compute_ndc(is_positive, detected[is_positive].sum(), detected[~is_positive].sum()))


def _compute_r0(is_positive: Array, true_positives: Array, false_positives: Array) -> Array:
    """Return NIST's minimum acceptable recall, R0 = TP / P - 12.5 × (TP + FP) / (P + N). Higher is better."""
    return true_positives / is_positive.sum() - R0_SLOPE * (true_positives + false_positives) / len(is_positive)


def _compute_ndc(is_positive: Array, true_positives: Array, false_positives: Array) -> Array:
    """Return NIST's normalised detection cost, NDC = (1 - TP / P) + 12.4875 × FP / N. Lower is better.

    A miss costs 80 and a false alarm 1, at a prior of 0.001: 12.4875 = (1 × 0.999) / (80 × 0.001).
    """
    return 1 - true_positives / is_positive.sum() + FALSE_ALARM_WEIGHT * false_positives / (~is_positive).sum()


def compute_accuracy(is_positive: Array, scores: Array) -> float | None:
    """Return the top-1 accuracy over the examples with exactly one true event, or None if it is undefined.

    Both arrays are (examples, events). A tie of n events for the top score counts 1 / n.
    """
    has_single_event = is_positive.sum(axis=1) == 1
    if not has_single_event.any() or is_positive.shape[1] < 2:
        return None
    values = replace_nan_scores(scores[has_single_event])
    is_top_score = (values == values.max(axis=1, keepdims=True)) & np.isfinite(values)
    return float(np.mean(is_top_score[is_positive[has_single_event]] / np.maximum(is_top_score.sum(axis=1), 1)))
