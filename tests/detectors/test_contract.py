"""The conformance suite of every detector in the registry."""

import numpy as np
import pytest
from support import FAST_TRAINING_SETTINGS, ListDataset, extract_features, make_sine_wave, make_targets, write_wav

from medspark.config import load_settings
from medspark.core.arrays import add_key_prefix
from medspark.core.location import Location
from medspark.detectors import registry
from medspark.detectors.fitted import FittedDetector
from medspark.evaluation.metrics import compute_roc_auc
from medspark.ml.folds import assign_folds
from medspark.training.out_of_fold import encode_examples, fit_out_of_fold, score_examples
from medspark.workspace.index_table import VideoFeatures
from medspark.workspace.safetensors_io import load_state, save_state


def load_video(path, name):
    features = extract_features(path).result
    return VideoFeatures(name, {"segments": features.segments, "frames": features.frames})


@pytest.fixture(scope="module")
def videos(corpus):
    paths = sorted(corpus[0].iterdir())
    events = [path.name.partition("-")[0].replace("background", "") for path in paths]
    return [load_video(path, f"v{i}") for i, path in enumerate(paths)], events


@pytest.fixture(scope="module", params=registry.DETECTOR_NAMES)
def pretrained(request, videos):
    detector = registry.build_detector(
        request.param, load_settings({"settings": FAST_TRAINING_SETTINGS}).get_detector_settings(request.param), 0
    )
    front_end = {}
    for step in detector.list_pretraining_steps():
        front_end |= add_key_prefix(step.name, step.fit(ListDataset([videos[0][:10], [], videos[0][10:]]), front_end))
    return detector, front_end


def fit_detector(pretrained, videos, events, block_count=3):
    targets = make_targets(events)
    corpus = ListDataset([[], *(videos[offset::block_count] for offset in range(block_count))])
    examples = encode_examples(*pretrained, corpus, targets.examples).materialize_blocks()
    result = fit_out_of_fold(*pretrained, examples, targets, assign_folds(targets, 3, 0))
    return *result[:2], targets


@pytest.fixture(scope="module")
def trained(pretrained, videos):
    return fit_detector(pretrained, *videos)


def test_detector_ranks_held_out_videos(trained):
    _, held_out_scores, targets = trained
    assert np.mean([compute_roc_auc(targets.label_matrix[:, e] > 0, held_out_scores[:, e]) for e in range(3)]) > 0.75


def test_scores_are_unchanged_after_save_and_load(trained, videos, tmp_path):
    fitted = trained[0]
    save_state(Location.parse(tmp_path / "fit"), fitted.to_arrays())
    loaded = FittedDetector.from_arrays(fitted.detector, load_state(Location.parse(tmp_path / "fit"))[0])
    for video in videos[0][::5]:
        np.testing.assert_array_equal(loaded.score(video).scores, fitted.score(video).scores)


def test_score_is_independent_of_batch(pretrained, trained, videos):
    fitted, _, targets = trained
    examples = encode_examples(*pretrained, ListDataset([videos[0][::-1]]), targets.examples)
    scores = score_examples(examples, [fitted], np.zeros(len(videos[0]), int), 3)
    # Training holds some representations in half precision.
    np.testing.assert_allclose(scores, [fitted.score(video).scores for video in videos[0]], atol=0.01)


def test_fit_is_independent_of_partitioning(pretrained, trained, videos):
    np.testing.assert_allclose(fit_detector(pretrained, *videos, block_count=1)[1], trained[1], atol=1e-3, rtol=1e-3)


def test_fold_scores_are_independent_of_own_labels(pretrained, trained, videos):
    _, held_out_scores, targets = trained
    folds, label_matrix = assign_folds(targets, 3, 0), targets.label_matrix.copy()
    label_matrix[folds == 0] = np.roll(label_matrix[folds == 0], 1, axis=1)
    examples = encode_examples(*pretrained, ListDataset([videos[0]]), targets.examples).materialize_blocks()
    _, changed_scores, _ = fit_out_of_fold(
        *pretrained, examples, type(targets)(targets.events, targets.examples, label_matrix), folds
    )
    np.testing.assert_allclose(changed_scores[folds == 0], held_out_scores[folds == 0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("pretrained", ["dnn", "mil"], indirect=True)  # the detectors that can overfit single videos
def test_detector_ranks_positives_first_among_pseudo_negatives(pretrained, videos):
    sirens, background_videos = (
        [v for v, label in zip(*videos, strict=True) if label == event] for event in ("siren", "")
    )
    selected_videos = [VideoFeatures(f"v{i}", video.arrays) for i, video in enumerate(sirens + background_videos)]
    targets = make_targets(["siren"] * 7 + [""] * 17)
    examples = encode_examples(*pretrained, ListDataset([selected_videos]), targets.examples).materialize_blocks()
    fitted, *_ = fit_out_of_fold(*pretrained, examples, targets, assign_folds(targets, 3, 0), pseudo_negative_count=17)
    scores = np.array([fitted.score(video).scores[0] for video in selected_videos[7:]])
    assert compute_roc_auc(np.arange(17) < 2, scores) > 0.9


def test_detector_fits_when_one_positive(pretrained, videos):
    events = ["", "", "", "", "siren"]
    selected_videos = [video for video, event in zip(*videos, strict=True) if not event][:4] + videos[0][-1:]
    selected_videos = [VideoFeatures(f"v{i}", video.arrays) for i, video in enumerate(selected_videos)]
    fitted, held_out_scores, _ = fit_detector(pretrained, selected_videos, events)
    scores = np.array([fitted.score(video).scores[0] for video in selected_videos])
    assert np.isfinite(scores).all()
    assert scores.argmax() == 4
    assert np.isnan(held_out_scores[4, 0])  # the fold that holds it out has no positive to train on


def test_score_is_finite_for_short_clip_and_nan_without_audio(trained, tmp_path):
    fitted = trained[0]
    assert np.isfinite(
        fitted.score(load_video(write_wav(tmp_path / "a.wav", make_sine_wave(0.005)), "short")).scores
    ).all()
    assert np.isnan(fitted.score(VideoFeatures("mute")).scores).tolist() == [True] * 3
