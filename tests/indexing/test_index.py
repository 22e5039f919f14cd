import os
import shutil

import numpy as np
import pytest
from support import extract_features, get_index_counts, make_sine_wave, read_index_by_file_name, write_wav

import medspark

pytestmark = pytest.mark.usefixtures("spark")


def test_index_writes_row_for_any_file_name_or_content(tmp_path):
    source, workspace = tmp_path / "my [videos] 100%", tmp_path / "work space #1 %20é"
    unusual_names = [
        "a b.wav",
        "café.wav",
        "#1.wav",
        "50%20.wav",
        "[x].wav",
        "_first.wav",
        ".hidden.wav",
        os.fsdecode(b"\xe9.wav"),
    ]
    for name in unusual_names:
        write_wav(source / name, make_sine_wave())
    write_wav(source / "silent.wav", make_sine_wave(amplitude=0))
    (source / "empty.mp4").touch()
    (source / "text.mp4").write_text("words")
    (source / "notes.txt").write_text("words")

    result = medspark.index(source, workspace)

    assert (*get_index_counts(result), result["passed_over"]) == (9, 0, 2, 1)
    assert result["hours"] == pytest.approx(18 / 3600)
    rows = read_index_by_file_name(workspace)
    expected = {
        **dict.fromkeys(unusual_names, "ok"),
        "silent.wav": "silent",
        "empty.mp4": "failed",
        "text.mp4": "failed",
    }
    assert {name: row["status"] for name, row in rows.items()} == expected
    assert medspark.status(workspace)["statuses"] == result["statuses"]
    expected_features = extract_features(source / "a b.wav").result
    np.testing.assert_allclose(
        np.reshape(rows["a b.wav"]["segments"], (-1, 291)), expected_features.segments, atol=1e-3
    )
    np.testing.assert_allclose(np.reshape(rows["a b.wav"]["frames"], (-1, 21)), expected_features.frames, atol=1e-3)
    assert get_index_counts(medspark.index(source, workspace)) == (0, 11, 0)


def test_index_decodes_only_new_and_changed_files(tmp_path):
    source, workspace = tmp_path / "videos", tmp_path / "videos" / "ws"
    for name in "abcd":
        write_wav(source / f"{name}.wav", make_sine_wave())
    medspark.index(source, workspace)
    rows_before = read_index_by_file_name(workspace)
    write_wav(source / "b.wav", make_sine_wave(3))
    write_wav(source / "e.wav", make_sine_wave())

    assert get_index_counts(medspark.index(source, workspace)) == (2, 3, 0)

    rows_after = read_index_by_file_name(workspace)
    assert [rows_after[name] == rows_before.get(name) for name in sorted(rows_after)] == [
        True,
        False,
        True,
        True,
        False,
    ]
    assert rows_after["b.wav"]["duration_s"] == 3
    status = medspark.status(workspace)
    assert (status["statuses"]["ok"], status["hours"]) == (5, 11 / 3600)
    (workspace / "index-tallies.json").unlink()
    assert medspark.status(workspace) == status
    assert not list((workspace / "scratch").iterdir())


def test_index_accepts_repeated_row_and_rejects_conflicting_id(tmp_path):
    shutil.copy(write_wav(tmp_path / "a.wav", make_sine_wave()), tmp_path / "b.wav")
    manifest = tmp_path / "list.csv"
    manifest.write_text("path,id\na.wav,007\na.wav,007\nabsent.wav,8\n")
    assert get_index_counts(medspark.index(manifest, tmp_path / "ws")) == (1, 0, 1)
    assert medspark.videos(tmp_path / "ws")["id"].to_pylist() == ["007", "8"]
    manifest.write_text("path,id\na.wav,007\nb.wav,007\n")
    with pytest.raises(medspark.UserError, match="gives the id '007' to more than one file"):
        medspark.index(manifest, tmp_path / "ws")


def test_index_reports_statuses_of_real_media_files(data, tmp_path):
    result = medspark.index(data / "media" / "files", tmp_path / "ws")
    assert result["statuses"] == {"ok": 48, "partial": 0, "silent": 2, "no_audio": 5, "failed": 1}
