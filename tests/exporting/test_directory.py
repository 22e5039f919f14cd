"""Repeated exports into one directory, and clips of files that changed."""

import csv
import os

import pytest
from result_tables import publish_results
from support import make_sine_wave, write_wav

import medspark


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.startswith(".")}


def export_clips(workspace, directory, **options):
    """Return whether each (id, event) in `clips.csv` has a clip, after checking that it lists exactly the files."""
    medspark.export(workspace, out=directory, format="clips", **options)
    with open(directory / "clips.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["clip"] for row in rows if row["clip"]) == sorted(path.name for path in directory.glob("*.wav"))
    return {(row["id"], row["event"]): bool(row["clip"]) for row in rows}


@pytest.mark.parametrize(("format_name", "suffix"), [("vtt", ".vtt"), ("audacity", ".txt")])
def test_export_deletes_retracted_tracks_only(tmp_path, format_name, suffix):
    workspace, output_directory = tmp_path / "ws", tmp_path / "out"
    publish_results(workspace, {"dog": {"kept": 0.9, "retracted": 0.9, "edited": 0.9}})
    medspark.export(workspace, out=output_directory, format=format_name)
    (edited,) = output_directory.glob("edited-*")
    user_files = {edited.name: b"corrected", f"holiday-0123456789{suffix}": b"WEBVTT\n", "notes.md": b"notes"}
    for name, content in user_files.items():
        (output_directory / name).write_bytes(content)

    publish_results(workspace, {"dog": {"kept": 0.8, "retracted": 0.1, "edited": 0.1}})
    for directory in (output_directory, tmp_path / "fresh"):
        assert medspark.export(workspace, out=directory, format=format_name)["rows"] == 1
    assert read_files(output_directory) == read_files(tmp_path / "fresh") | user_files

    medspark.export(workspace, out=output_directory, format=format_name, min_score=1)
    assert read_files(output_directory) == user_files


def test_failed_export_records_its_files(tmp_path):
    workspace, output_directory = tmp_path / "ws", tmp_path / "out"
    publish_results(workspace, {"dog": {"a": 0.9, "b": 0.9}})
    medspark.export(workspace, out=tmp_path / "fresh", format="vtt")
    blocker = output_directory / next((tmp_path / "fresh").glob("b-*")).name
    blocker.mkdir(parents=True)
    with pytest.raises(IsADirectoryError):
        medspark.export(workspace, out=output_directory, format="vtt")
    blocker.rmdir()
    assert len(read_files(output_directory)) == 1
    medspark.export(workspace, out=output_directory, format="vtt", min_score=1)
    assert read_files(output_directory) == {}


@pytest.fixture
def videos(spark, tmp_path):
    """The `uri` and `revision` of three indexed files. The manifest gives `c` a revision that is not its file's."""
    for index, name in enumerate("abc"):
        write_wav(tmp_path / f"{name}.wav", make_sine_wave(3, 300 * (index + 1)))
    (tmp_path / "list.csv").write_text("id,path,size,modified\na,a.wav,,\nb,b.wav,,\nc,c.wav,96044,2027-01-01\n")
    medspark.index(tmp_path / "list.csv", tmp_path / "ws")
    rows = medspark.index_table(tmp_path / "ws").to_table(columns=["id", "uri", "revision"]).to_pylist()
    return {row["id"]: row for row in rows}


def test_clips_csv_lists_the_clips_of_repeated_exports(videos, tmp_path):
    workspace, output_directory = tmp_path / "ws", tmp_path / "out"
    publish_results(workspace, {"Dog": {"a": 0.9, "b": 0.9}, "cat": {"a": 0.1, "b": 0.9}}, videos)
    export_clips(workspace, output_directory, event="dog")
    assert set(export_clips(workspace, output_directory, event="cat")) == {("a", "Dog"), ("b", "Dog"), ("b", "cat")}
    publish_results(workspace, {"dog": {"a": 0.9, "b": 0.1}, "cat": {"a": 0.1, "b": 0.1}}, videos)
    assert set(export_clips(workspace, output_directory, event="dog")) == {("a", "dog"), ("b", "cat")}
    assert export_clips(workspace, output_directory) == {("a", "dog"): True}


def test_clips_are_not_cut_from_changed_files(videos, tmp_path, caplog):
    workspace, output_directory = tmp_path / "ws", tmp_path / "out"
    publish_results(workspace, {"dog": dict.fromkeys("abc", 0.9)}, videos)
    os.utime(tmp_path / "a.wav", (0, 0))
    write_wav(tmp_path / "b.wav", make_sine_wave(3, 2000))  # The size and the duration are unchanged.
    assert export_clips(workspace, output_directory) == {("a", "dog"): True, ("b", "dog"): False, ("c", "dog"): True}
    assert "b.wav were not written: it has changed since it was scored" in caplog.text

    clips = read_files(output_directory)
    write_wav(tmp_path / "c.wav", make_sine_wave(3, 2000))
    medspark.index(tmp_path / "list.csv", workspace)  # The index now has the new `a` and `b`, but the scores do not.
    assert not any(export_clips(workspace, tmp_path / "fresh").values())
    export_clips(workspace, output_directory)
    assert read_files(output_directory) == clips
