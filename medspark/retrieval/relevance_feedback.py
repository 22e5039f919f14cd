"""Relevance feedback: fit a logistic regression to the verdicts, and use its weights as the query vector."""

import numpy as np

from medspark.core.arrays import Array
from medspark.retrieval.clips import find_windows_in_span
from medspark.retrieval.label_lookup import Verdicts
from medspark.retrieval.moment_index import MomentIndex, decode_unit_vectors
from medspark.retrieval.rankers import VectorRanker, compute_sigmoid

_NEGATIVE_WEIGHT, _TOTAL_SAMPLE_WEIGHT = 0.5, 60
"""The weights of one negative verdict and of the whole random sample. A positive verdict has weight 1."""
_MAX_SAMPLED_WINDOW_WEIGHT = 0.01  # In a small collection, the sample includes the positive windows.
L2_PENALTY = 0.1
_MAX_NEWTON_STEPS = 25


def fit_feedback_ranker(
    moments: MomentIndex, verdicts: Verdicts, examples: Array, example_weight: float, event: str
) -> VectorRanker:
    """Return a ranker fitted to `verdicts` and `examples`, with `moments.sample` as additional negatives.

    Args:
        moments: The index that has the vectors of the labelled videos.
        verdicts: Each span contributes its window that is most similar to the examples.
        examples: The query's own unit vectors (examples, 64), which are positives.
        example_weight: The weight of each example, relative to a positive verdict.
        event: The event name of the hits.
    """
    query_vector, verdict_vectors, verdict_targets = examples.sum(axis=0), [], []
    for row in moments.iter_rows(verdicts.verdicts_by_video, ["duration_s", "vectors"], verdicts.files):
        vectors = decode_unit_vectors(row["vectors"])
        for span, is_positive in verdicts.verdicts_by_video[row["id"]]:
            span_vectors = vectors[find_windows_in_span(span, len(vectors), row["duration_s"])]
            verdict_vectors.append(span_vectors[np.argmax(span_vectors @ query_vector)])
            verdict_targets.append(is_positive)
    sample = moments.sample
    sampled_window_weight = min(_TOTAL_SAMPLE_WEIGHT / max(len(sample), 1), _MAX_SAMPLED_WINDOW_WEIGHT)
    weights, bias = fit_logistic_regression(
        np.vstack([examples, *verdict_vectors, sample]),
        np.concatenate([np.ones(len(examples)), verdict_targets, np.zeros(len(sample))]),
        np.r_[
            np.full(len(examples), example_weight),
            np.where(verdict_targets, 1, _NEGATIVE_WEIGHT),
            np.full(len(sample), sampled_window_weight),
        ],
    )
    return VectorRanker(weights=weights, bias=bias, event=event)


def fit_logistic_regression(rows: Array, targets: Array, row_weights: Array) -> tuple[Array, float]:
    """Return the weights w and the bias that minimise the weighted log loss plus 0.1 |w|² / 2, by Newton's method.

    `rows` has the shape (examples, features), and `targets` (0 or 1) and `row_weights` have the shape (examples,).
    scikit-learn is not used, because importing it takes longer than a whole search.
    """
    rows = np.hstack([rows, np.ones((len(rows), 1))], dtype=np.float32)
    penalties = np.append(np.full(rows.shape[1] - 1, L2_PENALTY), 1e-6)
    solution = np.zeros(rows.shape[1])
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = compute_sigmoid(rows @ solution.astype(np.float32)).astype(float)
        gradient = (row_weights * (probabilities - targets)).astype(np.float32) @ rows + penalties * solution
        weighted_rows = rows * np.sqrt(row_weights * probabilities * (1 - probabilities)).astype(np.float32)[:, None]
        step = np.linalg.solve(weighted_rows.T @ weighted_rows + np.diag(penalties), gradient)
        solution -= step
        if np.abs(step).max() < 1e-3:
            break
    return solution[:-1], float(solution[-1])
