"""Corrupt fits, front ends, result tables and model files."""

import json
import re
import shutil
import tracemalloc
import zipfile
from functools import reduce
from operator import getitem

import numpy as np
import pytest

import medspark
from medspark.workspace.safetensors_io import decode_state, encode_state

OPTIONS = {"detectors": ["linear"], "settings": {"corpus.folds": 2}}


@pytest.fixture(scope="module")
def intact_workspace(corpus, indexed, tmp_path_factory):
    workspace = shutil.copytree(indexed, tmp_path_factory.mktemp("corruption") / "ws")
    medspark.train(workspace, labels=corpus[1], **OPTIONS)
    medspark.score(workspace)
    return workspace


@pytest.fixture
def workspace(intact_workspace, tmp_path):
    return shutil.copytree(intact_workspace, tmp_path / "ws")


def search_sirens(workspace, **options):
    return medspark.search(workspace, event="siren", top=999, **options).drop_columns("model")


def write_zero_bytes(path, *, in_header=False):
    content = bytearray(path.read_bytes())
    offset = 0 if in_header else len(content) // 2
    content[offset : offset + 512] = bytes(512)
    path.write_bytes(content)


@pytest.mark.parametrize("in_header", [False, True])
def test_train_replaces_corrupt_state(corpus, workspace, tmp_path, in_header):
    expected, model_id = search_sirens(workspace), medspark.status(workspace)["current_model"]
    (fit,) = (path for path in workspace.glob("fits/*") if ".folds" not in path.name)
    for path in (fit, *workspace.glob("bases/*")):
        write_zero_bytes(path, in_header=in_header)
    for read_fit in (
        lambda: medspark.detect(corpus[0] / "siren-020.mp4", workspace),
        lambda: medspark.score(workspace),
        lambda: medspark.save_model(workspace, tmp_path / "model"),
    ):
        with pytest.raises(medspark.MedsparkError, match=re.escape(f"{fit} is damaged")):
            read_fit()
    new_id = medspark.train(workspace, labels=corpus[1], **OPTIONS)["model"]
    # Without the header's checksum, nothing proves that the new fit equals the one that the scores came from.
    assert (new_id != model_id, medspark.score(workspace)["scored"]) == (in_header, 42 * in_header)
    assert search_sirens(workspace) == expected
    assert medspark.train(workspace, labels=corpus[1], **OPTIONS)["model"] == new_id


TABLE_CORRUPTIONS = {
    "log deleted": lambda table: shutil.rmtree(table / "_delta_log"),
    "log corrupted": lambda table: max(table.glob("_delta_log/*.json")).write_bytes(b"{not json"),
    "commit deleted": lambda table: max(table.glob("_delta_log/*.json")).unlink(),
    "file deleted": lambda table: min(table.glob("*.parquet")).unlink(),
    "file truncated": lambda table: min(table.glob("*.parquet")).write_bytes(b"PAR1"),
    "directory deleted": shutil.rmtree,
}


@pytest.mark.parametrize(
    ("corruption", "table_type"), list(zip(TABLE_CORRUPTIONS, ["scores", "occurrences"] * 3, strict=True))
)
def test_score_rebuilds_corrupt_table(workspace, tmp_path, corruption, table_type):
    is_occurrences, (table,) = table_type == "occurrences", workspace.glob(f"{table_type}/*")

    def export_feed(occurrences, **options):
        return medspark.export(workspace, out=tmp_path / "feed.csv", occurrences=occurrences, **options)

    expected = search_sirens(workspace, occurrences=is_occurrences)
    corrupt_feed, intact_feed = export_feed(is_occurrences), export_feed(not is_occurrences)
    TABLE_CORRUPTIONS[corruption](table)
    for read_table in (
        lambda: search_sirens(workspace, occurrences=is_occurrences),
        lambda: export_feed(is_occurrences),
    ):
        with pytest.raises(medspark.MedsparkError, match=f"{re.escape(str(table))}.*medspark score"):
            read_table()
    if corruption == "file deleted":
        assert "is not compacted" in medspark.compact(workspace)["notes"][0]
    medspark.score(workspace)
    assert search_sirens(workspace, occurrences=is_occurrences) == expected
    assert export_feed(not is_occurrences, since=intact_feed["last_run"])["rows"] == intact_feed["rows"]
    with pytest.raises(medspark.UserError, match="Export everything"):
        export_feed(is_occurrences, since=corrupt_feed["last_run"])


@pytest.fixture(scope="module")
def members(intact_workspace):
    """The members of a valid model file, by name."""
    medspark.save_model(intact_workspace, path := intact_workspace.parent / "model")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_archive(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        ("model.events", ["siren"]),
        ("model.events", [1, 2, 3]),
        ("model.prior", 1),
        ("model.window_s", "long"),
        ("model.encoder", "yamnet"),
        ("model.settings", {}),
        ("model.settings.linear.width", -1),
        ("model.rankings", {}),
        ("model.rankings.linear.weights", {"bow": 1.0}),
        ("model.rankings.linear.biases", [0.0, float("nan"), 0.0]),
        ("model.rankings.linear.thresholds", [0.5]),
        ("model.rankings.linear.thresholds", [0.5, 0.5, 1.0]),
    ],
    ids=str,
)
def test_load_model_validates_record(members, tmp_path, key_path, value):
    record, (*parents, key) = json.loads(members["model.json"]), key_path.split(".")
    reduce(getitem, parents, record)[key] = value
    path = write_archive(tmp_path / "model", members | {"model.json": json.dumps(record)})
    with pytest.raises(medspark.UserError, match=re.escape(f"{path} is damaged")):
        medspark.load_model(path)


def test_detect_rejects_fit_with_wrong_shapes(corpus, members, tmp_path):
    arrays, _ = decode_state(members["fits/linear.safetensors"])
    arrays = {name: np.zeros(5) if name.startswith("model.") else array for name, array in arrays.items()}
    path = write_archive(tmp_path / "model", members | {"fits/linear.safetensors": encode_state(arrays)})
    with pytest.raises(medspark.UserError, match=re.escape(f"{path} is damaged")):
        medspark.detect(corpus[0] / "siren-020.mp4", model=path)


@pytest.mark.parametrize("member", ["model.json", "fits/linear.safetensors"])
@pytest.mark.parametrize("understates_size", [False, True])
def test_load_model_bounds_memory(members, tmp_path, member, understates_size):
    path = tmp_path / "model"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in (members | {member: bytes(32 << 20)}).items():
            archive.writestr(name, content)
        if understates_size:
            archive.getinfo(member).file_size = 1000
    load_model = medspark.load_model
    tracemalloc.start()
    try:
        with pytest.raises(medspark.UserError, match="is damaged"):
            load_model(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_load_model_accepts_deflated_archive(members, tmp_path):
    path = write_archive(tmp_path / "model", members, zipfile.ZIP_DEFLATED)
    assert medspark.load_model(path).events == ["applause", "engine", "siren"]
