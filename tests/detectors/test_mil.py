import numpy as np
import pytest
import torch
from support import FAST_TRAINING_SETTINGS, ListDataset, extract_features, make_targets, write_wav

from medspark.config import load_settings
from medspark.core.arrays import add_key_prefix
from medspark.detectors import registry
from medspark.detectors.context_inputs import extract_context_inputs
from medspark.detectors.mil import detector as mil
from medspark.detectors.mil.network import STRIDE, TEMPERATURE, MilEnsemble, build_bags
from medspark.detectors.mil.settings import Settings
from medspark.detectors.protocol import pack_examples
from medspark.features.context.layout import INDEX_WIDTH, LEVEL_COLUMNS, LOCAL_CONTRAST_COLUMNS
from medspark.ml.layers import export_layers, make_generator
from medspark.workspace.index_table import VideoFeatures


def make_video(path, samples):
    features = extract_features(write_wav(path, samples)).result
    return VideoFeatures("v", {"segments": features.segments, "frames": features.frames})


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    return rng.standard_normal(60 * 16_000) * rng.uniform(0.02, 0.2, 600).repeat(1600)


def test_context_inputs_are_independent_of_chunk_size_and_gain(samples, tmp_path, monkeypatch):
    video = make_video(tmp_path / "a.wav", samples)
    expected = extract_context_inputs(video)
    assert expected.shape == (120, 440)
    assert np.abs(extract_context_inputs(make_video(tmp_path / "b.wav", samples / 4)) - expected).mean() < 0.01
    monkeypatch.setattr("medspark.detectors.context_inputs._CHUNK_SEGMENT_COUNT", 8)
    np.testing.assert_allclose(extract_context_inputs(video), expected, atol=2e-3)


def test_numpy_scores_match_torch_network():
    ensemble = MilEnsemble(INDEX_WIDTH, 3, Settings(networks=1, width=8, context=2 * STRIDE), make_generator(0, "test"))
    rows = torch.randn(11, INDEX_WIDTH, generator=make_generator(1, "test"))
    log_odds = ensemble.score_segments(rows, build_bags(np.array([4, 3]), 2, "cpu"))[0].detach().numpy()
    model = {**add_key_prefix("0", export_layers(ensemble.children())), "temperature": np.array(TEMPERATURE)}
    for video in (slice(0, 4), slice(6, 9)):
        timeline = mil.Detector(Settings(context=2), 0).score(model, rows[video].numpy()).timeline
        odds = np.pad(np.exp(log_odds[video] / TEMPERATURE), ((3, 3), (0, 0)), "symmetric")
        expected = [
            TEMPERATURE * np.log(np.hanning(9)[1:-1] / 4 @ odds[start_index : start_index + 7])
            for start_index in range(len(timeline))
        ]
        np.testing.assert_allclose(timeline, expected, atol=1e-5)


def test_mil_localises_events_from_video_labels_and_ignores_duration():
    rng = np.random.default_rng(0)

    def make_bag(length, start_index=None):
        rows = rng.standard_normal((length, INDEX_WIDTH), np.float32)
        if start_index is not None:
            rows[start_index : start_index + 3, :60] += 2
        return rows

    events = ["a", ""] * 40
    examples = pack_examples((n, make_bag(30, rng.integers(27) if event else None)) for n, event in enumerate(events))
    detector = registry.build_detector(
        "mil", load_settings({"settings": FAST_TRAINING_SETTINGS}).get_detector_settings("mil"), 0
    )
    (model,) = detector.fit(ListDataset([examples]), [make_targets(events)])
    positives = [detector.score(model, make_bag(40, start_index)) for start_index in range(0, 36, 4)]
    peaks = [raw_scores.timeline.argmax() for raw_scores in positives]
    np.testing.assert_allclose(peaks, np.arange(0, 36, 4) + 1, atol=2)
    short, hour = make_bag(40, 20), make_bag(7200)
    hour[3000:3040] = short
    assert detector.score(model, hour).scores == pytest.approx(detector.score(model, short).scores, abs=1e-3)


def test_context_changes_only_level_and_local_contrast_columns():
    segments = np.random.default_rng(0).random((61, 291), np.float32)
    louder = segments.copy()
    louder[:25] += 10
    frames = np.zeros((61 * 50, 21), np.float32)
    before, after = (
        extract_context_inputs(VideoFeatures("v", {"segments": rows, "frames": frames}))[30]
        for rows in (segments, louder)
    )
    is_changed = ~np.isclose(before, after, atol=1e-3)
    is_declared = np.zeros(len(is_changed), bool)
    is_declared[LEVEL_COLUMNS] = is_declared[LOCAL_CONTRAST_COLUMNS] = True
    assert is_declared[is_changed].all()
    assert is_changed[LEVEL_COLUMNS].all()
