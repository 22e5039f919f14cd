"""Index rows keep their identity across symlinks, exclusions, moves and unavailable storage."""

import shutil

import numpy as np
import pytest
from support import get_index_counts, make_sine_wave, read_index_by_file_name, write_wav

import medspark
from medspark.workspace import index_table
from medspark.workspace.workspace import Workspace

pytestmark = pytest.mark.usefixtures("spark")


def list_indexed_paths(workspace, root):
    return sorted(uri.removeprefix(f"{root.as_uri()}/") for uri in medspark.videos(workspace)["uri"].to_pylist())


def test_skipped_rows_are_removed_only_by_prune(tmp_path):
    source, workspace = tmp_path / "videos", tmp_path / "ws"
    names = ["a.wav", "b.wav", "#recycle/c.wav", "../disk/d.wav"]
    for name in names:
        write_wav(source / name, make_sine_wave(0.1, amplitude=0))
    (source / "old").symlink_to(tmp_path / "disk")
    medspark.index([source / name for name in names[:3]], workspace)
    assert medspark.index(source, workspace)["indexed"] == 1
    (source / "new").symlink_to(tmp_path / "disk")
    (source / "link.wav").symlink_to(tmp_path / "disk/d.wav")

    result = medspark.index(source, workspace, exclude="b.*")

    assert get_index_counts(result) == (0, 2, 0)
    assert result["skipped"] == {"recycle_bin": 1, "snapshot": 0, "proxy": 0, "symlink": 2, "excluded": 1}
    assert result["notes"] == ["2 indexed videos are now skipped or excluded; prune=True removes them."]
    assert list_indexed_paths(workspace, source) == ["%23recycle/c.wav", "a.wav", "b.wav", "old/d.wav"]
    assert medspark.index(source, workspace, exclude=["b.*"], prune=True)["pruned"] == 2
    assert list_indexed_paths(workspace, source) == ["a.wav", "old/d.wav"]


def test_moved_from_reindexes_different_audio_of_same_size(tmp_path):
    old_directory, new_directory, workspace = tmp_path / "old", tmp_path / "new", tmp_path / "ws"
    for name in ("copied.wav", "moved.wav", "replaced.wav"):
        write_wav(old_directory / name, make_sine_wave(3))
    medspark.index(old_directory, workspace)
    rows_before = read_index_by_file_name(workspace)
    shutil.copytree(old_directory, new_directory, copy_function=shutil.copy)
    (old_directory / "moved.wav").unlink()
    write_wav(
        new_directory / "replaced.wav", np.concatenate([make_sine_wave(2.5), make_sine_wave(0.5, frequency_hz=2000)])
    )

    result = medspark.index(new_directory, workspace, moved_from=old_directory)

    assert (*get_index_counts(result), result["moved"]) == (1, 2, 0, 2)
    rows_after = read_index_by_file_name(workspace)
    assert {row["uri"] for row in rows_after.values()} == {(new_directory / name).as_uri() for name in rows_before}
    assert [name for name in sorted(rows_after) if rows_after[name]["segments"] != rows_before[name]["segments"]] == [
        "replaced.wav"
    ]


def test_redecode_keeps_rows_while_storage_is_unavailable(tmp_path):
    manifest, workspace = tmp_path / "list.csv", tmp_path / "ws"
    write_wav(tmp_path / "disk/a.wav", make_sine_wave())
    manifest.write_text("path,size,modified\ndisk/a.wav,1,1\n")
    medspark.index(manifest, workspace)
    table = Workspace.open(workspace).index
    snapshot = table.load_snapshot()
    (rows,) = table.read(snapshot.files[0])
    old_revisions = [[revision.removesuffix(index_table.DECODER_SUFFIX) for revision in rows["revision"].to_pylist()]]
    table.commit_files(snapshot, table.write([rows.set_column(2, "revision", old_revisions)]), snapshot.files)
    rows_before = read_index_by_file_name(workspace)
    shutil.rmtree(tmp_path / "disk")

    result = medspark.index(manifest, workspace, redecode=True)

    assert read_index_by_file_name(workspace) == rows_before
    assert get_index_counts(result) == (0, 1, 0)
    assert "could not be decoded again" in result["notes"][0]
