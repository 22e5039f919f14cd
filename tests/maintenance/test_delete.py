"""`delete-videos`, `delete-event` and `rename-event`, on a workspace that has every kind of file."""

import csv
import shutil

import pyarrow.parquet as pq
import pytest
from integration.format_2.make import call_api, create_client
from support import FAST_TRAINING_SETTINGS

import medspark
from medspark.cli.group import cli

OPTIONS = {"detectors": ["linear"], "settings": {**FAST_TRAINING_SETTINGS, "report.cases": 5}}


def list_mentions(workspace, text):
    """Return the workspace's files that have `text` in their name or content, with Parquet files decompressed."""
    return sorted(
        str(file.relative_to(workspace))
        for file in workspace.rglob("*")
        if file.is_file()
        and text in f"{file.name} {pq.read_table(file).to_pylist() if file.suffix == '.parquet' else file.read_bytes()}"
    )


def get_scores(workspace, event, **keywords):
    hits = medspark.search(workspace, event=event, top=1000, **keywords).to_pylist()
    return {(hit["id"], hit["start_s"]): (hit["score"], hit["detected"]) for hit in hits}


def read_rows(file):
    with open(file) as stream:
        return list(csv.DictReader(stream))


@pytest.fixture(scope="module")
def template_directory(spark, corpus, tmp_path_factory):
    """Videos with manifest ids, a dropped and a current model, a report, a verdict and a search by example."""
    directory = tmp_path_factory.mktemp("delete")
    source = shutil.copytree(corpus[0], directory / "videos")
    rows = [f"videos/{file.name},id-{file.stem[-3:]}" for file in sorted(source.iterdir())]
    (directory / "manifest.csv").write_text("\n".join(["path,id", *rows]))
    labels, workspace = shutil.copy(corpus[1], directory), directory / "ws"
    medspark.run(directory / "manifest.csv", workspace, labels=labels, **OPTIONS)
    medspark.train(workspace, labels=labels, detectors=["linear"], settings={"prior": 0.2})
    medspark.score(workspace)
    medspark.compact(workspace, keep_models=1)
    client, span = create_client(workspace), {"id": "id-019", "start_s": 0, "end_s": 3}
    key = call_api(client, "POST", "moments", json=span)["key"]
    call_api(client, "PUT", f"reviews/{key}/verdict", json={"span": span, "verdict": "yes"})
    return directory


@pytest.fixture
def trained_workspace(template_directory, tmp_path):
    return shutil.copytree(template_directory / "ws", tmp_path / "ws")


def test_delete_videos_leaves_only_ids_for_feed(template_directory, trained_workspace, tmp_path):
    names = ["siren-018", "siren-019"]  # a test video, and a training video with a verdict
    assert {path.partition("/")[0] for path in list_mentions(trained_workspace, names[0])} >= {
        "index",
        "metrics",
        "models",
    }
    cursor = medspark.export(trained_workspace, out=tmp_path / "all.csv", detected=True)["last_run"]
    exported = {(row["id"], row["event"]) for row in read_rows(tmp_path / "all.csv")}
    scores = get_scores(trained_workspace, "siren")

    result = medspark.delete_videos([template_directory / "videos" / "siren-018.mp4", "id-019"], trained_workspace)

    assert [(video["id"], video["still_in_source"]) for video in result["videos"]] == [
        ("id-018", True),
        ("id-019", True),
    ]
    assert result["rows"] == dict.fromkeys(("index", "moments", "scores", "occurrences"), 2)
    assert (result["verdicts"], result["searches"], len(result["reports"])) == (1, 1, 2)
    assert "The source still has this file" in "\n".join(cli.commands["delete-videos"].format_result(result))
    assert [list_mentions(trained_workspace, name) for name in names] == [[], []]
    assert all(
        "_history/" in path for video_id in ("id-018", "id-019") for path in list_mentions(trained_workspace, video_id)
    )
    assert get_scores(trained_workspace, "siren") == {
        key: value for key, value in scores.items() if key[0] not in ("id-018", "id-019")
    }
    medspark.export(trained_workspace, out=tmp_path / "changes.csv", detected=True, since=cursor)
    retracted = {(row["id"], row["event"]) for row in read_rows(tmp_path / "changes.csv") if not row["score"]}
    assert retracted == {pair for pair in exported if pair[0] in ("id-018", "id-019")} != set()
    medspark.compact(trained_workspace, keep_hours=0, keep_days=0)
    assert list_mentions(trained_workspace, "id-018") == list_mentions(trained_workspace, "id-019") == []
    (tmp_path / "more.csv").write_text("id,event\nid-030,siren\n")
    assert medspark.train(trained_workspace, labels=tmp_path / "more.csv", add=True)["events"] == [
        "applause",
        "engine",
        "siren",
    ]


def test_delete_videos_finds_pruned_video_and_rejects_unknown_name(template_directory, trained_workspace):
    manifest = template_directory / "manifest.csv"
    original = manifest.read_text()
    manifest.write_text("\n".join(line for line in original.splitlines() if "siren-021" not in line))
    try:
        assert medspark.index(manifest, trained_workspace, prune=True)["pruned"] == 1
    finally:
        manifest.write_text(original)
    medspark.compact(trained_workspace, keep_hours=0, keep_days=0, keep_models=1)
    assert list_mentions(trained_workspace, "siren-021")
    with pytest.raises(medspark.UserError, match=r"no record of 'siren-022.mp4'.*Videos deleted: 1"):
        medspark.delete_videos(["id-021", "siren-022.mp4"], trained_workspace)
    assert list_mentions(trained_workspace, "siren-021") == list_mentions(trained_workspace, "id-021") == []
    assert medspark.status(trained_workspace)["videos"] == 41


def test_event_edits_keep_other_scores_and_reach_feed(template_directory, trained_workspace, tmp_path):
    cursor = medspark.export(trained_workspace, out=tmp_path / "all.csv", detected=True)["last_run"]
    scores, occurrences = (
        get_scores(trained_workspace, "siren"),
        get_scores(trained_workspace, "siren", occurrences=True),
    )
    with pytest.raises(medspark.UserError, match="already has an event 'Engine'"):
        medspark.rename_event("siren", "Engine", trained_workspace)

    assert medspark.delete_event("APPLAUSE", trained_workspace)["labels"] > 0
    medspark.rename_event("siren", "alarm", trained_workspace)

    assert medspark.status(trained_workspace)["models"][-1]["events"] == ["engine", "alarm"]
    assert (get_scores(trained_workspace, "alarm"), get_scores(trained_workspace, "alarm", occurrences=True)) == (
        scores,
        occurrences,
    )
    assert medspark.score(trained_workspace)["scored"] == 0
    medspark.save_model(trained_workspace, tmp_path / "events.medspark")
    (hit,) = (
        medspark.load_model(tmp_path / "events.medspark")
        .detect(template_directory / "videos" / "siren-020.mp4", event="alarm")
        .to_pylist()
    )
    assert hit["score"] == pytest.approx(
        next(value[0] for key, value in scores.items() if key[0] == "id-020"), rel=1e-3
    )
    medspark.export(trained_workspace, out=tmp_path / "changes.csv", detected=True, since=cursor)
    changes = {(row["event"], bool(row["score"])) for row in read_rows(tmp_path / "changes.csv")}
    assert changes == {("applause", False), ("siren", False), ("alarm", True), ("engine", True)}
    (tmp_path / "more.csv").write_text("id,event\nid-031,engine\n")
    assert medspark.train(trained_workspace, labels=tmp_path / "more.csv", add=True)["events"] == ["alarm", "engine"]
    for event in ("alarm", "engine"):
        result = medspark.delete_event(event, trained_workspace)
    assert result["model"] is None
    with pytest.raises(medspark.UserError, match="no model yet"):
        medspark.score(trained_workspace)
