"""Test that duplicates of a video never leak between training and test data."""

import csv
import random
import shutil

import numpy as np
import pytest
from support import FAST_TRAINING_SETTINGS, extract_features, write_media

import medspark
from medspark.audio.decode import decode_audio
from medspark.audio.resample import resample_blocks
from medspark.core.location import Location
from medspark.features.fingerprint import compute_middle_fingerprints, is_same_recording
from medspark.workspace.safetensors_io import load_state


def write_transcoded_audio(path, output_path, codec, rate=48_000):
    samples = np.concatenate(
        decode_audio(Location.parse(path), lambda blocks: list(resample_blocks(blocks, rate)), max_hours=1).result
    )
    return write_media(output_path, samples / 2, codec=codec, sample_rate=rate)


@pytest.fixture(scope="module")
def duplicated_workspace(spark, corpus, tmp_path_factory):
    """A workspace of the corpus and three kinds of duplicate: an identical file, a quieter MP3, and a WAV at 8 kHz."""
    directory, duplicates = tmp_path_factory.mktemp("duplicates"), {}
    source = shutil.copytree(corpus[0], directory / "videos")
    for index, path in enumerate(sorted(corpus[0].iterdir())):
        extension = ("mp4", "mp3", "wav")[index % 3]
        duplicates[path.name] = f"copy-{index}.{extension}"
        if extension == "mp4":
            shutil.copy(path, source / duplicates[path.name])
        else:
            write_transcoded_audio(
                path,
                source / duplicates[path.name],
                *(("libmp3lame", 48_000) if extension == "mp3" else ("pcm_s16le", 8000)),
            )
    medspark.index(source, directory / "ws")
    return directory / "ws", duplicates


def write_labels(path, header, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.mark.parametrize("has_explicit_folds", [False, True])
def test_evaluate_scores_random_labels_at_chance_when_videos_are_duplicated(
    duplicated_workspace, tmp_path, has_explicit_folds
):
    workspace, duplicates = shutil.copytree(duplicated_workspace[0], tmp_path / "ws"), duplicated_workspace[1]
    events = random.Random(0).sample(["a", ""] * 21, 42)
    rows = [
        (name, event, (index + shift) % 3 if has_explicit_folds else "")
        for index, (pair, event) in enumerate(zip(duplicates.items(), events, strict=True))
        for shift, name in enumerate(pair)
    ]
    labels = write_labels(tmp_path / "labels.csv", ("path", "event", "fold"), rows)
    result = medspark.evaluate(
        workspace, labels=labels, settings={**FAST_TRAINING_SETTINGS, "mil.steps": 200}, detectors=["mil"]
    )
    assert result["detectors"]["mil"]["auc"] < 0.7
    assert result["examples"] == (42 if has_explicit_folds else 84)


def test_train_excludes_duplicates_of_test_videos(duplicated_workspace, corpus, tmp_path):
    workspace, duplicates = shutil.copytree(duplicated_workspace[0], tmp_path / "ws"), duplicated_workspace[1]
    rows = list(csv.reader(corpus[1].read_text().splitlines()))
    duplicate_rows = [(duplicates[name], event, "train") for name, event, split in rows if split == "test"]
    labels = write_labels(tmp_path / "labels.csv", rows[0], rows[1:] + duplicate_rows[:6])  # The others are unlabelled.

    result = medspark.train(workspace, labels=labels, settings=FAST_TRAINING_SETTINGS, detectors=["bow"])

    assert "of the test split or of another fold are excluded: 6," in result["notes"][0]
    normaliser, _ = load_state(Location.parse(next(workspace.glob("bases/normaliser-*"))))
    (fit,) = (path for path in workspace.glob("fits/*") if "folds" not in path.name)
    assert (normaliser["videos"], len(load_state(Location.parse(fit))[0]["held_out"])) == (2 * 28, 28)


def test_fingerprints_match_only_transcoded_duplicates(data, tmp_path):
    paths = [
        path for directory in sorted((data / "esc10" / "audio").iterdir()) for path in sorted(directory.iterdir())[4:6]
    ]
    duplicates = [
        write_transcoded_audio(path, tmp_path / f"{index}.opus", "libopus") for index, path in enumerate(paths)
    ]
    fingerprints = [
        [compute_middle_fingerprints(extract_features(path).result.frames) for path in file_paths]
        for file_paths in (paths, duplicates)
    ]
    match_matrix = [
        [is_same_recording(original, duplicate) for duplicate in fingerprints[1]] for original in fingerprints[0]
    ]
    np.testing.assert_array_equal(match_matrix, np.eye(len(paths)))
