"""medspark inside a caller's PySpark job: DataFrames in and out, and the example job."""

import runpy
import shutil

import pyarrow.parquet as pq
import pytest
from pyspark.sql import SparkSession
from support import FAST_TRAINING_SETTINGS, ROOT, get_index_counts

import medspark
from medspark.inputs.labels.reading import read_labels

JOB = runpy.run_path(ROOT / "examples" / "detections_job.py")
SORT_COLUMNS = ("id", "event", "start_s")


@pytest.fixture(scope="module")
def session(spark):
    session = SparkSession(spark)
    session.conf.set("spark.sql.shuffle.partitions", "2")
    return session


@pytest.fixture(scope="module")
def uploads(session, corpus, tmp_path_factory):
    """A caller's table, in which a third of the videos have no label and one has no file."""
    directory = shutil.copytree(corpus[0], tmp_path_factory.mktemp("job") / "up loads #1")
    rows = [
        (f"u{index}", str(path), path.name.partition("-")[0] if index % 3 else None, f"owner of {path.name}")
        for index, path in enumerate(sorted(directory.iterdir()))
    ]
    rows.append(("lost", str(directory / "lost.mp4"), None, "nobody"))
    return session.createDataFrame(rows, "upload_id string, path string, event string, `the.owner` string")


@pytest.fixture(scope="module")
def job(session, uploads, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("job") / "ws"
    settings = {**FAST_TRAINING_SETTINGS, "prior": 0.2}  # each event is in a fifth of these videos
    hits = JOB["detect_with_workspace"](session, uploads, workspace, settings=settings, detectors=["mil"])
    return workspace, JOB["join_uploads"](uploads, hits).collect()


def sort_rows(rows):
    return sorted(rows, key=lambda row: [row[name] for name in SORT_COLUMNS])


def test_example_job_joins_detections_to_caller_columns(job):
    workspace, rows = job
    expected = medspark.search(workspace, event="siren", occurrences=True, detected=True, top=999).to_pylist()
    sirens = [row for row in rows if row["heard"] == "siren"]
    assert sorted((row["upload_id"], row["score"]) for row in sirens) == sorted((h["id"], h["score"]) for h in expected)
    assert all(row["the.owner"] == f"owner of {row['path'].rpartition('/')[2]}" for row in rows)
    assert any(row["event"] is None and "/siren-" in row["path"] for row in sirens)
    assert not list(workspace.glob("scratch/*"))


def test_dataframes_match_export(session, job, tmp_path):
    workspace, _ = job
    for read_frame, options in ((medspark.scores_frame, {}), (medspark.occurrences_frame, {"occurrences": True})):
        medspark.export(workspace, out=tmp_path / "all.parquet", **options)
        expected = pq.read_table(tmp_path / "all.parquet").drop_columns("run").to_pylist()
        assert sort_rows(row.asDict() for row in read_frame(session, workspace).collect()) == sort_rows(expected)
    empty_frame = medspark.scores_frame(session, workspace, event="SIREN", min_score=1)
    assert (empty_frame.columns, empty_frame.collect()) == (list(expected[0]), [])


def test_scores_frame_rejects_spark_connect(session, job, monkeypatch):
    monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    with pytest.raises(medspark.UserError, match="Spark Connect"):
        medspark.scores_frame(session, job[0])


def test_loaded_model_in_map_in_arrow_matches_workspace_detections(session, uploads, job, tmp_path):
    pytest.importorskip("pandas", reason="PySpark's mapInArrow needs pandas")
    workspace, expected = job
    medspark.save_model(workspace, tmp_path / "model.medspark")
    hits = JOB["detect_with_model_file"](session, uploads.where("upload_id != 'lost'"), tmp_path / "model.medspark")
    rows = JOB["join_uploads"](uploads, hits).collect()
    with pytest.raises(Exception, match=r"lost\.mp4: no such"):
        JOB["detect_with_model_file"](
            session, uploads.where("upload_id = 'lost'"), tmp_path / "model.medspark"
        ).collect()
    actual_scores, expected_scores = (
        {(r["upload_id"], r["heard"], r["start_s"]): r["score"] for r in result_rows}
        for result_rows in (rows, expected)
    )
    assert actual_scores == pytest.approx(expected_scores)


def test_partitioned_parquet_directory_is_read_as_manifest_and_labels(uploads, job, tmp_path):
    workspace = shutil.copytree(job[0], tmp_path / "ws")
    table = uploads.withColumnRenamed("upload_id", "id").where("id != 'lost'")
    table.write.partitionBy("event").parquet(str(tmp_path / "table"))
    assert get_index_counts(medspark.index(tmp_path / "table", workspace)) == (0, 42, 0)
    directory_labels, frame_labels = (
        {(row.id, row.event) for row in read_labels(t)} for t in (tmp_path / "table", table)
    )
    assert (directory_labels, len(frame_labels)) == (frame_labels, 42)

    pruned = medspark.index(table.where("id != 'u0'"), workspace, prune=True)
    assert (pruned["pruned"], pruned["unchanged"]) == (2, 41)
    with pytest.raises(medspark.UserError, match="has no videos"):
        medspark.index(table.limit(0), workspace, prune=True)


def test_index_accepts_binary_file_listing(session, uploads, tmp_path):
    directory = uploads.first()["path"].rpartition("/")[0]
    files = session.read.format("binaryFile").option("pathGlobFilter", "siren-01*").load(directory)
    listing = files.selectExpr("path", "length as size", "modificationTime as modified")
    assert get_index_counts(medspark.index(listing, tmp_path / "ws")) == (2, 0, 0)


def test_read_labels_rejects_oversized_dataframe_without_collecting(session):
    with pytest.raises(medspark.UserError, match="more than 2,000,000 rows"):
        read_labels(session.range(0, 10**12, 1, 1).selectExpr("id", "'dog' as event"))
