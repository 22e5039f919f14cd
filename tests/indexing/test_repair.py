"""Readers report corruption of the moment index or the embeddings, and `index` rebuilds them."""

import re
import shutil

import pytest
from support import make_sine_wave, write_wav

import medspark
from medspark.core.errors import MedsparkError
from medspark.core.location import Location
from medspark.retrieval.moment_index import open_moments
from medspark.workspace.embeddings import open_embeddings_table
from medspark.workspace.moments_table import load_projection
from medspark.workspace.workspace import Workspace


def clear_middle_bytes(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 64] = bytes(len(content[middle : middle + 64]))
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:20])


def delete_path(path):
    Location.parse(path).delete_recursively()


def read_moments(workspace):
    load_projection.cache_clear()
    moments = open_moments(Workspace.open(workspace))
    rows = [row for file in moments.files for batch in moments.table.read(file) for row in batch.to_pylist()]
    return rows, {name: array.tobytes() for name, array in moments.projection.to_arrays().items()}


def read_embeddings(workspace):
    table = open_embeddings_table(Workspace.open(workspace), "yamnet")
    return [row for file in table.load_snapshot().files for rows in table.read(file) for row in rows.to_pylist()]


@pytest.fixture(scope="module")
def intact_workspace(spark, tmp_path_factory):
    root = tmp_path_factory.mktemp("repair")
    medspark.index(
        write_wav(root / "a.wav", make_sine_wave(5) * make_sine_wave(5, frequency_hz=3, amplitude=1)), root / "ws"
    )
    return root / "ws"


@pytest.mark.parametrize(
    ("pattern", "corrupt_path"),
    [
        ("*/_delta_log", delete_path),
        ("*/_delta_log/*0.json", delete_path),
        ("*/_delta_log/*1.json", delete_path),
        ("*/_delta_log/*1.json", truncate_file),
        ("*/*.parquet", delete_path),
        ("*/*.parquet", clear_middle_bytes),
        ("*/*.parquet", truncate_file),
        ("*/_projection.safetensors", clear_middle_bytes),
        ("*/_projection.safetensors", delete_path),
        ("current.json", truncate_file),
    ],
)
def test_search_names_damaged_moments(intact_workspace, tmp_path, pattern, corrupt_path):
    workspace = shutil.copytree(intact_workspace, tmp_path / "ws")
    (path,) = (workspace / "moments").glob(pattern)
    corrupt_path(path)
    expected_path = path.parent.parent if path.parent.name == "_delta_log" else path
    with pytest.raises(MedsparkError, match=f"{re.escape(str(expected_path))}.*medspark index"):
        read_moments(workspace)


@pytest.mark.parametrize(
    ("pattern", "corrupt_path"),
    [("*/_delta_log", delete_path), ("*/*.parquet", truncate_file), ("*/_projection.safetensors", clear_middle_bytes)],
)
def test_index_rebuilds_damaged_moments(intact_workspace, tmp_path, pattern, corrupt_path):
    workspace = shutil.copytree(intact_workspace, tmp_path / "ws")
    corrupt_path(*(workspace / "moments").glob(pattern))
    assert medspark.index(intact_workspace.parent / "a.wav", workspace)["indexed"] == 0
    assert read_moments(workspace) == read_moments(intact_workspace)


def test_index_rebuilds_damaged_embeddings(intact_workspace, data, tmp_path):
    source, workspace = intact_workspace.parent / "a.wav", shutil.copytree(intact_workspace, tmp_path / "ws")
    medspark.index(source, workspace, encoder=data / "yamnet/yamnet.tflite")
    expected = read_embeddings(workspace)
    (path,) = workspace.glob("embeddings/*/*.parquet")
    truncate_file(path)
    truncate_file(path.with_name("_encoder.json"))
    with pytest.raises(MedsparkError, match=f"{re.escape(str(path))} is damaged"):
        read_embeddings(workspace)
    assert medspark.index(source, workspace)["embedded"] == 1
    assert read_embeddings(workspace) == expected
