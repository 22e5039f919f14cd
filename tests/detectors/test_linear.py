"""Compare the `linear` detector's pooling and regression with direct implementations of their formulas."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from support import ListDataset, make_targets

from medspark.audio.track import AudioBlock
from medspark.detectors import registry
from medspark.detectors.context_inputs import extract_context_inputs
from medspark.detectors.protocol import pack_examples
from medspark.features.context.layout import LOCAL_CONTRAST_COLUMNS
from medspark.features.context.pooling import pool_features
from medspark.features.context.projection import fit_projection
from medspark.features.extract import extract_audio_features
from medspark.features.settings import FeatureSettings
from medspark.workspace.index_table import VideoFeatures

SEEDS = st.integers(0, 1000)


@example(seed=77, segment_count=70, start=45, window_count=7, step=1)  # The margin starts at an odd segment index.
@given(SEEDS, st.integers(1, 70), st.integers(0, 69), st.integers(1, 9), st.integers(1, 2))
def test_pool_features_matches_weighted_mean_of_segments(seed, segment_count, start, window_count, step):
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(segment_count, 8000)) * 10 ** rng.uniform(-3, -1, (segment_count, 1))
    features = extract_audio_features([AudioBlock(samples.astype(np.float32).ravel(), 16_000)], FeatureSettings())
    video = {"segments": features.segments, "frames": features.frames}
    rows, weights = (
        np.delete(extract_context_inputs(VideoFeatures("", video)), LOCAL_CONTRAST_COLUMNS, axis=1),
        10 ** (features.segments[:, 0] / 16),
    )
    rows[:, 1:21] -= rows[:, :1]
    taps, indices = (
        {-2: 0.5, 0: 1, 1: 2, 3: 1},
        range(start % segment_count, start % segment_count + window_count, step),
    )
    expected = []
    for index in (index for index in indices if index < segment_count):
        taps_by_index = {index + offset: tap for offset, tap in taps.items() if 0 <= index + offset < segment_count}
        expected.append(
            np.average(
                rows[list(taps_by_index)], axis=0, weights=weights[list(taps_by_index)] * list(taps_by_index.values())
            )
        )
    np.testing.assert_allclose(pool_features(video, indices, taps).rows, expected, atol=2e-3, rtol=1e-3)


@given(SEEDS, st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_projection_returns_unit_vectors_when_collection_is_tiny(seed, lengths):
    rng = np.random.default_rng(seed)
    blocks = [rng.normal(3, 1, (length, 300)).astype(np.float32) for length in lengths]
    levels = np.r_[-20, rng.choice([-20, -100], lengths[0] - 1)]
    vectors = fit_projection(enumerate(blocks), 280, 64)(blocks[0], levels)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), levels == -20, atol=1e-4)


def test_linear_fit_minimises_documented_loss():
    rng, events = np.random.default_rng(0), ["a"] * 4 + ["b"] * 2 + [""] * 10
    videos = [rng.normal(size=(rng.integers(1, 9), 5)).astype(np.float32) for _ in events]
    targets, detector = make_targets(events), registry.build_detector("linear", {"width": 5, "iterations": 500}, 0)
    (model,) = detector.fit(ListDataset([pack_examples(enumerate(videos)), pack_examples([])]), [targets])
    weights, biases = (torch.tensor(model[name], requires_grad=True) for name in ("weights", "biases"))
    loss = 0.1 * (weights**2).sum() / 2
    for video, labels in zip(videos, torch.tensor(targets.label_matrix), strict=True):
        log_odds = 2 * (torch.tensor(video[::2]) @ weights / 2).exp().mean(dim=0).log() + biases
        loss += (
            torch.where(labels > 0, torch.tensor([12 / 4, 14 / 2]).sqrt(), 1) * (1 + (-labels * log_odds).exp()).log()
        ).sum()
    loss.backward()
    assert max(weights.grad.abs().max(), biases.grad.abs().max()) < 0.01 < weights.abs().max()
