"""Test training, evaluation, scoring and search on embedded Spark."""

import csv
import json
import random
import shutil

import pytest
from support import FAST_TRAINING_SETTINGS, make_sine_wave, write_wav

import medspark
from medspark.core.location import Location
from medspark.training import version
from medspark.workspace.safetensors_io import load_state

BOW = {"settings": FAST_TRAINING_SETTINGS, "detectors": ["bow"]}


@pytest.fixture
def rows(corpus):
    with open(corpus[1]) as file:
        return list(csv.DictReader(file))


@pytest.fixture
def write_labels(tmp_path):
    def write_rows(rows, columns=("path", "event", "split")):
        with open(tmp_path / "labels.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / "labels.csv"

    return write_rows


def get_fit_mtimes(workspace):
    return {path: path.stat().st_mtime_ns for path in workspace.glob("*/*.safetensors")}


def read_learned_values(workspace):
    """Return the current model's biases, and the L1 norm of each array of its fits."""
    model = json.loads((workspace / "models" / f"{medspark.status(workspace)['current_model']}.json").read_text())
    values = {f"bias {index}": bias for index, bias in enumerate(model["rankings"]["fused"]["biases"])}
    for name, fit in model["fits"].items():
        arrays, _ = load_state(Location.parse(workspace / "fits" / f"{fit}.safetensors"))
        values |= {f"{name} {key}": float(abs(array.astype(float)).sum()) for key, array in arrays.items()}
    return values


def search_top_names(workspace, event, row_count, **options):
    return [
        uri.rpartition("/")[2]
        for uri in medspark.search(workspace, event=event, top=row_count, **options)["uri"].to_pylist()
    ]


def test_run_produces_searchable_scores(spark, corpus, workspace):
    result = medspark.run(corpus[0], workspace, labels=corpus[1], **BOW)

    metrics = result["detectors"]["bow"]
    assert metrics["map"] > 2 * metrics["chance_map"]
    assert set(metrics["events"]) == {"applause", "engine", "siren"}
    assert json.loads((workspace / "metrics" / "latest.json").read_text())["detectors"] == result["detectors"]
    hits = medspark.search(workspace, event="SIREN", top=100).to_pylist()
    assert len(hits) == result["score"]["scored"] == 42
    assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
    assert all("siren" in hit["uri"] and hit["model"] == result["model"] for hit in hits[:4])
    assert medspark.search(workspace, event="siren", min_score=hits[2]["score"]).to_pylist() == hits[:3]
    with pytest.raises(medspark.UserError, match="has no event 'sirens'; it has siren"):
        medspark.search(workspace, event="sirens")
    assert spark.parallelize([1]).count() == 1  # The caller's own Spark session is still running.


def test_evaluate_reuses_fits_and_keeps_current_model(corpus, workspace, rows, write_labels):
    first = medspark.train(workspace, labels=corpus[1], **BOW)["model"]
    medspark.score(workspace)
    original_mtimes = get_fit_mtimes(workspace)
    assert medspark.evaluate(workspace, labels=write_labels(rows[::-1]), **BOW)["model"] == first
    assert get_fit_mtimes(workspace) == original_mtimes

    other = {"settings": {**FAST_TRAINING_SETTINGS, "bow.svr.divergence": "jsd"}, "detectors": ["bow"]}
    second = medspark.evaluate(workspace, labels=corpus[1], **other)["model"]
    assert medspark.status(workspace)["current_model"] == first != second
    assert [path.parent.name for path in set(get_fit_mtimes(workspace)) - set(original_mtimes)] == ["fits", "fits"]

    medspark.train(workspace, labels=corpus[1], **other)
    assert set(medspark.search(workspace, event="siren")["model"].to_pylist()) == {first}
    medspark.score(workspace)
    assert set(medspark.search(workspace, event="siren")["model"].to_pylist()) == {second}
    assert set(medspark.search(workspace, event="siren", model=first)["model"].to_pylist()) == {first}


def test_train_reuses_model_when_unlabelled_videos_are_added(corpus, workspace, tmp_path):
    first = medspark.train(workspace, labels=corpus[1], **BOW)["model"]
    medspark.index(write_wav(tmp_path / "new.wav", make_sine_wave()), workspace)
    assert medspark.train(workspace, labels=corpus[1], **BOW)["model"] == first
    assert medspark.train(workspace, labels=corpus[1], retrain=True, **BOW)["model"] != first


def test_train_is_independent_of_test_split(spark, corpus, rows, write_labels, tmp_path):
    """Changing the audio and the labels of the test videos must leave every learned value unchanged."""
    source, test_rows = shutil.copytree(corpus[0], tmp_path / "videos"), [row for row in rows if row["split"] == "test"]

    def train_in_workspace(workspace):
        medspark.index(source, workspace)
        medspark.train(workspace, labels=write_labels(rows), settings=FAST_TRAINING_SETTINGS)
        return read_learned_values(workspace)

    first = train_in_workspace(tmp_path / "first")
    for index, row in enumerate(test_rows):
        write_wav(source / row["path"], make_sine_wave(3, 200 + 90 * index))
        row["event"] = "siren"
    assert train_in_workspace(tmp_path / "second") == pytest.approx(first, rel=1e-3, abs=1e-3)


def test_front_end_is_refitted_when_trained_on_test_videos(corpus, indexed, workspace, tmp_path):
    fresh = shutil.copytree(indexed, tmp_path / "fresh")
    medspark.build_codebook(workspace, **BOW)
    exposed, clean = (
        medspark.evaluate(workspace_path, labels=corpus[1], **BOW) for workspace_path in (workspace, fresh)
    )
    assert (exposed["model"], exposed["detectors"]) == (clean["model"], clean["detectors"])
    original_mtimes = get_fit_mtimes(workspace)
    medspark.build_codebook(workspace, **BOW)
    medspark.evaluate(workspace, labels=corpus[1], **BOW)
    assert get_fit_mtimes(workspace) == original_mtimes


def test_fits_are_invalidated_only_by_declared_version(corpus, workspace, monkeypatch):
    def train_linear():
        medspark.train(workspace, labels=corpus[1], settings=FAST_TRAINING_SETTINGS, detectors=["linear"])
        return get_fit_mtimes(workspace)

    original_files = train_linear()
    assert {path.parent.name for path in original_files} == {"bases", "fits"}
    monkeypatch.setattr(medspark, "__version__", "99.0")
    assert train_linear() == original_files
    monkeypatch.setattr(version, "TRAINING_VERSION", version.TRAINING_VERSION + 1)
    assert len(train_linear()) == 2 * len(original_files)


def test_front_end_trains_only_on_research_set(corpus, workspace, rows, write_labels):
    research = write_labels([row for row in rows if row["split"] == "train"][:4], ["path"])
    medspark.build_codebook(
        workspace, settings={**FAST_TRAINING_SETTINGS, "corpus.research_set": str(research)}, detectors=["bow"]
    )
    normaliser, metadata = load_state(Location.parse(next(workspace.glob("bases/normaliser-*"))))
    assert len(metadata["research_set"]) == 4
    assert 4 * 10 <= normaliser["count"] <= 4 * 19


def test_cross_validation_beats_chance_only_with_true_labels(workspace, rows, write_labels):
    true_result = medspark.evaluate(workspace, labels=write_labels(rows, ["path", "event"]), **BOW)
    assert true_result["protocol"] == "5 folds, pooled"
    assert true_result["detectors"]["bow"]["auc"] > 0.8
    events = random.Random(0).sample([row["event"] for row in rows], len(rows))
    shuffled = write_labels(
        [{**row, "event": event} for row, event in zip(rows, events, strict=True)], ["path", "event"]
    )
    assert medspark.evaluate(workspace, labels=shuffled, **BOW)["detectors"]["bow"]["auc"] == pytest.approx(
        0.5, abs=0.17
    )


def test_run_succeeds_when_only_positives_are_labelled(corpus, workspace, rows, write_labels):
    labelled = [row for row in rows if row["event"] == "siren"][:5]
    result = medspark.run(corpus[0], workspace, labels=write_labels(labelled, ["path", "event"]), **BOW)
    assert result["detectors"]["bow"]["map"] is None  # Pseudo-negatives never count in the metrics.
    unlabelled_names = [
        name for name in search_top_names(workspace, "siren", 12) if name not in {row["path"] for row in labelled}
    ]
    assert sum("siren" in name for name in unlabelled_names) >= 2


def test_evaluate_ranks_silent_test_video_last(corpus, workspace, rows, write_labels, tmp_path):
    before = medspark.evaluate(workspace, labels=corpus[1], **BOW)["detectors"]["bow"]["events"]["siren"]
    medspark.index(write_wav(tmp_path / "mute.wav", make_sine_wave(amplitude=0)), workspace)
    result = medspark.evaluate(
        workspace, labels=write_labels([*rows, {"path": "mute", "event": "siren", "split": "test"}]), **BOW
    )
    assert result["detectors"]["bow"]["events"]["siren"]["ap"] == pytest.approx((3 * before["ap"] + 4 / 15) / 4)
    assert "1 of the 15 test examples have no audio" in result["notes"][-1]


def test_train_raises_when_there_are_no_negatives(workspace, rows, write_labels):
    with pytest.raises(medspark.UserError, match="No negative examples for 'x'"):
        medspark.train(workspace, labels=write_labels([{**row, "event": "x"} for row in rows]), **BOW)


def test_search_is_unchanged_when_workspace_is_moved(corpus, workspace, tmp_path):
    medspark.run(corpus[0], workspace, labels=corpus[1], **BOW)
    expected = search_top_names(workspace, "engine", 5)
    assert search_top_names(shutil.move(workspace, tmp_path / "elsewhere"), "engine", 5) == expected


def test_run_reaches_expected_accuracy_on_esc10(spark, data, tmp_path):
    dataset_directory, short_settings = data / "esc10", {"mil.steps": 200, "dnn.steps": 400}
    result = medspark.run(
        dataset_directory / "audio", tmp_path / "ws", labels=dataset_directory / "labels.csv", settings=short_settings
    )
    assert (result["index"]["indexed"], result["protocol"]) == (400, "5 folds, averaged")
    min_accuracies = {"fused": 0.9, "bow": 0.65, "dnn": 0.73}
    assert [name for name in min_accuracies if result["detectors"][name]["accuracy"] < min_accuracies[name]] == []
    assert result["detectors"]["bow"]["auc"] >= 0.91


def test_train_warns_about_rare_and_removed_events(corpus, workspace, rows, write_labels):
    medspark.train(workspace, labels=corpus[1], **BOW)
    misspelled_rows = [row for row in rows if row["event"] != "engine"]
    misspelled_rows[1]["event"] = "aplause"
    result = medspark.train(workspace, labels=write_labels(misspelled_rows), **BOW)
    rare_event_warning, removed_event_warning, advice_warning = result["notes"]
    assert "one or two training examples have 'aplause'" in rare_event_warning
    assert "not reliable yet for 'aplause'" in advice_warning
    assert "The previous model had 'engine'" in removed_event_warning
    with pytest.raises(medspark.UserError, match="both background and 'applause'"):
        medspark.train(workspace, labels=write_labels([*rows, {**rows[0], "event": ""}]), **BOW)
