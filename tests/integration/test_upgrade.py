"""Workspaces of 48873a7 (format 1) and 2bd0729 (format 2) open, give the same results, and need no recomputation."""

import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pytest
from integration.format_1.make import get_scores, write_corpus
from integration.format_2 import make as format_2
from support import get_index_counts

import medspark
from medspark.training.label_merging import merge_with_model_labels
from medspark.workspace.workspace import Workspace

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
FORMAT_1_RESULTS = json.loads((FORMAT_1_DIRECTORY / "results.json").read_text())
FORMAT_2_RESULTS = json.loads((format_2.FIXTURE_DIRECTORY / "results.json").read_text())


@pytest.fixture
def format_1_workspace(tmp_path):
    with tarfile.open(FORMAT_1_DIRECTORY / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "workspace"


def test_format_1_search_and_detect_give_recorded_scores(format_1_workspace, tmp_path):
    scores = get_scores(format_1_workspace, write_corpus(tmp_path))
    assert scores == {
        query: pytest.approx(expected, rel=1e-3) for query, expected in FORMAT_1_RESULTS["scores"].items()
    }


def test_export_rejects_run_id_and_resumes_after_full_export(format_1_workspace, tmp_path):
    with pytest.raises(medspark.UserError, match=r"id of a run.*Export everything once.*`last_run`"):
        medspark.export(format_1_workspace, out=tmp_path / "new.csv", since=FORMAT_1_RESULTS["last_run"])
    assert not (tmp_path / "new.csv").exists()
    result = medspark.export(format_1_workspace, out=tmp_path / "all.csv")
    assert result["rows"] == 12 * 2
    assert medspark.export(format_1_workspace, out=tmp_path / "new.csv", since=result["last_run"])["rows"] == 0


def test_format_1_workspace_is_not_decoded_or_scored_again(spark, format_1_workspace, tmp_path):
    for file in write_corpus(tmp_path):
        file.write_bytes(b"")  # decoding would now fail
    assert get_index_counts(medspark.index(tmp_path / "manifest.csv", format_1_workspace)) == (0, 12, 0)
    result = medspark.score(format_1_workspace)
    assert (result["scored"], result["unchanged"]) == (0, 12)


def test_like_requires_one_index_run_that_decodes_nothing(spark, format_1_workspace, tmp_path, caplog):
    files = write_corpus(tmp_path)
    with pytest.raises(medspark.UserError, match=r"Run `medspark index .*` once.*decodes nothing"):
        medspark.search(format_1_workspace, like=files[1])
    for file in files[2:]:
        file.write_bytes(b"")  # decoding would now fail
    assert get_index_counts(medspark.index(tmp_path / "manifest.csv", format_1_workspace)) == (0, 12, 0)
    caplog.clear()
    hits = medspark.search(format_1_workspace, like=files[1], top=4)
    assert sorted(hits["id"].to_pylist()) == ["v01", "v04", "v07", "v10"]
    assert not caplog.text


def test_format_1_occurrences_require_score_run(spark, format_1_workspace):
    event = medspark.status(format_1_workspace)["models"][0]["events"][0]
    with pytest.raises(medspark.UserError, match="medspark score"):
        medspark.search(format_1_workspace, event=event, occurrences=True)
    before = medspark.search(format_1_workspace, event=event)
    medspark.score(format_1_workspace)
    assert medspark.search(format_1_workspace, event=event) == before
    assert medspark.search(format_1_workspace, event=event, occurrences=True)["id"][0] in before["id"][:4]


def test_format_1_model_rejects_add(format_1_workspace, tmp_path):
    (tmp_path / "more.csv").write_text("path,event\na.wav,bell\n")
    with pytest.raises(medspark.UserError, match=r"without \S*add"):
        medspark.train(format_1_workspace, labels=tmp_path / "more.csv", add=True)


@pytest.fixture
def format_2_files(data, tmp_path):
    return format_2.extract_fixture(tmp_path, data / "yamnet" / "yamnet.tflite")


def test_format_2_workspace_and_model_file_give_recorded_results(format_2_files, tmp_path):
    workspace, model_file = format_2_files
    scores = format_2.get_scores(workspace, model_file, format_2.write_corpus(tmp_path))
    assert scores == {
        query: {hit: [pytest.approx(score, rel=1e-2, abs=1e-4), detected] for hit, (score, detected) in hits.items()}
        for query, hits in FORMAT_2_RESULTS["scores"].items()
    }
    assert format_2.get_reviews(workspace) == FORMAT_2_RESULTS["reviews"]
    assert medspark.export(workspace, out=tmp_path / "new.csv", since=FORMAT_2_RESULTS["last_run"])["rows"] == 0


def test_format_2_workspace_indexes_and_adds_labels_without_decoding(spark, format_2_files, tmp_path):
    workspace, _ = format_2_files
    for file in format_2.write_corpus(tmp_path):
        file.write_bytes(b"")  # decoding would now fail
    assert get_index_counts(medspark.index(tmp_path / "manifest.csv", workspace)) == (0, format_2.VIDEO_COUNT, 0)
    assert medspark.score(workspace)["scored"] == 0
    assert format_2.get_thresholds(workspace) == FORMAT_2_RESULTS["thresholds"]
    assert format_2.get_reviews(workspace) == FORMAT_2_RESULTS["reviews"]

    (tmp_path / "more.csv").write_text("id,event\nv06,hiss\nv10,hiss\nv14,hiss\n")
    result = medspark.train(workspace, labels=tmp_path / "more.csv", add=True, detectors=["linear"])
    assert result["events"] == ["beep", "hiss", "hum", "whistle"]
    labelled = json.loads((workspace / "models" / f"{result['model']}.labelled.json").read_text())
    assert labelled["positives"] == [4, 3, 4, 4]


def rewrite_index(workspace, edit_rows):
    """Commit `edit_rows(rows by id)` as the index, without the migration that `index` runs first."""
    table = workspace.index
    snapshot = table.load_snapshot(create=True)
    rows = edit_rows({row["id"]: row for row in table.to_dataset(snapshot).to_table().to_pylist()})
    new_rows = pa.Table.from_pylist([{**row, "id": video_id} for video_id, row in rows.items()], table.schema)
    table.commit_files(snapshot, table.write([new_rows]), snapshot.files)


def get_bound_label_ids(workspace, event):
    labels = merge_with_model_labels(workspace, [], [])
    bound = (label for label in labels if label.binding == "bound" and label.relation == "is")
    return sorted(label.reference.id for label in bound if label.event == event)


def test_format_2_labels_and_verdicts_follow_their_audio_after_migration(format_2_files):
    workspace = Workspace.open(format_2_files[0])
    workspace.prepare_index_update()
    assert format_2.get_reviews(format_2_files[0]) == FORMAT_2_RESULTS["reviews"]
    swapped = {"v00": "v03", "v03": "v00"}
    rewrite_index(workspace, lambda rows: {swapped.get(video_id, video_id): row for video_id, row in rows.items()})
    assert get_bound_label_ids(workspace, "hum") == ["v03", "v04", "v08", "v12"]
    assert get_bound_label_ids(workspace, "beep") == ["v00", "v07", "v11", "v15"]

    (key,) = (key for key, review in FORMAT_2_RESULTS["reviews"].items() if review["kind"] == "moment")
    undo = {"span": {"id": "v00", "start_s": 0, "end_s": 1.5}, "verdict": None}
    format_2.call_api(format_2.create_client(format_2_files[0]), "PUT", f"reviews/{key}/verdict", json=undo)
    assert get_bound_label_ids(workspace, "beep") == ["v07", "v11", "v15"]


def test_format_2_labels_of_videos_pruned_before_migration_match_no_other_audio(format_2_files):
    workspace = Workspace.open(format_2_files[0])

    def prune_rows(rows):
        rows["other"] = rows["v02"] | {"uri": "file:///other/v00.wav"}
        return {video_id: row for video_id, row in rows.items() if video_id not in ("v00", "v03")}

    rewrite_index(workspace, prune_rows)
    workspace.prepare_index_update()
    uris = {video_id: f"file:///tmp/format-2/{video_id}.wav" for video_id in ("v00", "v03")}
    rewrite_index(
        workspace, lambda rows: rows | {video_id: rows["v02"] | {"uri": uri} for video_id, uri in uris.items()}
    )
    assert get_bound_label_ids(workspace, "hum") == ["v04", "v08", "v12"]
    assert get_bound_label_ids(workspace, "beep") == ["v07", "v11", "v15"]
