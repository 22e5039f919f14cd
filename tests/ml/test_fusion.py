import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.metrics import f1_score, roc_auc_score

from medspark.ml.calibration import EventScores, calibrate_event
from medspark.ml.fusion import fit_fusion_weights
from medspark.training.calibrate import LabelledScores, calibrate_rankings
from medspark.training.collection_sample import CollectionSample


def make_scores(seed, example_count, prevalence, gaps):
    """Return unit-variance scores for each gap, whose positives lie that much higher, and a two-event label matrix."""
    rng = np.random.default_rng(seed)
    is_positive = rng.random((example_count, 2)) < prevalence
    scores = {f"gap {gap}": rng.standard_normal(is_positive.shape) + gap * is_positive for gap in gaps}
    return scores, np.where(is_positive, 1, -1)


def fit_calibrators(scores, label_matrix, prior=None, fold_sample=None, final_sample=None):
    empty = {name: np.empty((0, 2)) for name in scores}
    sample_size = len(next(iter((fold_sample or empty).values())))
    sample = CollectionSample(
        video_ids=[], weights=np.ones(sample_size), fold_scores=fold_sample or empty, final_scores=final_sample or empty
    )
    labelled = LabelledScores(scores, label_matrix, 0, np.zeros(2), dict.fromkeys(scores, 1))
    rankings = calibrate_rankings(labelled, sample, prior)
    return {name: ranking.calibrator for name, ranking in rankings.items()}


def make_event_scores(rng, *, prevalence, gap, positive_count, sample_size=500, collection_size=500, wrong_count=0):
    return EventScores(
        positives=np.r_[rng.normal(gap, 1, positive_count), rng.normal(0, 1, wrong_count)],
        negatives=np.empty(0),
        unlabelled=rng.standard_normal(sample_size) + gap * (rng.random(sample_size) < prevalence),
        unlabelled_weights=np.full(sample_size, collection_size / sample_size),
    )


def compute_true_f1(threshold, prevalence, gap):
    true_positives = prevalence * norm.sf(threshold - gap)
    return 2 * true_positives / (prevalence + true_positives + (1 - prevalence) * norm.sf(threshold))


def compute_relative_f1(calibration, prevalence, gap):
    """Return the F1 at the calibration's threshold over that at the best one, by the true distributions."""
    threshold = (calibration.threshold - calibration.bias) / calibration.scale
    return compute_true_f1(threshold, prevalence, gap) / compute_true_f1(np.linspace(-2, 9, 500), prevalence, gap).max()


@pytest.mark.parametrize("prior", [0.01, 0.2, None])
def test_scores_are_true_posteriors_at_prior(prior):
    scores, label_matrix = make_scores(0, 20_000, 0.1, [2])
    calibrator = fit_calibrators({"a": 7 * scores["gap 2"] + 3}, label_matrix, prior)["a"]
    raw_scores = np.linspace(0.5, 3.5, 4)[:, None].repeat(2, axis=1)
    assert calibrator.priors == pytest.approx([prior or 0.1] * 2, rel=0.1)
    expected = expit(2 * raw_scores - 2 + logit(prior or 0.1))
    np.testing.assert_allclose(calibrator({"a": 7 * raw_scores + 3}), expected, rtol=0.3)
    thresholds = (
        (calibrator.threshold_ratios - calibrator.biases) / calibrator.scales / calibrator.weights["a"] - 3
    ) / 7
    best_f1 = compute_true_f1(np.linspace(0, 5, 100), prior or 0.1, 2).max()
    assert (compute_true_f1(thresholds, prior or 0.1, 2) > 0.95 * best_f1).all()


@pytest.mark.parametrize(
    ("prevalence", "gap", "sample_size", "collection_size"),
    [(0.3, 3, 500, 500), (0.03, 3, 500, 2000), (0.0001, 6, 20_000, 800_000)],
)
def test_threshold_follows_prevalence_with_only_positives_labelled(prevalence, gap, sample_size, collection_size):
    sizes = {"sample_size": sample_size, "collection_size": collection_size}
    calibrations = [
        calibrate_event(
            make_event_scores(np.random.default_rng(seed), prevalence=prevalence, gap=gap, positive_count=10, **sizes),
            None,
        )
        for seed in range(8)
    ]
    assert np.mean([compute_relative_f1(calibration, prevalence, gap) for calibration in calibrations]) > 0.8
    assert prevalence / 3 < np.median([calibration.prior for calibration in calibrations]) < 3 * prevalence


@pytest.mark.parametrize(("positive_count", "wrong_count", "min_relative_f1"), [(3, 0, 0.75), (9, 1, 0.85)])
def test_threshold_degrades_gradually_with_few_or_wrong_labels(positive_count, wrong_count, min_relative_f1):
    counts = {"positive_count": positive_count, "wrong_count": wrong_count}
    draws = (make_event_scores(np.random.default_rng(seed), prevalence=0.1, gap=4, **counts) for seed in range(20))
    relative_f1_scores = [compute_relative_f1(calibrate_event(scores, None), 0.1, 4) for scores in draws]
    assert np.mean(relative_f1_scores) > min_relative_f1
    assert min(relative_f1_scores) > 0.4


def test_forecast_matches_true_precision_and_recall():
    scores, label_matrix = make_scores(0, 5000, 0.1, [2])
    values, labels = scores["gap 2"][:, 0], label_matrix[:, 0]
    empty = np.empty(0)
    calibration = calibrate_event(
        EventScores(
            positives=values[labels == 1], negatives=values[labels == -1], unlabelled=empty, unlabelled_weights=empty
        ),
        None,
    )
    threshold = (calibration.threshold - calibration.bias) / calibration.scale
    recall, false_alarm_rate = norm.sf(threshold - 2), norm.sf(threshold)
    assert calibration.recall.mean == pytest.approx(recall, abs=0.06)
    assert calibration.precision.mean == pytest.approx(0.1 * recall / (0.1 * recall + 0.9 * false_alarm_rate), abs=0.06)
    assert calibration.recall.low <= calibration.recall.mean <= calibration.recall.high


def test_threshold_is_on_scale_of_final_fit():
    positives, positive_labels = make_scores(0, 8, 1, [5])
    fold_sample, sample_labels = make_scores(1, 500, 0.1, [5])
    final_sample = {"gap 5": 3 * fold_sample["gap 5"] + 10}
    calibrator = fit_calibrators(positives, positive_labels, None, fold_sample, final_sample)["gap 5"]
    assert f1_score(sample_labels.ravel() == 1, (calibrator(final_sample) >= calibrator.thresholds).ravel()) > 0.9


def test_fusion_outperforms_members_and_ignores_uninformative_detectors():
    calibrators = fit_calibrators(*make_scores(0, 3000, 0.1, [2, 1.5, 0, -1]))
    scores, label_matrix = make_scores(1, 20_000, 0.1, [2, 1.5, 0, -1])
    aucs = {
        name: roc_auc_score(label_matrix[:, 0], calibrator(scores)[:, 0]) for name, calibrator in calibrators.items()
    }
    assert next(iter(aucs)) == max(aucs, key=aucs.get) == "fused"
    strong, weak, uninformative, inverted = calibrators["fused"].weights.values()
    assert strong > weak > 8 * max(uninformative, inverted) > 0


def test_weights_stay_similar_with_few_examples():
    def compute_weight_ratio(example_count):
        strong, uninformative = fit_fusion_weights(*make_scores(0, example_count, 0.1, [2, 0]), 0, [1, 1]).values()
        return uninformative / strong

    assert compute_weight_ratio(20) > 0.2 > compute_weight_ratio(5000)


@given(
    arrays(float, (12, 2, 2), elements=st.one_of(st.floats(-50, 50), st.just(np.nan))),
    arrays(np.int8, (12, 2), elements=st.integers(-1, 1)),
)
def test_probabilities_increase_with_scores(scores, label_matrix):
    held_out = {"a": scores[..., 0], "b": scores[..., 1]}
    calibrator = fit_calibrators(held_out, label_matrix)["fused"]
    low, high = (calibrator({name: raw + step for name, raw in held_out.items()}) for step in (0, 1))
    is_scored = np.isfinite(scores).all(axis=2)
    assert np.isnan(low[~is_scored]).all()
    assert ((low[is_scored] >= 0) & (low[is_scored] <= high[is_scored]) & (high[is_scored] <= 1)).all()
    assert all(0 < threshold < 1 for threshold in calibrator.thresholds)
