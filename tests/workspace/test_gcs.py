"""Sources and workspaces on gs://, through the real clients, against a mock of the service on loopback."""

import io
import threading
import zipfile
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mock_stores import serve_store
from support import extract_features, get_index_counts, make_sine_wave, write_media, write_wav

import medspark
from medspark.core import object_stores
from medspark.core.location import Location
from medspark.workspace.table import ConflictError
from medspark.workspace.workspace import Workspace

BUCKET = Location.parse("gs://bucket")


@pytest.fixture
def gcs(monkeypatch):
    with serve_store("gs", monkeypatch) as server:
        yield server


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.flac", "flac"), ("a.ts", "mp2")])
def test_gcs_media_decodes_like_local_file(gcs, tmp_path, name, codec):
    path = write_media(tmp_path / name, make_sine_wave(), codec=codec)
    gcs.put_object(name, path.read_bytes())
    decode_result = extract_features(f"gs://bucket/{name}")
    assert decode_result.status == "ok"
    np.testing.assert_array_equal(decode_result.result.segments, extract_features(path).result.segments)
    assert sum("alt=media" in line for line in gcs.list_requests()) == 1


def test_decode_failure_is_transient_when_download_is_forbidden(gcs):
    gcs.put_object("a.wav", b"content")
    gcs.put_object("empty.wav", b"")
    assert extract_features("gs://bucket/empty.wav").reason == "the file is empty"
    gcs.reject_requests(403, "alt=media")
    decode_result = extract_features("gs://bucket/a.wav")
    assert (decode_result.status, decode_result.is_transient) == ("failed", True)


def test_zip_archive_opens(gcs):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("member", "text")
    (BUCKET / "a.zip").write(content.getvalue())
    with (BUCKET / "a.zip").open() as file, zipfile.ZipFile(file) as archive:
        assert archive.read("member") == b"text"


@given(st.sets(st.from_regex(r"([ab] ?/){0,3}(x\.wav|é#%\.wav)?", fullmatch=True).filter(bool), max_size=12))
def test_list_directory_includes_directories_with_and_without_markers(gcs, names):
    gcs.clear_objects()
    for name in ["in-other/x.wav", *(f"in/{name}" for name in names)]:
        gcs.put_object(name, b"")
    expected = {(name.partition("/")[0], "/" not in name) for name in names}
    assert sorted((child.base_name, child.is_file) for child in (BUCKET / "in").list_directory()) == sorted(expected)
    assert {child.path for child in BUCKET.list_directory()} == {"bucket/in-other", *(["bucket/in"] if names else [])}


@pytest.mark.parametrize("names", [[], ["d/a", "d/e/b"], ["d/"], ["d/", "d/e/", "d/e/b"]])
def test_delete_recursively_deletes_only_target_directory(gcs, names):
    for name in ["d-other/a", *names]:
        gcs.put_object(name, b"")
    (BUCKET / "d").delete_recursively()
    assert gcs.list_objects() == ["d-other/a"]


def test_delete_recursively_raises_when_deletion_is_forbidden(gcs):
    gcs.put_object("d/a", b"")
    gcs.reject_requests(403, "^DELETE")
    with pytest.raises(OSError, match="Forbidden"):
        (BUCKET / "d").delete_recursively()


def test_gcs_retries_stop_at_timeout(gcs, monkeypatch):
    assert BUCKET.filesystem.__reduce__()[1][0]["retry_time_limit"] == timedelta(seconds=20)
    object_stores.open_store.cache_clear()
    monkeypatch.setattr(object_stores, "_GCS_RETRY_TIMEOUT", timedelta(seconds=1))
    gcs.reject_requests(503)
    recovery_timer = threading.Timer(15, gcs.reject_requests, [None])
    recovery_timer.start()  # Without a timeout, the call then succeeds and the test fails.
    try:
        with pytest.raises(OSError, match="Service Unavailable"):
            (BUCKET / "a").get_file_info()
    finally:
        recovery_timer.cancel()


def test_index_and_compact_support_gcs_source_and_workspace(spark, monkeypatch, tmp_path):
    names, workspace = ["a.wav", "day 1/b.wav", "day 2/é#%/c.wav"], "gs://bucket/my workspace"
    with serve_store("gs", monkeypatch, spark) as gcs:
        for index, name in enumerate(names):
            gcs.put_object(
                f"in/{name}", write_wav(tmp_path / "a.wav", make_sine_wave(4, 300 * (index + 1))).read_bytes()
            )
        assert get_index_counts(medspark.index("gs://bucket/in", workspace)) == (3, 0, 0)
        rows = medspark.videos(workspace).to_pylist()
        assert [(row["uri"], row["status"]) for row in rows] == [(f"gs://bucket/in/{name}", "ok") for name in names]

        table = Workspace.open(workspace).index
        first_snapshot, second_snapshot = table.load_snapshot(), table.load_snapshot()
        table.commit_files(first_snapshot, [], first_snapshot.files)
        with pytest.raises(ConflictError):
            table.commit_files(second_snapshot, second_snapshot.files, [])
        assert medspark.compact(workspace, keep_hours=0)["deleted"] >= len(first_snapshot.files)
        assert not table.list_directory_files()
        assert not [line for line in gcs.list_requests() if "computeMetadata" in line]
