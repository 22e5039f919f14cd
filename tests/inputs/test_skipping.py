"""Duplicates of a video, and paths that match `exclude`, are skipped and counted."""

import os
from collections import Counter

import pyarrow.fs
import pytest

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.sources.source import open_source


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")


def list_source(source, root, **options):
    batches = [batch for partition in open_source(source, **options).partitions for batch in partition()]
    paths = [Location.parse(uri).path for batch in batches for uri in batch.videos["uri"].to_pylist()]
    skipped = sum((Counter(batch.skipped) for batch in batches), Counter())
    return sorted(os.path.relpath(path, root) for path in paths), skipped


@pytest.mark.parametrize("partition_count", [1, 64])
def test_directory_skips_and_counts_duplicates(tmp_path, monkeypatch, partition_count):
    monkeypatch.setattr("medspark.inputs.sources.source._TARGET_PARTITION_COUNT", partition_count)
    expected = ["dji/DJI_0001.MP4", "recycler/a.mp4", "snapshot/a.mp4", "trip/GL010002.LRV", "trip/GX010001.MP4"]
    recycle_bins = ["#recycle", "trip/@Recycle", ".Trash-1000", "$Recycle.Bin"]
    snapshots = ["#snapshot", ".zfs", "trip/.snapshot"]
    create_files(tmp_path, *expected, "trip/GL010001.LRV", "dji/DJI_0001.LRF", ".trashed-1700000000-a.mp4")
    create_files(tmp_path, *(f"{directory}/1/{name}.mp4" for directory in recycle_bins + snapshots for name in "ab"))
    (tmp_path / "favourites").symlink_to("trip")
    (tmp_path / "best.mp4").symlink_to("trip/GX010001.MP4")
    assert list_source(tmp_path, tmp_path) == (expected, {"recycle_bin": 5, "snapshot": 3, "proxy": 2, "symlink": 2})


def test_object_store_skips_and_counts_duplicates(tmp_path, monkeypatch):
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    monkeypatch.setattr(Location, "filesystem", filesystem)
    names = ("a/GOPR0001.MP4", "a/GOPR0001.LRV", "#recycle/1/a.mp4", "#recycle/2/b.mp4", "a/raw/b.mp4")
    create_files(tmp_path / "bucket", *names)
    expected_counts = {"recycle_bin": 1, "proxy": 1, "excluded": 1}
    assert list_source("abfs://bucket@account", "bucket", exclude="raw") == (["a/GOPR0001.MP4"], expected_counts)


def test_explicit_source_is_not_skipped(tmp_path):
    create_files(tmp_path, "#recycle/a.mp4", "GOPR0001.MP4", "GOPR0001.LRV", "GOPR0002.LRV", "raw/b.mp4")
    (tmp_path / "list.csv").write_text("path\n#recycle/a.mp4\nGOPR0001.LRV\n")
    (tmp_path / "link").symlink_to("raw")
    assert list_source(tmp_path / "#recycle", tmp_path) == (["#recycle/a.mp4"], {})
    assert list_source(tmp_path / "list.csv", tmp_path) == (["#recycle/a.mp4", "GOPR0001.LRV"], {})
    assert list_source(tmp_path / "*.LRV", tmp_path) == (["GOPR0001.LRV", "GOPR0002.LRV"], {})
    assert list_source(tmp_path / "l*/*.mp4", tmp_path) == (["link/b.mp4"], {})


def test_symlink_is_kept_when_its_target_is_not_listed(tmp_path):
    create_files(tmp_path, ".git/annex/objects/key.mp4", "raw/b.mp4")
    (tmp_path / "a.mp4").symlink_to(".git/annex/objects/key.mp4")
    (tmp_path / "b.mp4").symlink_to("raw/b.mp4")
    assert list_source(tmp_path, tmp_path, exclude=["raw"]) == (["a.mp4", "b.mp4"], {"excluded": 1})


@pytest.mark.parametrize("source", ["alias", "alias/**/*", "alias/list.csv"])
@pytest.mark.parametrize(
    ("exclude", "expected"),
    [
        ("*.wav", ["a.mp4", "raw/b.mp4"]),
        (["raw/", "a.*"], ["x/d.wav"]),
        ("x/raw", ["a.mp4", "raw/b.mp4", "x/d.wav"]),
        ("**/raw/**", ["a.mp4", "x/d.wav"]),
        ("alias/raw/*", ["a.mp4", "x/d.wav", "x/raw/c.wav"]),
        ("{root}/alias/x", ["a.mp4", "raw/b.mp4"]),
        ("videos", ["a.mp4", "raw/b.mp4", "x/d.wav", "x/raw/c.wav"]),
    ],
)
def test_exclude_matches_files_and_directories(tmp_path, monkeypatch, source, exclude, expected):
    names = ("a.mp4", "raw/b.mp4", "x/raw/c.wav", "x/d.wav")
    create_files(tmp_path / "videos", *names)
    (tmp_path / "videos/list.csv").write_text("\n".join(["path", *names]))
    (tmp_path / "alias").symlink_to("videos")
    monkeypatch.chdir(tmp_path)
    exclude = exclude.format(root=tmp_path) if isinstance(exclude, str) else exclude
    assert list_source(source, tmp_path / "videos", exclude=exclude)[0] == expected


@pytest.mark.parametrize(("exclude", "message"), [("", "is empty"), (7, "must be a glob"), ("*", "has no videos")])
def test_exclude_rejects_invalid_globs(tmp_path, exclude, message):
    create_files(tmp_path, "a.mp4")
    with pytest.raises(UserError, match=message):
        open_source(tmp_path, exclude=exclude)
