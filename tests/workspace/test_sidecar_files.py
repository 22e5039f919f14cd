"""Sidecar files of long recordings, and format 1 tables, which lack the column that references them."""

import json
import os
import pickle
import tarfile
import time
from math import ceil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from integration.format_1.make import write_corpus
from support import ROOT, make_sine_wave, read_comparable_rows, write_wav

import medspark
from medspark.workspace.embeddings import EmbeddingReader, build_embeddings_row, open_embeddings_table
from medspark.workspace.index_table import read_videos
from medspark.workspace.sidecar_files import write_sidecar_file
from medspark.workspace.workspace import Workspace

RNG = np.random.default_rng(0)
ARRAYS = {"segments": RNG.random((1200, 291), np.float32), "frames": RNG.random((60_010, 21), np.float32)}


def write_row(index, video_id, arrays=ARRAYS):
    row = {"id": video_id, "status": "ok", "side_file": write_sidecar_file(index, arrays)}
    return index.write([pa.Table.from_pylist([row], index.schema)])


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    index = Workspace.open(tmp_path_factory.mktemp("side"), create=True).index
    (video,) = read_videos(index, *write_row(index, "v"), list(ARRAYS), pa.array([True]))
    return pickle.loads(pickle.dumps(video))


@given(start_s=st.floats(0, 599), duration_s=st.floats(0.6, 400))
def test_slice_time_returns_written_rows(video, start_s, duration_s):
    video_slice = video.slice_time(start_s, start_s + duration_s)
    for name, rows_per_s in (("segments", 2), ("frames", 100)):
        assert type(video_slice.arrays[name]) is np.ndarray
        expected = ARRAYS[name][int(start_s * rows_per_s) : ceil((start_s + duration_s) * rows_per_s)]
        np.testing.assert_array_equal(video_slice.arrays[name], expected)


def test_lazy_array_boundary_slices_match_numpy(video):
    for rows in (slice(None), slice(240, 240), slice(1200, None), slice(-3, None), slice(9, 2), slice(0, 5000)):
        np.testing.assert_array_equal(video.arrays["segments"][rows], ARRAYS["segments"][rows], strict=True)
    with pytest.raises(TypeError, match="consecutive rows"):
        video.arrays["frames"][:, 0]


def test_overlapping_slices_read_each_chunk_once(video, monkeypatch):
    video.slice_time(590, None)
    read_row_group, chunk_reads = pq.ParquetFile.read_row_group, []

    def record_read(file, chunk_index, names, **options):
        chunk_reads.append((chunk_index, *names))
        return read_row_group(file, chunk_index, names, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", record_read)
    assert (video.duration_s, chunk_reads) == (600.1, [])
    for start_s in range(0, 400, 50):
        video.slice_time(start_s, start_s + 70)
    assert sorted(chunk_reads) == [(chunk_index, name) for chunk_index in range(4) for name in sorted(ARRAYS)]


def test_long_embeddings_are_sliced_from_sidecar_file(tmp_path):
    workspace = Workspace.open(tmp_path, create=True)
    index, table = workspace.index, open_embeddings_table(workspace, "yamnet")
    stored = np.random.default_rng(1).integers(-128, 128, (14_401, 1024), np.int8)
    files = table.write([build_embeddings_row(table, dict.fromkeys(("id", "uri", "revision"), "v"), stored)])
    (file,) = write_row(index, "v")
    embeddings = EmbeddingReader(table=table, containing_files={file.name: files})
    (video,) = read_videos(index, file, [], pa.array([True]), embeddings.read_embeddings)
    assert (files[0].size < 5000, video.duration_s) == (True, 7200.5)
    expected = np.sqrt((stored[14_000:] + 128.0) * 0.02233)
    np.testing.assert_allclose(video.slice_time(7000, None).arrays["embeddings"], expected, rtol=1e-3)


def test_compact_deletes_only_old_unreferenced_sidecar_files(spark, tmp_path):
    index, directory = Workspace.open(tmp_path, create=True).index, tmp_path / "index"
    files = {name: write_row(index, name) for name in ("a", "b", "removed", "uncommitted", "orphan", "new orphan")}
    sidecar_paths = {
        name: directory / index.read_columns(file, ["side_file"])[0][0].as_py() for name, (file,) in files.items()
    }
    index.commit_files(index.load_snapshot(create=True), files["a"] + files["b"] + files["removed"], [])
    index.commit_files(index.load_snapshot(), [], files["removed"])
    (directory / files["orphan"][0].name).write_bytes(b"PAR1, and then the writer was killed")
    (directory / files["new orphan"][0].name).unlink()
    for name in set(sidecar_paths) - {"new orphan"}:
        os.utime(sidecar_paths[name], (time.time() - 48 * 3600,) * 2)

    assert medspark.compact(tmp_path)["merged"] == 2
    assert [name for name, sidecar_path in sidecar_paths.items() if not sidecar_path.exists()] == ["orphan"]
    medspark.compact(tmp_path, keep_hours=0)
    assert [name for name, sidecar_path in sidecar_paths.items() if sidecar_path.exists()] == ["a", "b"]
    for video in read_videos(index, *index.load_snapshot().files, ["frames"], pa.array([True, True])):
        np.testing.assert_array_equal(video.arrays["frames"], ARRAYS["frames"])


def test_format_1_workspace_supports_index_prune_and_compact(spark, tmp_path):
    with tarfile.open(ROOT / "tests" / "integration" / "format_1" / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    workspace, manifest = tmp_path / "workspace", tmp_path / "manifest.csv"
    write_corpus(tmp_path)
    before, index = read_comparable_rows(workspace), Workspace.open(workspace).index
    assert index.to_dataset().to_table(["side_file"])["side_file"].null_count == 12
    assert json.loads((workspace / "workspace.json").read_text())["format"] == 1

    medspark.index(manifest, workspace)  # Updates the rows to the files' current paths.
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:-1]))
    assert medspark.index(manifest, workspace, prune=True)["pruned"] == 1
    medspark.index(write_wav(tmp_path / "new.wav", make_sine_wave()), workspace)
    assert medspark.compact(workspace, keep_hours=0)["merged"] >= 2

    after = read_comparable_rows(workspace)
    assert (len(after), after.pop("new.wav")[2]) == (12, "ok")
    assert after == {name: before[name] for name in after}
    assert "side_file" in [field.name for field in index.load_snapshot().handle.schema().fields]
    assert json.loads((workspace / "workspace.json").read_text())["format"] == 3
