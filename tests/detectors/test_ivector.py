import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from scipy.stats import multivariate_normal
from sklearn.datasets import make_blobs
from sklearn.mixture import GaussianMixture
from support import ListDataset

from medspark.detectors.ivector import ubm
from medspark.detectors.ivector.plda import compute_log_likelihood_ratios, fit_plda
from medspark.detectors.ivector.variability import compute_centred_statistics, extract_ivector, fit_variability
from medspark.ml.sampling import build_point_block


def test_ubm_matches_scikit_learn_from_same_initialisation():
    rows = make_blobs(3000, 5, centers=6, center_box=(-2, 2), random_state=0)[0].astype(np.float32)
    blocks = ListDataset(
        [build_point_block([(str(i), chunk)], 5, 0) for i, chunk in enumerate(np.split(rows, [0, 700]))]
    )
    initial_ubm = ubm.initialise_ubm(blocks, len(rows), 6, 0)
    actual = ubm.fit_ubm(blocks, initial_ubm, 12)
    expected = GaussianMixture(
        6, covariance_type="diag", reg_covar=ubm.VARIANCE_FLOOR, max_iter=12, tol=0, random_state=0
    )
    expected.set_params(
        weights_init=initial_ubm["weights"],
        means_init=initial_ubm["means"],
        precisions_init=1 / initial_ubm["variances"],
    )
    with warnings.catch_warnings(action="ignore"):
        expected.fit(rows.astype(float))
    np.testing.assert_allclose(actual["weights"], expected.weights_, atol=1e-4)
    np.testing.assert_allclose(actual["means"], expected.means_, atol=1e-3)
    np.testing.assert_allclose(actual["variances"], expected.covariances_, atol=1e-3)
    np.testing.assert_allclose(actual["log_likelihoods"], expected.lower_bounds_, atol=1e-4)
    assert (np.diff(actual["log_likelihoods"]) > 0).all()


def make_subspace_statistics(seed, video_count):
    """Return T, the factors and the statistics of videos whose Gaussian means vary in a subspace of rank 3."""
    rng = np.random.default_rng(seed)
    mixture = {"weights": np.full(4, 0.25), "means": 12 * np.eye(4, 6), "variances": np.ones((4, 6))}
    matrix, factors = rng.normal(0, 0.5, (4, 6, 3)), rng.normal(size=(video_count, 3))
    frames = [(mixture["means"] + matrix @ w)[rng.integers(4, size=150)] + rng.normal(size=(150, 6)) for w in factors]
    return matrix, factors, np.array([compute_centred_statistics(mixture, rows.astype(np.float32)) for rows in frames])


def fit_extractor(statistics, rank, iterations):
    return fit_variability(
        ListDataset([{"videos": chunk} for chunk in np.split(statistics, [0, 3])]), (4, 6, rank), iterations, 0
    )


def test_fit_variability_recovers_true_subspace():
    matrix, factors, statistics = make_subspace_statistics(0, 300)
    model = fit_extractor(statistics, 3, 6)
    assert np.degrees(subspace_angles(model["matrix"].reshape(24, 3), matrix.reshape(24, 3))).max() < 3
    vectors = np.array([extract_ivector(model, video) for video in statistics])
    assert np.linalg.lstsq(vectors, factors)[1].sum() < 0.02 * np.sum(factors**2)


@given(st.integers(0, 1000), st.integers(1, 20), st.integers(1, 8))
def test_fit_variability_never_decreases_likelihood(seed, video_count, rank):
    assert (
        np.diff(fit_extractor(make_subspace_statistics(seed, video_count)[2], rank, 8)["log_likelihoods"]) > -1e-6
    ).all()


def test_plda_matches_two_covariance_likelihood_ratio():
    rng = np.random.default_rng(0)
    classes = np.arange(15) % 5
    vectors = rng.normal(size=(5, 3))[classes] + rng.normal(0, 0.5, (15, 3))
    model = fit_plda(vectors, np.eye(5, dtype=bool)[classes], 4, 1e-9)

    test_vector = rng.normal(size=3)
    centred = np.vstack([vectors, test_vector]) - vectors.mean(axis=0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    means = np.array([unit[:15][classes == c].mean(axis=0) for c in range(5)])
    residuals = unit[:15] - means[classes]
    within, between = residuals.T @ residuals / 10, np.cov(means.T)

    def compute_same_class_log_density(rows):
        covariance = np.kron(np.ones((len(rows),) * 2), between) + np.kron(np.eye(len(rows)), within)
        return multivariate_normal(np.tile(means.mean(axis=0), len(rows)), covariance).logpdf(unit[rows].ravel())

    class_rows = [list(np.flatnonzero(classes == c)) for c in range(4)]
    expected = [
        compute_same_class_log_density([*rows, 15])
        - compute_same_class_log_density(rows)
        - compute_same_class_log_density([15])
        for rows in class_rows
    ]
    assert compute_log_likelihood_ratios(model, test_vector) == pytest.approx(expected, abs=1e-5)
