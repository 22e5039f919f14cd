import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import pairwise_distances
from support import ListDataset

from medspark.ml.kmeans import (
    compute_cluster_sums,
    find_nearest_centres,
    fit_kmeans,
    run_lloyd_iterations,
    seed_over_blocks,
)
from medspark.ml.partitioned_dataset import sum_blocks
from medspark.ml.sampling import build_point_block, collect_sample, compute_mean_and_std
from medspark.ml.settings import KMeansSettings


def partition_rows(rows, block_count):
    """Split `rows` into 20 videos, and assign them round-robin to `block_count` blocks."""
    videos = [(f"v{i}", chunk) for i, chunk in enumerate(np.array_split(rows.astype(np.float32), 20))]
    return ListDataset(
        [build_point_block(videos[offset::block_count], rows.shape[1], 0) for offset in range(block_count)]
    )


@pytest.fixture(scope="module")
def blobs():
    return make_blobs(4000, 6, centers=12, cluster_std=2.5, random_state=0)[0].astype(np.float32)


@given(st.integers(1, 600), st.integers(1, 20), st.integers(1, 9), st.sampled_from([0, 1000]))
def test_find_nearest_centres_matches_pairwise_distances(row_count, word_count, width, offset):
    rng = np.random.default_rng(row_count)
    rows, centres = (rng.normal(offset, 1, (n, width)).astype(np.float32) for n in (row_count, word_count))
    expected_distances = pairwise_distances(rows.astype(float), centres.astype(float), metric="sqeuclidean")
    nearest_indices, distances = find_nearest_centres(rows, centres)
    np.testing.assert_allclose(distances, expected_distances.min(axis=1), atol=1e-4)
    np.testing.assert_allclose(
        expected_distances[np.arange(row_count), nearest_indices], expected_distances.min(axis=1), atol=1e-4
    )


def test_lloyd_iterations_match_scikit_learn(blobs):
    blocks = partition_rows(blobs, 3)
    actual = run_lloyd_iterations(
        lambda centres: sum_blocks(blocks.map(lambda block: compute_cluster_sums(block["rows"], centres))),
        blobs[:12],
        8,
        0,
    )
    expected = KMeans(12, init=blobs[:12], n_init=1, max_iter=8, tol=0).fit(blobs)
    np.testing.assert_allclose(actual, expected.cluster_centers_, atol=1e-3)


@pytest.mark.parametrize("seeding", ["sample", "exact"])
def test_kmeans_cost_matches_scikit_learn_for_any_partitioning(blobs, seeding):
    settings = KMeansSettings(words=40, seeding=seeding, sample=1000)
    centres = fit_kmeans(partition_rows(blobs, 1), len(blobs), settings, 0)
    np.testing.assert_allclose(fit_kmeans(partition_rows(blobs, 25), len(blobs), settings, 0), centres, atol=1e-4)
    assert (
        find_nearest_centres(blobs, centres)[1].sum() < 1.04 * KMeans(40, n_init=1, random_state=0).fit(blobs).inertia_
    )


def test_exact_seeding_draws_by_squared_distance():
    blocks = partition_rows(np.array([[0.0], [1.0], [3.0]]), 2)
    pairs = np.array([seed_over_blocks(blocks, 2, seed).ravel() for seed in range(1500)])
    after_zero = pairs[pairs[:, 0] == 0, 1]
    assert len(after_zero) / len(pairs) == pytest.approx(1 / 3, abs=0.04)
    assert np.mean(after_zero == 3) == pytest.approx(9 / 10, abs=0.04)


@pytest.mark.parametrize("seeding", ["sample", "exact"])
def test_kmeans_returns_distinct_points_when_fewer_than_words(seeding):
    rows = np.tile(np.array([[0.1, 7.0], [1.3, 2.0], [5.0, 5.7]]), (30, 1))
    centres = fit_kmeans(partition_rows(rows, 2), len(rows), KMeansSettings(words=10, seeding=seeding), 0)
    np.testing.assert_allclose(sorted(centres.tolist()), rows[:3], atol=1e-5)


def test_collect_sample_is_independent_of_partitioning(blobs):
    sampled = collect_sample(partition_rows(blobs, 1), 0.25)
    np.testing.assert_array_equal(collect_sample(partition_rows(blobs, 7), 0.25), sampled)
    assert len(sampled) == pytest.approx(1000, rel=0.1)


def test_mean_and_std_match_numpy(blobs):
    rows = np.column_stack([blobs, np.full(len(blobs), -100.3, np.float32)])
    statistics = compute_mean_and_std(ListDataset([[rows[:5], rows[5:900]], [], [rows[900:]]]))
    np.testing.assert_allclose(statistics["mean"], rows.mean(axis=0, dtype=float), rtol=1e-5)
    np.testing.assert_allclose(statistics["scale"], [*blobs.std(axis=0, dtype=float), 1], rtol=1e-5)
