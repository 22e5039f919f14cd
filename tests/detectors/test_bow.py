"""Compare the weights, the kernel and the averaged ensemble with direct implementations of the paper's formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.distance import jensenshannon
from sklearn.svm import SVR
from support import ListDataset, make_targets

from medspark.detectors import registry
from medspark.detectors.bow.divergence import compute_divergence_matrix
from medspark.detectors.bow.weights import (
    compute_event_weights,
    compute_log_entropy_weights,
    compute_weighted_histograms,
)
from medspark.detectors.negative_sampling import sample_balanced_sets
from medspark.detectors.protocol import pack_examples

COUNTS = arrays(np.int64, st.tuples(st.integers(1, 7), st.integers(2, 9)), elements=st.integers(0, 5)).map(
    lambda counts: (counts + np.eye(1, counts.shape[1])).astype(np.float32)
)


def compute_reference_term_weights(counts):
    weights = []
    for word in counts.T:
        fractions = [count / word.sum() for count in word if count]
        weights.append(1 + sum(p * math.log2(p) for p in fractions) / math.log2(max(len(counts), 2)))
    return np.array(weights)


def compute_reference_event_weights(positives, background):
    positive_variance, background_variance = positives.var(axis=0), background.var(axis=0)
    return np.abs(positives.mean(axis=0) - background.mean(axis=0)) * np.exp(
        -(positive_variance + background_variance) / positive_variance.max() / 2
    )


def compute_reference_divergence(p, q, weights):
    def compute_kl_divergence(u, v):
        return sum(w * a * math.log(a / b) for w, a, b in zip(weights, u, v, strict=True) if a)

    return (compute_kl_divergence(p, (p + q) / 2) + compute_kl_divergence(q, (p + q) / 2)) / 2


@given(COUNTS)
def test_term_weights_match_formula(counts):
    weights = compute_log_entropy_weights(counts)
    np.testing.assert_allclose(weights, compute_reference_term_weights(counts), atol=1e-6)
    histograms = compute_weighted_histograms(counts, weights)
    np.testing.assert_allclose(histograms.sum(axis=1), 1, rtol=1e-5)
    expected = np.log2(1 + counts) * weights
    np.testing.assert_allclose(histograms * expected.sum(axis=1, keepdims=True), expected, atol=1e-5)


def test_event_weights_match_formula():
    rng = np.random.default_rng(0)
    positives, background = rng.dirichlet(np.ones(8), 5), rng.dirichlet(np.ones(8), 20)
    expected = compute_reference_event_weights(positives, background)
    np.testing.assert_allclose(compute_event_weights(positives, background), expected / expected.max())


@given(COUNTS)
def test_event_weights_are_normalised_when_one_positive(counts):
    histograms = counts / counts.sum(axis=1, keepdims=True)
    weights = compute_event_weights(histograms[:1], histograms)
    assert weights.max() == 1
    assert weights.min() >= 0


@given(COUNTS, st.integers(0, 100))
def test_divergence_matches_formula_and_scipy(counts, seed):
    histograms = counts / counts.sum(axis=1, keepdims=True)
    weights = np.vstack([np.ones(counts.shape[1]), np.random.default_rng(seed).random((2, counts.shape[1]))])
    actual = compute_divergence_matrix(histograms, histograms, weights)
    expected = [[[compute_reference_divergence(p, q, w) for q in histograms] for p in histograms] for w in weights]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    scipy_expected = [[jensenshannon(p, q) ** 2 for q in histograms.astype(float)] for p in histograms.astype(float)]
    np.testing.assert_allclose(actual[0], np.nan_to_num(scipy_expected), atol=1e-6)


@pytest.mark.parametrize(("divergence", "background"), [("wjsd", 6), ("wjsd", 100), ("jsd", 6)])
def test_ensemble_score_equals_mean_of_svr_predictions(divergence, background):
    rng = np.random.default_rng(0)
    events = ["a"] * 6 + ["b"] * 5 + [""] * background
    rates = {event: rng.gamma(1, 1, 12) for event in sorted(set(events))}
    counts = np.array([rng.poisson(rates[event]) + np.eye(12)[0] for event in [*events, "a", "b", ""]], np.float32)
    targets, training_count = make_targets(events), len(events)
    detector = registry.build_detector("bow", {"svr": {"models": 7, "divergence": divergence}}, 0)
    (model,) = detector.fit(ListDataset([pack_examples(enumerate(counts[:training_count, None]))]), [targets])
    actual = np.array([detector.score(model, row[None]).scores for row in counts[training_count:]])

    histograms = np.log2(1 + counts) * compute_reference_term_weights(counts[:training_count])
    histograms /= histograms.sum(axis=1, keepdims=True)
    for event in range(2):
        positives, pool, draws = sample_balanced_sets(targets, targets.keys, event, 7, 0)
        assert set(pool) == (
            set(range(11, training_count)) if background >= 100 else set(range(training_count)) - set(positives)
        )
        assert draws.shape == (7, len(positives))
        weights = (
            compute_reference_event_weights(histograms[positives], histograms[pool])
            if divergence == "wjsd"
            else np.ones(12)
        )
        distances = np.array([[compute_reference_divergence(p, q, weights) for q in histograms] for p in histograms])
        training = np.r_[positives, pool]
        kernel = np.exp(
            -distances / (distances[np.ix_(training, training)].sum() / len(training) / (len(training) - 1))
        )
        predictions = []
        for draw in draws:
            rows = np.r_[positives, pool[draw]]
            svr = SVR(kernel="precomputed", C=detector.settings.svr.cost, epsilon=detector.settings.svr.epsilon)
            svr.fit(kernel[np.ix_(rows, rows)], np.repeat([1, -1], len(positives)))
            predictions.append(svr.predict(kernel[training_count:, rows]))
        np.testing.assert_allclose(actual[:, event], np.mean(predictions, axis=0), atol=2e-3)
