"""Test user workflows on a trained workspace: search, detect, review, add an event, and export for NIST."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from support import FAST_TRAINING_SETTINGS, assert_succeeded, make_sine_wave, run_cli, write_wav

import medspark


def get_file_name(hit):
    return hit["uri"].rpartition("/")[2]


def read_csv_rows(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


@pytest.fixture(scope="module")
def labels(corpus, tmp_path_factory):
    """The corpus's labels, without the engines and the last siren."""
    lines = corpus[1].read_text().splitlines()
    path = tmp_path_factory.mktemp("labels") / "labels.csv"
    path.write_text("\n".join(line for line in lines if "engine" not in line and "siren-026" not in line))
    return path


@pytest.fixture(scope="module")
def trained(corpus, indexed, labels, tmp_path_factory):
    workspace = shutil.copytree(indexed, tmp_path_factory.mktemp("trained") / "ws")
    medspark.run(corpus[0], workspace, labels=labels, settings={**FAST_TRAINING_SETTINGS, "corpus.background": 0})
    return workspace


def test_search_defaults_to_fused_ranking_with_times_and_detected_flag(trained):
    (model,) = medspark.status(trained)["models"]
    assert model["detectors"] == ["fused", "bow", "dnn", "linear", "mil"]
    hits = medspark.search(trained, event="siren", top=99)
    assert hits == medspark.search(trained, event="siren", top=99, detectors=["fused"])
    durations_s = {row["id"]: row["duration_s"] for row in medspark.videos(trained).to_pylist()}
    for hit in hits.to_pylist():
        assert 0 <= hit["score"] <= 1
        assert 0 <= hit["start_s"] < hit["end_s"] <= durations_s[hit["id"]] + 0.01
        assert hit["detected"] == (hit["score"] >= model["thresholds"]["fused"]["siren"])
    assert all("siren" in hit["uri"] for hit in hits.to_pylist()[:9])
    assert medspark.scores_table(trained).count_rows() == 42
    metrics = medspark.metrics_table(trained).to_pylist()
    assert [(row["detector"], row["event"]) for row in metrics[:2]] == [("fused", "applause"), ("fused", "siren")]


def test_detect_matches_stored_scores(corpus, trained, tmp_path, caplog):
    files = [shutil.copy(corpus[0] / name, tmp_path) for name in ("siren-018.mp4", "background-030.mp4")]
    silent = write_wav(tmp_path / "silent.wav", make_sine_wave(amplitude=0))
    hits = medspark.detect([*files, silent, corpus[1]], trained).to_pylist()
    assert "silent.wav has no scores: it is silent" in caplog.text
    assert (len(hits), get_file_name(hits[0]), hits[0]["event"]) == (4, "siren-018.mp4", "siren")
    for hit in hits:
        stored = {get_file_name(row): row for row in medspark.search(trained, event=hit["event"], top=99).to_pylist()}
        expected = {**stored[get_file_name(hit)], "id": hit["id"], "uri": hit["uri"]}
        assert hit == {**expected, "score": pytest.approx(expected["score"], rel=1e-4)}
    with pytest.raises(medspark.UserError, match="has no scores"):
        medspark.detect(silent, trained)


def test_review_csv_verdicts_become_labels(trained, labels, tmp_path):
    workspace, review = shutil.copytree(trained, tmp_path / "ws"), tmp_path / "review.csv"
    review.write_text(assert_succeeded(run_cli("search", "-w", workspace, "--event", "siren", "--unlabelled")))
    rows = read_csv_rows(review)
    assert (len(rows), get_file_name(rows[0]), {row["verdict"] for row in rows}) == (10, "siren-026.mp4", {""})
    threshold = medspark.status(workspace)["models"][0]["thresholds"]["fused"]["siren"]
    uncertain_scores = medspark.search(workspace, event="siren", uncertain=True, top=99)["score"].to_numpy()
    assert (np.diff(np.abs(np.log(uncertain_scores / (1 - uncertain_scores) * (1 - threshold) / threshold))) >= 0).all()

    with open(review, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(
            {**row, "verdict": verdict} for row, verdict in zip(rows, ["Yes", "no", "no", *[""] * 7], strict=True)
        )
    options = {"labels": [labels, review], "settings": FAST_TRAINING_SETTINGS, "detectors": ["bow"]}
    medspark.train(workspace, **options)
    medspark.score(workspace)
    unlabelled_ids = medspark.search(workspace, event="siren", unlabelled=True)["id"].to_pylist()
    assert set(unlabelled_ids) == {row["id"] for row in rows[3:]}
    # The "no" verdicts apply only to sirens.
    assert len(medspark.search(workspace, event="applause", unlabelled=True)) == 9
    evaluation = medspark.evaluate(workspace, folds=2, **options)
    assert (evaluation["protocol"][:7], evaluation["examples"]) == ("2 folds", 32)


def test_new_event_needs_no_decoding_or_pretraining(corpus, trained, labels, tmp_path):
    workspace = shutil.copytree(trained, tmp_path / "ws")
    (tmp_path / "engines.csv").write_text("path,event\n" + "".join(f"engine-{n:03}.mp4,engine\n" for n in range(9, 15)))
    before = {path: path.stat().st_mtime_ns for path in (*workspace.glob("bases/*"), *workspace.glob("index/*"))}
    hidden = corpus[0].rename(corpus[0].with_name("hidden"))
    try:
        medspark.train(workspace, labels=[labels, tmp_path / "engines.csv"], settings=FAST_TRAINING_SETTINGS)
        medspark.score(workspace)
    finally:
        hidden.rename(corpus[0])
    assert {
        path: path.stat().st_mtime_ns for path in (*workspace.glob("bases/*"), *workspace.glob("index/*"))
    } == before
    assert all("engine" in uri for uri in medspark.search(workspace, event="engine", top=5)["uri"].to_pylist())


@pytest.mark.parametrize(
    ("layout", "detection", "threshold"),
    [("plain", "sys", "sys"), ("med13", "sys", "med13.sys"), ("med14", "med14.sys", "med14.sys")],
)
def test_nist_export_has_reference_layout_and_stored_scores(data, trained, tmp_path, layout, detection, threshold):
    clips = [get_file_name(row).removesuffix(".mp4") for row in medspark.videos(trained).to_pylist()] + ["lost"]
    (tmp_path / "MED_EventDB.csv").write_text('"EventID","EventName"\n"E1","Siren"\n')
    trials = "".join(f'"{clip}.{event}","{clip}","{event}"\n' for clip in clips for event in ("E1", "applause"))
    (tmp_path / "MED_TrialIndex.csv").write_text('"TrialID","ClipID","EventID"\n' + trials)
    medspark.export(trained, out=tmp_path / "ours", trials=tmp_path / "MED_TrialIndex.csv", layout=layout)

    for output_suffix, reference_suffix in (("detection", f"{detection}.detect"), ("threshold", f"{threshold}.thresh")):
        header = (data / "nist" / f"MTest.derivSys.{reference_suffix}.csv").read_text().splitlines()[0]
        assert (tmp_path / f"ours.{output_suffix}.csv").read_text().splitlines()[0] == header
    detections = {row["TrialID"]: row for row in read_csv_rows(tmp_path / "ours.detection.csv")}
    assert (len(detections), float(detections["lost.E1"]["Score"])) == (86, 0)
    hits, siren_thresholds = (
        medspark.search(trained, event="siren", top=99).to_pylist(),
        read_csv_rows(tmp_path / "ours.threshold.csv")[0],
    )
    for rank, hit in enumerate(hits, start=1):
        row = detections[get_file_name(hit).replace("mp4", "E1")]
        assert (float(row["Score"]), int(row.get("Rank", rank))) == (hit["score"], rank)
        assert (hit["score"] >= float(siren_thresholds["DetectionThreshold"])) == hit["detected"]
    if layout == "med14":
        assert int(siren_thresholds["RankThreshold"]) == sum(hit["detected"] for hit in hits) + 1


def test_search_logs_reason_when_review_is_empty(trained, caplog):
    assert len(medspark.search(trained, event="siren", unlabelled=True, min_score=1)) == 0
    assert "nothing to review: every scored video has a label or scores too low" in caplog.text


def test_index_only_selects_labelled_videos(spark, corpus, labels, tmp_path):
    assert medspark.index(corpus[0], tmp_path / "ws", only=labels)["indexed"] == 32


def test_search_command_prints_table_json_and_csv(trained):
    arguments = ("search", "-w", trained, "--event", "siren", "--top", 3)
    hits = json.loads(assert_succeeded(run_cli(*arguments, "--json")))
    csv_rows = list(csv.DictReader(io.StringIO(assert_succeeded(run_cli(*arguments, "--csv")))))
    assert [(row["id"], float(row["score"])) for row in csv_rows] == [(hit["id"], hit["score"]) for hit in hits]
    assert [line.rpartition("/")[2] for line in assert_succeeded(run_cli(*arguments)).splitlines()[1:]] == list(
        map(get_file_name, hits)
    )
