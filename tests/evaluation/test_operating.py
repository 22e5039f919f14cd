import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from medspark.evaluation.occurrences import Hit, measure_occurrences
from medspark.evaluation.operating_points import NOT_REACHED, TOO_FEW_LABELS, Trials, round_score_down


def make_trials(positives, negatives):
    """Return trials in which each negative is a short video of 36 s."""
    separated_scores = np.column_stack([negatives, np.full(len(negatives), np.nan)]).ravel()
    negative_trial_count = len(negatives)
    return Trials(
        positives=np.array(positives),
        negatives=separated_scores,
        negative_count=negative_trial_count,
        negative_hours=negative_trial_count / 100,
    )


@pytest.mark.parametrize("precision", [0.5, 0.9])
def test_operating_point_reaches_target_precision_at_prior(precision):
    rng = np.random.default_rng(0)
    point = make_trials(rng.normal(4, 1, 300), rng.normal(0, 1, 50_000)).find_operating_point(precision, 0.01)
    recall, false_alarm_rate = norm.sf(point["score"] - 4), norm.sf(point["score"])
    assert 0.01 * recall / (0.01 * recall + 0.99 * false_alarm_rate) == pytest.approx(precision, abs=0.08)
    assert point["recall"] == pytest.approx(recall, abs=0.05)
    assert point["false_alarms_per_hour"] == pytest.approx(100 * false_alarm_rate, rel=0.3)


def test_operating_point_has_reason_when_undefined():
    assert make_trials([1] * 4, [0] * 5000).find_operating_point(0.5, 0.01)["reason"] == TOO_FEW_LABELS
    assert make_trials([1] * 50, [0] * 100).find_operating_point(0.9, 0.01)["reason"] == TOO_FEW_LABELS
    assert make_trials([1] * 50, [2] * 5000).find_operating_point(0.5, 0.01)["reason"] == NOT_REACHED


def test_count_false_alarms_merges_adjacent_windows_within_video():
    negatives = np.array([1, 1, 0, 1, np.nan, 1, np.nan])
    assert (
        Trials(positives=np.ones(1), negatives=negatives, negative_count=5, negative_hours=2).count_false_alarms(0.5)
        == 3
    )


def test_measure_occurrences_matches_manual_calculation():
    labelled = {"a": [(10, 14), (12, 16), (50, 55)], "b": [(0, 2)]}
    hits = [
        Hit(0.9, "a", 10, 13, detected=True),
        Hit(0.8, "a", 14, 16, detected=True),  # A duplicate of the first hit.
        Hit(0.7, "c", 0, 2, detected=True),
        Hit(0.2, "b", 0, 2, detected=False),
    ]
    assert measure_occurrences(hits, labelled, hours=2) == pytest.approx(
        {
            "labelled": 3,
            "ap": (1 + 2 / 3) / 3,
            "precision": 1 / 2,
            "recall": 1 / 3,
            "f1": 2 / 5,
            "median_iou": 0.5,
            "false_alarms_per_hour": 0.5,
        }
    )


@given(st.sets(st.integers(0, 50), min_size=1))
def test_measure_occurrences_is_perfect_when_hits_equal_labels(indices):
    spans = [(10 * index, 10 * index + 3) for index in indices]
    measures = measure_occurrences([Hit(1, "a", *span, detected=True) for span in spans], {"a": spans}, hours=1)
    assert (measures["ap"], measures["f1"], measures["median_iou"], measures["false_alarms_per_hour"]) == (1, 1, 1, 0)


def test_measure_occurrences_matches_adjacent_labels_separately():
    spans = [(10, 11), (11.2, 12)]
    hits = [Hit(0.9, "a", *span, detected=True) for span in spans]
    assert measure_occurrences(hits, {"a": spans}, hours=1)["recall"] == 1


@given(st.floats(1e-9, 1 - 1e-12))
def test_operating_point_score_rounds_down(score):
    point = make_trials([score] * 5, [0] * 500).find_operating_point(0.9, 0.01)
    assert point["recall"] == 1
    assert 0 <= score - float(f"{point['score']}") <= min(0.001, 0.11 * min(score, 1 - score))
    assert round_score_down(point["score"]) == point["score"]


@given(st.integers(1, 8), st.integers(1, 400))
def test_missing_label_counts_suffice_exactly(positive_count, negative_count):
    point = make_trials([1] * positive_count, [0] * negative_count).find_operating_point(0.9, 0.01)
    positives, negatives = [1] * (positive_count + point["missing_positives"]), [0] * negative_count
    negatives += [0] * point["missing_negatives"]
    assert make_trials(positives, negatives).find_operating_point(0.9, 0.01)["reason"] is None
    assert make_trials(positives, negatives[1:]).find_operating_point(0.9, 0.01)["reason"] == TOO_FEW_LABELS
