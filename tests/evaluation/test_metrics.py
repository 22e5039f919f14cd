import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, average_precision_score, roc_auc_score
from support import make_targets

from medspark.evaluation.aggregate import RankingPredictions, TestSet, summarise_ranking
from medspark.evaluation.metrics import (
    compute_accuracy,
    compute_actual_ndc,
    compute_actual_r0,
    compute_average_precision,
    compute_best_r0,
    compute_min_ndc,
    compute_roc_auc,
)
from medspark.ml.folds import assign_folds

RANKINGS = st.lists(st.tuples(st.booleans(), st.sampled_from([np.nan, -1, 0, 0.5, 1, 2, 3.5])), max_size=40)


@given(RANKINGS)
def test_ap_and_auc_match_scikit_learn_with_ties_and_nan_scores(rows):
    is_positive, scores = map(np.array, zip(*rows, (True, 0.5), (False, 1), strict=True))
    finite_scores = np.nan_to_num(scores, nan=-99)
    assert compute_average_precision(is_positive, scores) == pytest.approx(
        average_precision_score(is_positive, finite_scores)
    )
    assert compute_roc_auc(is_positive, scores) == pytest.approx(roc_auc_score(is_positive, finite_scores))


def compute_summary(targets, folds, scores, thresholds):
    test_set = TestSet(targets, folds, np.array([True]), durations_s=np.full(len(folds), 30.0), window_s=30)
    return summarise_ranking(
        test_set, RankingPredictions(scores, thresholds, list(scores[:, None])), priors=[0.01] * scores.shape[1], seed=0
    )


def test_accuracy_matches_scikit_learn_and_splits_ties():
    rng = np.random.default_rng(0)
    true_indices, scores = rng.integers(4, size=200), rng.random((200, 4))
    assert compute_accuracy(np.eye(4, dtype=bool)[true_indices], scores) == accuracy_score(
        true_indices, scores.argmax(axis=1)
    )
    is_positive = np.array([[1, 0], [1, 0], [1, 0], [0, 0], [1, 1]], bool)
    correct_tied_and_nan_scores = np.array([[1, 0], [1, 1], [np.nan, np.nan], [1, 0], [1, 0]])
    assert compute_accuracy(is_positive, correct_tied_and_nan_scores) == (1 + 0.5 + 0) / 3


@pytest.mark.parametrize(("positive_count", "expected_mask_count"), [(10, 2), (8, 1)])
def test_summary_pools_folds_when_one_has_few_positives(positive_count, expected_mask_count):
    targets = make_targets(["a"] * positive_count + [""] * 10)
    folds, scores = np.arange(positive_count + 10) % 2, np.random.default_rng(0).random((positive_count + 10, 1))
    fold_masks = TestSet(
        targets, folds, np.array([True]), durations_s=np.full(len(folds), 30.0), window_s=30
    ).fold_masks
    assert len(fold_masks) == expected_mask_count
    summary = compute_summary(targets, folds, scores, np.full_like(scores, 0.5))
    assert summary["map"] == pytest.approx(
        np.mean([average_precision_score(targets.label_matrix[mask, 0], scores[mask, 0]) for mask in fold_masks])
    )
    assert summary["chance_map"] == pytest.approx(positive_count / (positive_count + 10))


@given(st.lists(st.tuples(st.sampled_from(["", "a", "b"]), st.integers(0, 15)), max_size=60), st.integers(2, 6))
def test_assign_folds_never_splits_group(rows, fold_count):
    events, groups = zip(*rows, ("a", 0), strict=True)
    folds = assign_folds(make_targets(events, groups), fold_count, 0)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert 0 <= folds.min() <= folds.max() < fold_count


def test_assign_folds_stratifies_events():
    events = np.array(["a"] * 10 + ["b"] * 5 + [""] * 40)
    folds = assign_folds(make_targets(list(events)), 5, 0)
    for event, expected_count in (("a", 2), ("b", 1), ("", 8)):
        assert np.bincount(folds[events == event]).tolist() == [expected_count] * 5


@given(RANKINGS)
def test_r0_and_ndc_match_nist_formulas(rows):
    is_positive, scores = map(np.array, zip(*rows, (True, 0.5), (False, 1), strict=True))
    r0s, ndcs, nonempty_r0s = [], [], []
    for threshold in (-np.inf, -1, 0, 0.5, 1, 2, 3.5, np.inf):
        detected = np.nan_to_num(scores, nan=-99) >= threshold
        r0s.append(detected[is_positive].mean() - 12.5 * detected.mean())
        nonempty_r0s += r0s[-1:] if detected.any() else []
        ndcs.append((80 * 0.001 * (1 - detected[is_positive].mean()) + 0.999 * detected[~is_positive].mean()) / 0.08)
        assert (compute_actual_r0(is_positive, detected), compute_actual_ndc(is_positive, detected)) == pytest.approx(
            (r0s[-1], ndcs[-1])
        )
    assert (compute_best_r0(is_positive, scores), compute_min_ndc(is_positive, scores)) == pytest.approx(
        (max(nonempty_r0s), min(ndcs))
    )


def test_map_interval_contains_map_and_narrows_with_more_examples():
    def compute_interval_width(positive_count):
        targets = make_targets(["a", "", "", ""] * positive_count)
        scores = np.random.default_rng(0).standard_normal((4 * positive_count, 1)) + targets.label_matrix
        summary = compute_summary(targets, np.zeros(4 * positive_count), scores, scores)
        low, high = summary["map_interval"]
        assert low < summary["map"] < high
        return high - low

    assert 2 < compute_interval_width(40) / compute_interval_width(640) < 8


def test_best_r0_is_negative_when_ranking_is_inverted():
    assert compute_best_r0(np.array([False, True]), np.array([1.0, 0.0])) == -6.25
