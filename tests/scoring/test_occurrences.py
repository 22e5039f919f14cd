"""End-to-end tests of occurrences, on a long recording that concatenates siren and background videos."""

import csv
import pickle
import shutil
import subprocess
import wave
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from support import FAST_TRAINING_SETTINGS, assert_succeeded, run_cli, write_wav

import medspark
from medspark.audio.decode import decode_audio
from medspark.audio.resample import resample_blocks
from medspark.cli import display
from medspark.core.location import Location
from medspark.decoding.client import decoder_process

SPECIAL_EVENT_NAME = "=a <b>&c"


@dataclass
class TrainedScenario:
    workspace: Path
    labels: Path
    long_path: Path
    sirens: list
    """The file, start and end of each siren video in the long recording."""


def read_samples(path):
    return np.concatenate(
        decode_audio(Location.parse(path), lambda blocks: list(resample_blocks(blocks, 16_000)), max_hours=1).result
    )


@pytest.fixture(scope="module")
def scenario(spark, corpus, indexed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("occurrences")
    background = [read_samples(path) for path in sorted(corpus[0].glob("background*"))]
    chunks, sirens = [], []
    for path in sorted(corpus[0].glob("siren*"))[:3]:
        chunks += background
        start_s = sum(map(len, chunks)) / 16_000
        chunks.append(read_samples(path))
        sirens.append((path, start_s, start_s + len(chunks[-1]) / 16_000))
    long_path = write_wav(directory / "new" / "a" / "long.wav", np.concatenate(chunks + background).clip(-1, 1))
    write_wav(directory / "new" / "b" / "long.wav", chunks[-1].clip(-1, 1))
    rows = [(path, path.name.partition("-")[0].replace("background", "")) for path in sorted(corpus[0].iterdir())]
    with open(directory / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "event"), *((path, event.replace("siren", SPECIAL_EVENT_NAME)) for path, event in rows)]
        )
    workspace = shutil.copytree(indexed, directory / "ws")
    medspark.index(directory / "new", workspace)
    medspark.train(
        workspace,
        labels=directory / "labels.csv",
        settings={**FAST_TRAINING_SETTINGS, "corpus.background": 0, "corpus.folds": 3},
    )
    medspark.score(workspace)
    return TrainedScenario(workspace=workspace, labels=directory / "labels.csv", long_path=long_path, sirens=sirens)


def search_long_recording(scenario, **options):
    hits = medspark.search(scenario.workspace, event=SPECIAL_EVENT_NAME, top=1000, **options).to_pylist()
    return [hit for hit in hits if hit["uri"] == scenario.long_path.as_uri()]


def test_search_finds_each_occurrence_with_score_of_source_video(scenario):
    detections = sorted(
        search_long_recording(scenario, occurrences=True, detected=True), key=lambda hit: hit["start_s"]
    )
    scores_by_uri = {
        hit["uri"]: hit["score"]
        for hit in medspark.search(scenario.workspace, event=SPECIAL_EVENT_NAME, top=99).to_pylist()
    }
    assert len(detections) == 3
    for hit, (path, start_s, end_s) in zip(detections, scenario.sirens, strict=True):
        assert start_s < (hit["start_s"] + hit["end_s"]) / 2 < end_s
        assert hit["score"] == pytest.approx(scores_by_uri[path.as_uri()], abs=0.25)
    (video,) = search_long_recording(scenario)
    assert video["score"] == pytest.approx(max(hit["score"] for hit in detections))


def test_detect_and_saved_model_match_stored_occurrences(scenario, tmp_path):
    stored = search_long_recording(scenario, occurrences=True)
    expected = [
        hit | {key: pytest.approx(hit[key], rel=1e-4) for key in ("score", "start_s", "end_s")} for hit in stored
    ]
    medspark.save_model(scenario.workspace, tmp_path / "model")
    unpickled_model = pickle.loads(pickle.dumps(medspark.load_model(tmp_path / "model")))
    assert SPECIAL_EVENT_NAME in unpickled_model.events
    assert (
        unpickled_model.detect(scenario.long_path, event=SPECIAL_EVENT_NAME, occurrences=True).to_pylist() == expected
    )
    decoder_process.close()
    assert (
        medspark.detect(scenario.long_path, scenario.workspace, event=SPECIAL_EVENT_NAME, occurrences=True).to_pylist()
        == expected
    )
    text = assert_succeeded(
        run_cli("detect", scenario.long_path, "--model", tmp_path / "model", "--occurrences", "--detected")
    )
    assert f"{int(stored[0]['start_s']) // 60}:{int(stored[0]['start_s']) % 60:02}-" in text


def test_load_model_rejects_corrupt_or_newer_file(scenario, tmp_path):
    medspark.save_model(scenario.workspace, tmp_path / "model")
    valid_content = (tmp_path / "model").read_bytes()
    middle = len(valid_content) // 2
    for content in (
        b"",
        valid_content[:middle],
        valid_content[:middle] + bytes([valid_content[middle] ^ 1]) + valid_content[middle + 1 :],
    ):
        (tmp_path / "corrupt").write_bytes(content)
        with pytest.raises(medspark.UserError, match="is damaged"):
            medspark.load_model(tmp_path / "corrupt")
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("model.json", '{"format": 99, "medspark": "9.0"}')
    with pytest.raises(medspark.UserError, match=r"newer medspark \(9.0\)"):
        medspark.load_model(tmp_path / "newer")


def test_export_tracks_escapes_names_and_separates_equal_file_names(scenario, tmp_path):
    detections = sorted(
        search_long_recording(scenario, occurrences=True, detected=True), key=lambda hit: hit["start_s"]
    )
    for name in ("audacity", "vtt"):
        medspark.export(scenario.workspace, out=tmp_path, format=name, event=SPECIAL_EVENT_NAME)
    tracks = sorted(tmp_path.glob("long-*.txt"), key=lambda path: path.stat().st_size)
    assert len(tracks) == 2
    rows = [line.split("\t") for line in tracks[1].read_text().splitlines()]
    assert [(float(start_s), float(end_s), name) for start_s, end_s, name in rows] == [
        (hit["start_s"], hit["end_s"], SPECIAL_EVENT_NAME) for hit in detections
    ]
    subtitles = tracks[1].with_suffix(".vtt")
    assert "=a &lt;b&gt;&amp;c" in subtitles.read_text()
    probe = ["ffprobe", "-v", "error", "-show_entries", "packet=pts_time", "-of", "csv=p=0", subtitles]
    starts = subprocess.run(probe, capture_output=True, text=True, check=True).stdout.split()
    assert list(map(float, starts)) == [hit["start_s"] for hit in detections]


def test_export_clips_contain_occurrence_audio(scenario, tmp_path):
    medspark.export(scenario.workspace, out=tmp_path, format="clips", event=SPECIAL_EVENT_NAME)
    with open(tmp_path / "clips.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["clip"] for row in rows) == sorted(path.name for path in tmp_path.glob("*.wav"))
    assert {row["event"] for row in rows} == {f"'{SPECIAL_EVENT_NAME}"}
    row = [row for row in rows if row["uri"] == scenario.long_path.as_uri()][-1]
    expected = read_samples(scenario.long_path)[
        round(float(row["start_s"]) * 16_000) : round(float(row["end_s"]) * 16_000)
    ]
    with wave.open(str(tmp_path / row["clip"])) as clip:
        assert clip.getnframes() / clip.getframerate() == pytest.approx(len(expected) / 16_000)
    assert np.corrcoef(read_samples(tmp_path / row["clip"])[: len(expected)], expected)[0, 1] > 0.95


def test_evaluate_measures_occurrences_when_test_labels_have_times(scenario, tmp_path):
    rows = [(scenario.long_path, SPECIAL_EVENT_NAME, "test", start_s, end_s) for _, start_s, end_s in scenario.sirens]
    with open(tmp_path / "timed.csv", "w", newline="") as file:
        csv.writer(file).writerows([("path", "event", "split", "start", "end"), *rows])
    workspace = shutil.copytree(scenario.workspace, tmp_path / "ws")
    settings = {**FAST_TRAINING_SETTINGS, "corpus.background": 0, "report.cases": 0}
    result = medspark.evaluate(
        workspace, labels=[scenario.labels, tmp_path / "timed.csv"], settings=settings, detectors=["mil"]
    )
    assert result["occurrences"]["events"][SPECIAL_EVENT_NAME]["labelled"] == 3
    assert result["occurrences"]["map"] > 0.9
    assert "too few labels" in "\n".join(display.format_metrics(result))


def test_train_add_keeps_events_and_labels_only_verdict_intervals(scenario, tmp_path):
    workspace = shutil.copytree(scenario.workspace, tmp_path / "ws")
    _, start_s, end_s = scenario.sirens[0]
    with open(tmp_path / "review.csv", "w", newline="") as file:
        rows = [
            (scenario.long_path, SPECIAL_EVENT_NAME, 0, 8, "no"),
            (scenario.long_path, SPECIAL_EVENT_NAME.upper(), start_s, end_s, "yes"),
        ]
        csv.writer(file).writerows([("path", "event", "start_s", "end_s", "verdict"), *rows])
    settings = {**FAST_TRAINING_SETTINGS, "corpus.background": 0, "corpus.folds": 2}
    result = medspark.train(workspace, labels=tmp_path / "review.csv", add=True, settings=settings, detectors=["mil"])
    assert result["events"] == medspark.status(scenario.workspace)["models"][0]["events"]
    medspark.score(workspace)
    unlabelled_hits = medspark.search(
        workspace, event=SPECIAL_EVENT_NAME, occurrences=True, unlabelled=True, min_score=0.1
    ).to_pylist()
    midpoints_s = [
        (hit["start_s"] + hit["end_s"]) / 2 for hit in unlabelled_hits if hit["uri"] == scenario.long_path.as_uri()
    ]
    has_hit = [any(start < midpoint_s < end for midpoint_s in midpoints_s) for _, start, end in scenario.sirens]
    assert has_hit == [False, True, True]
