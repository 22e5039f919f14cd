"""The rows that `prune` removes, and those that it must keep."""

import shutil
import subprocess
import sys
from datetime import date, timedelta
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_sine_wave, read_index_by_file_name, write_wav

import medspark
from medspark.core.location import Location
from medspark.indexing.manifest_dates import is_older_manifest_version


def write_videos(directory, names):
    for name in names:
        write_wav(directory / f"{name}.wav", make_sine_wave(0.1))


@pytest.mark.parametrize("source", ["videos", "videos/**/*.wav"])
def test_prune_keeps_videos_under_unreachable_directories(spark, tmp_path, source):
    videos, workspace = tmp_path / "videos", tmp_path / "ws"
    write_videos(tmp_path, ["disk/deep/linked", "videos/mount/deep/mounted", "videos/old/deleted", "videos/here"])
    (videos / "link").symlink_to(tmp_path / "disk")
    medspark.index(tmp_path / source, workspace)
    (tmp_path / "disk").rename(tmp_path / "unplugged")
    for directory in ("mount/deep", "old"):
        shutil.rmtree(videos / directory)

    result = medspark.index(tmp_path / source, workspace, prune=True)

    assert set(read_index_by_file_name(workspace)) - {"link"} == {"linked.wav", "mounted.wav", "here.wav"}
    assert (result["pruned"], result["notes"][0][:27]) == (1, "2 indexed videos are behind")
    (tmp_path / "unplugged").rename(tmp_path / "disk")
    (videos / "mount").rmdir()
    assert medspark.index(tmp_path / source, workspace, prune=True)["pruned"] == 1
    assert set(read_index_by_file_name(workspace)) == {"linked.wav", "here.wav"}


def test_path_is_unreachable_when_directory_cannot_be_entered():
    program = """
import os, pathlib, tempfile
from medspark.indexing.pruning import find_unreachable_paths
if os.getuid() == 0:  # Permissions do not restrict root.
    os.setuid(65534)
with tempfile.TemporaryDirectory() as root:
    pathlib.Path(root, "locked/deep").mkdir(parents=True)
    pathlib.Path(root, "locked/deep/a.wav").touch()
    pathlib.Path(root, "locked").chmod(0o444)
    print(*find_unreachable_paths([f"{root}/locked/deep/a.wav", f"{root}/deleted.wav"]))
    pathlib.Path(root, "locked").chmod(0o755)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True False\n"


def test_prune_requires_force_and_indexes_new_videos_when_over_limit(spark, tmp_path):
    videos, workspace = tmp_path / "videos", tmp_path / "ws"
    write_videos(videos, range(24))
    medspark.index(videos, workspace)
    for index in range(11):
        (videos / f"{index}.wav").unlink()
    write_videos(videos, ["new"])
    with pytest.raises(medspark.UserError, match=r"would remove 11 of this source's 24 videos.*force_prune=True"):
        medspark.index(videos, workspace, prune=True)
    assert len(read_index_by_file_name(workspace)) == 25
    assert medspark.index(videos, workspace, force_prune=True)["pruned"] == 11


def test_prune_treats_dated_manifests_as_one_source(spark, tmp_path):
    write_videos(tmp_path, "abcdefgh")

    def index_manifest(name, videos):
        (tmp_path / name).write_text("path\n" + "".join(f"{video}.wav\n" for video in videos))
        result = medspark.index(tmp_path / name, tmp_path / "ws", prune=True)
        return "".join(sorted(name[0] for name in read_index_by_file_name(tmp_path / "ws"))), " ".join(
            result.get("notes", [])
        )

    assert index_manifest("cam1-2027-01-01.csv", "abcd") == ("abcd", "")
    assert index_manifest("cam1-2027-01-02.csv", "bcde") == ("bcde", "")
    assert index_manifest("cam1-2027-01-03.csv", "bcdf") == ("bcdf", "")
    videos, warnings = index_manifest("cam1-2027-01-04.csv", "g")
    assert (videos, "treated as additions" in warnings) == ("bcdfg", True)
    videos, warnings = index_manifest("cam2-2027-01-04.csv", "bcdfh")
    assert (videos, "1 indexed videos that this manifest lacks" in warnings) == ("bcdfgh", True)


@given(
    st.dates(date(2020, 1, 1), date(2035, 1, 1)),
    st.integers(31, 900),
    st.sampled_from(
        ["%Y-%m-%d", "%Y%m%d", "%Y/%m/%d/all", "%Y%m%dT020000Z", "%d.%m.%Y", "%y%m%d", "%Y-%m", "%d-%b-%Y"]
    ),
)
def test_manifest_is_older_version_only_when_date_is_earlier(day, days_later, date_format):
    older_date, newer_date = (value.strftime(date_format) for value in (day, day + timedelta(days_later)))
    names = [
        f"1_{older_date}",
        f"1_{newer_date}",
        f"2_{newer_date}",
        "batch_000001",
        "batch_000002",
        "cam_100001",
        "cam_100002",
    ]
    manifests = [Location.parse(f"/lists/{name}.csv") for name in names]
    assert [pair for pair in product(manifests, repeat=2) if is_older_manifest_version(*pair)] == [tuple(manifests[:2])]
