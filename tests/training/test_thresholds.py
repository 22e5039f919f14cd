"""Test `detected` with few labels, the forecasts, and `train --add`."""

import csv
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import FAST_TRAINING_SETTINGS, make_sine_wave, write_wav

import medspark
from medspark.cli import display
from medspark.core.location import Location
from medspark.training import train as train_module
from medspark.workspace.locks import acquire_lock

LINEAR = {"detectors": ["linear"]}


def write_table(file, header, rows):
    with open(file, "w", newline="") as output:
        csv.writer(output).writerows([header, *rows])
    return file


def write_event_labels(corpus, directory, event, count=4):
    rows = [(file.name, event) for file in sorted(corpus[0].glob(f"{event}-*"))[:count]]
    return write_table(directory / f"{event}.csv", ("path", "event"), rows)


def get_detected_names(workspace, event):
    hits = medspark.search(workspace, event=event, detected=True, top=1000)
    return {Path(uri).name for uri in hits["uri"].to_pylist()}


def compute_f1(detected, expected):
    return 2 * len(detected & expected) / (len(detected) + len(expected))


def test_train_detects_event_and_reports_missing_labels_when_examples_are_few(corpus, workspace, tmp_path, caplog):
    result = medspark.train(workspace, labels=write_event_labels(corpus, tmp_path, "siren", 3), **LINEAR)
    forecast = result["expected"]["siren"]
    assert "more positives" in forecast["advice"]
    assert "not reliable yet for 'siren'" in medspark.score(workspace)["notes"][-1]
    caplog.clear()
    detected = get_detected_names(workspace, "siren")
    assert forecast["advice"] in caplog.text
    assert compute_f1(detected, {file.name for file in corpus[0].glob("siren-*")}) >= 0.7
    assert forecast["detections"] == pytest.approx(len(detected), abs=2)
    status = medspark.status(workspace)
    assert status["models"][0]["expected"] == result["expected"]
    assert all(
        forecast["advice"] in "\n".join(lines)
        for lines in (display.format_train_result(result), display.format_status_result(status))
    )


def test_train_detects_occurrences_when_verdicts_are_in_one_recording(spark, tmp_path):
    rng, starts_s = np.random.default_rng(0), range(10, 290, 24)
    samples = rng.normal(0, 0.02, 300 * 16_000).astype(np.float32)
    for start_s in starts_s:
        samples[start_s * 16_000 : (start_s + 3) * 16_000] += make_sine_wave(3, rng.uniform(900, 1000), amplitude=0.1)
    medspark.index(write_wav(tmp_path / "long.wav", samples), tmp_path / "ws")
    rows = [("long.wav", "beep", start_s, start_s + 3, "yes") for start_s in starts_s[:8]]
    labels = write_table(tmp_path / "review.csv", ("path", "event", "start_s", "end_s", "verdict"), rows)
    medspark.train(tmp_path / "ws", labels=labels, **LINEAR)
    medspark.score(tmp_path / "ws")
    hits = medspark.search(tmp_path / "ws", event="beep", occurrences=True, detected=True).sort_by("start_s")
    midpoints_s = (hits["start_s"].to_numpy() + hits["end_s"].to_numpy()) / 2
    assert midpoints_s.tolist() == pytest.approx([start_s + 1.5 for start_s in starts_s], abs=1.5)


def test_detections_are_stable_when_one_verdict_is_added(spark, data, tmp_path):
    clips = sorted((data / "esc10" / "audio").glob("*/*.ogg"))
    rng, (source, workspace) = random.Random(0), (tmp_path / "clips", tmp_path / "ws")
    dog_clips = rng.sample([clip for clip in clips if clip.parent.name == "dog_bark"], 13)
    other_clips = rng.sample([clip for clip in clips if clip.parent.name != "dog_bark"], 47)
    source.mkdir()
    for clip in dog_clips + other_clips:
        shutil.copy(clip, source)
    medspark.index(source, workspace, encoder=data / "yamnet" / "yamnet.tflite")
    verdicts = [
        *((clip.name, "dog", "yes") for clip in dog_clips[:10]),
        *((clip.name, "dog", "no") for clip in other_clips[:3]),
    ]
    for extra in ([], [(other_clips[3].name, "dog", "yes")], [(other_clips[3].name, "dog", "no")]):
        labels = write_table(tmp_path / "review.csv", ("path", "event", "verdict"), verdicts + extra)
        medspark.train(workspace, labels=labels, **LINEAR)
        medspark.score(workspace)
        assert compute_f1(get_detected_names(workspace, "dog"), {clip.name for clip in dog_clips}) >= 0.85, extra


def test_add_inherits_settings_unless_overridden(corpus, workspace, tmp_path):
    def get_current_model():
        return medspark.status(workspace)["models"][-1]

    settings = {**FAST_TRAINING_SETTINGS, "prior": 0.04}
    medspark.train(workspace, labels=write_event_labels(corpus, tmp_path, "siren"), settings=settings, **LINEAR)
    engines = write_event_labels(corpus, tmp_path, "engine")
    result = medspark.train(workspace, labels=engines, add=True)
    assert [forecast["prior"] for forecast in result["expected"].values()] == [0.04, 0.04]
    assert get_current_model()["detectors"] == ["linear"]
    medspark.train(workspace, labels=engines, add=True, settings={"prior": "auto"})
    assert 0.1 < get_current_model()["prior"] < 0.4  # 9 of the 42 videos have each event


def test_add_keeps_both_events_when_runs_overlap(corpus, workspace, tmp_path, monkeypatch):
    publish_model = train_module.publish_model

    def publish_after_other_run(*arguments, **keywords):
        monkeypatch.undo()
        medspark.train(workspace, labels=write_event_labels(corpus, tmp_path, "engine"), add=True, **LINEAR)
        return publish_model(*arguments, **keywords)

    monkeypatch.setattr(train_module, "publish_model", publish_after_other_run)
    result = medspark.train(workspace, labels=write_event_labels(corpus, tmp_path, "siren"), add=True, **LINEAR)
    assert result["events"] == ["engine", "siren"]
    assert medspark.status(workspace)["current_model"] == result["model"]


def test_lock_serialises_read_modify_write(tmp_path):
    counter = Location.parse(tmp_path / "counter.json")

    def update_counter(_):
        with acquire_lock(counter.parent):
            counter.write_json((counter.read_json() or 0) + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(update_counter, range(8)))
    assert counter.read_json() == 8
    assert [file.name for file in tmp_path.iterdir()] == ["counter.json"]
