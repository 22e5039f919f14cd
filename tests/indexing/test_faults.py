"""Real crashes, hangs, races and a full disk, without mocks."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from support import (
    BIN,
    ENV,
    as_flags,
    get_index_counts,
    make_sine_wave,
    read_comparable_rows,
    read_index_by_file_name,
    wait_until,
    write_wav,
)

import medspark
from medspark.workspace.table import ConflictError
from medspark.workspace.workspace import Workspace

pytestmark = pytest.mark.usefixtures("spark")

SMALL_BATCH_SETTINGS = {"index.task_videos": 3, "index.wave_tasks": 1}


@pytest.fixture
def manifest_with_pipe(tmp_path):
    """A manifest of two valid files and a named pipe, on which the decoder blocks."""
    for name in "ab":
        write_wav(tmp_path / f"{name}.wav", make_sine_wave())
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "list.csv").write_text("path\na.wav\npipe.mp4\nb.wav\n")
    return tmp_path / "list.csv"


def find_blocked_decoder():
    """Return the descendant process that is blocked in opening the pipe, or None."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError), open(f"/proc/{process.pid}/wchan") as wchan:
            if wchan.read() in ("wait_for_partner", "fifo_open"):
                return process
    return None


def test_index_records_timeout_when_decoder_hangs(manifest_with_pipe, tmp_path):
    assert get_index_counts(medspark.index(manifest_with_pipe, tmp_path / "ws", settings={"index.stall_s": 2})) == (
        2,
        0,
        1,
    )
    row = read_index_by_file_name(tmp_path / "ws")["pipe.mp4"]
    assert (row["reason"], row["may_pass"]) == ("timed out: no sound for 2 s (index.stall_s)", True)


def test_index_records_failure_when_decoder_crashes(manifest_with_pipe, tmp_path):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(medspark.index, manifest_with_pipe, tmp_path / "ws")
        wait_until(find_blocked_decoder).send_signal(signal.SIGSEGV)
    assert get_index_counts(future.result()) == (2, 0, 1)
    row = read_index_by_file_name(tmp_path / "ws")["pipe.mp4"]
    assert (row["reason"], row["may_pass"]) == ("the decoder crashed (Segmentation fault)", False)


@pytest.mark.parametrize("killed_process", ["decoder", "worker"])
def test_index_loses_no_video_when_process_is_killed(manifest_with_pipe, tmp_path, killed_process):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(medspark.index, manifest_with_pipe, tmp_path / "ws")
        decoder = wait_until(find_blocked_decoder)
        os.replace(write_wav(tmp_path / "real.wav", make_sine_wave()), tmp_path / "pipe.mp4")
        for process in [decoder.parent(), decoder] if killed_process == "worker" else [decoder]:
            process.kill()
    assert get_index_counts(future.result()) == (3, 0, 0)
    assert [row["status"] for row in read_index_by_file_name(tmp_path / "ws").values()] == ["ok"] * 3


def test_index_keeps_committed_batches_when_driver_is_killed(corpus, indexed, tmp_path):
    workspace = tmp_path / "ws"
    arguments = [BIN / "medspark", "index", corpus[0], "-w", workspace, *as_flags(SMALL_BATCH_SETTINGS)]
    with subprocess.Popen(arguments, env=ENV, stderr=subprocess.DEVNULL) as driver:
        wait_until((workspace / "index" / "_delta_log" / f"{1:020}.json").exists)
        child_processes = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    wait_until(lambda: not any(process.is_running() and process.status() != "zombie" for process in child_processes))
    saved_count = len(read_index_by_file_name(workspace))
    assert 0 < saved_count < 42
    assert get_index_counts(medspark.index(corpus[0], workspace)) == (42 - saved_count, saved_count, 0)
    assert read_comparable_rows(workspace) == read_comparable_rows(indexed)


def test_index_stays_consistent_when_runs_compact_and_reads_overlap(corpus, indexed, tmp_path):
    workspace = tmp_path / "ws"
    Workspace.open(workspace, create=True)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(medspark.index, corpus[0], workspace, settings=SMALL_BATCH_SETTINGS) for _ in range(2)]
        row_counts, merged_count = [], 0
        while not all(run.done() for run in runs):
            row_counts.append(len(read_index_by_file_name(workspace)))
            merged_count += medspark.compact(workspace, keep_hours=0)["merged"]
    assert sum(run.result()["indexed"] for run in runs) > 42
    assert merged_count
    assert row_counts == sorted(row_counts)
    assert read_comparable_rows(workspace) == read_comparable_rows(indexed)


def test_commit_rejects_stale_snapshot(workspace):
    table = Workspace.open(workspace).index
    first, second = table.load_snapshot(), table.load_snapshot()
    copies = [table.write(table.read(first.files[0])) for _ in range(2)]
    table.commit_files(first, copies[0], first.files[:1])
    with pytest.raises(ConflictError):
        table.commit_files(second, copies[1], [])
    assert len(read_index_by_file_name(workspace)) == 42


def test_workspace_stays_readable_when_disk_is_full(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("requires permission to mount a tmpfs")
    try:
        for index in range(24):
            write_wav(tmp_path / "videos" / f"{index}.wav", np.random.default_rng(index).normal(0, 0.1, 80_000))
        with pytest.raises(OSError, match="No space left"):
            medspark.index(tmp_path / "videos", disk / "ws", settings={**SMALL_BATCH_SETTINGS, "index.task_videos": 1})
        saved_count = len(read_index_by_file_name(disk / "ws"))
        assert 0 < saved_count == medspark.status(disk / "ws")["videos"] < 24
        subprocess.run(["mount", "-o", "remount,size=20m", disk], check=True)
        assert get_index_counts(medspark.index(tmp_path / "videos", disk / "ws")) == (24 - saved_count, saved_count, 0)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
