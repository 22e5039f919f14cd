"""Numerical tests of the moment index."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from medspark.audio.track import AudioBlock
from medspark.features.encoders.yamnet import ClassLayer
from medspark.features.extract import extract_audio_features
from medspark.features.fingerprint import STEP_FRAMES, compute_fingerprint, mark_copies, select_loudest_excerpt
from medspark.features.moments.classes import CLASS_COUNT, decode_class_timelines, encode_classes
from medspark.features.moments.vectors import QUANTISATION_SCALE, VECTOR_DIM
from medspark.features.settings import FeatureSettings
from medspark.retrieval.rankers import SoundRanker, VectorRanker
from medspark.retrieval.relevance_feedback import L2_PENALTY, fit_logistic_regression

SEEDS = st.integers(0, 1000)


@given(SEEDS, st.integers(0, 7 * 16_000), st.floats(0.1, 1))
def test_mark_copies_finds_excerpt_only_in_its_source(seed, start, gain):
    def extract_frames(samples):
        return extract_audio_features([AudioBlock(samples.astype(np.float32), 16_000)], FeatureSettings()).frames

    source, unrelated, noise = np.random.default_rng(seed).normal(0, 0.1, (3, 160_000))
    clip_frames, levels = (
        extract_frames(gain * (source + noise / 10)[start : start + 48_000]),
        np.full(10, -20, np.int8),
    )
    excerpt = select_loudest_excerpt(
        [compute_fingerprint(clip_frames, frame_offset) for frame_offset in range(STEP_FRAMES)], levels[:3]
    )
    scores = np.zeros((2, 10))
    for cosines, samples in zip(scores, (source, unrelated), strict=True):
        mark_copies(cosines, excerpt, compute_fingerprint(extract_frames(samples)), levels)
    assert scores[0].argmax() + 0.5 == pytest.approx(start / 16_000 + 1.5, abs=0.6)
    assert (scores[0].max() > 0.95, scores[1].max()) == (True, 0)


@given(SEEDS, st.lists(st.integers(1, 3000), min_size=2, max_size=5))
def test_vector_ranker_returns_max_cosine_per_video(seed, lengths):
    rng = np.random.default_rng(seed)
    videos = [rng.integers(-25, 26, (length, VECTOR_DIM), dtype=np.int8) for length in lengths]
    query = rng.normal(size=VECTOR_DIM)
    ranker = VectorRanker(weights=query / np.linalg.norm(query))
    max_scores = ranker.compute_max_scores(pa.array([video.tobytes() for video in videos])[1:])
    assert max_scores == pytest.approx(
        [(video @ ranker.weights).max() / QUANTISATION_SCALE for video in videos[1:]], abs=1e-4
    )
    assert max_scores.tolist() == [ranker.score_windows({"vectors": video}).max() for video in videos[1:]]


@given(SEEDS, st.integers(1, 50), st.integers(0, CLASS_COUNT - 1))
def test_encode_classes_preserves_peaks_and_values_above_floor(seed, segment_count, class_index):
    rng = np.random.default_rng(seed)
    layer = ClassLayer(weights=rng.normal(size=(CLASS_COUNT, 4)), biases=rng.uniform(-9, 0, CLASS_COUNT))
    roots = rng.uniform(0, 1, (segment_count, 4))
    expected = roots**2 @ layer.weights[class_index] + layer.biases[class_index]
    stored = encode_classes(layer, roots)
    (timeline,), is_above_floor = decode_class_timelines(stored.timelines, [class_index]), expected > -4.9
    np.testing.assert_allclose(timeline[is_above_floor], expected[is_above_floor], atol=0.051)
    assert timeline.max() == SoundRanker(classes={class_index: ""}).compute_max_scores(pa.array([stored.peaks]))[0]
    assert timeline.max() == pytest.approx(expected.max(), abs=0.051)


@given(SEEDS, st.integers(1, 40))
def test_logistic_regression_matches_scikit_learn(seed, positive_count):
    rng = np.random.default_rng(seed)
    targets = np.r_[np.ones(positive_count), np.zeros(300)]
    rows = rng.normal(size=(len(targets), 8)) + rng.uniform(0, 9) * targets[:, None]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    row_weights = np.where(targets, 1, 0.1)
    weights, bias = fit_logistic_regression(rows, targets, row_weights)
    reference = LogisticRegression(alpha=L2_PENALTY, tol=1e-8, max_iter=1000).fit(rows, targets, row_weights)
    np.testing.assert_allclose([*weights, bias], [*reference.coef_[0], *reference.intercept_], atol=0.01)
