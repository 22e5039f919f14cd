"""Simulate 30 nightly runs of the documented schedule. Each adds, changes and deletes 2% of the videos.

python benchmarks/nights.py [--videos 2000] [--nights 30]

The videos are short generated WAV files, and a small model is retrained every ten nights.
"""

import argparse
import os
import tempfile
import time
import wave
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil
import pyarrow.parquet as pq

import medspark
from medspark.cli import display
from medspark.spark.session import open_spark_context
from medspark.workspace.models import load_current_model, open_occurrences_table, open_scores_table
from medspark.workspace.moments_table import list_moments_tables
from medspark.workspace.workspace import Workspace

RETENTION_OPTIONS: dict[str, Any] = {"keep_hours": 12, "keep_models": 3, "keep_days": 90}
SMALL_MODEL_SETTINGS = {
    "bow.sdae.epochs": 2,
    "bow.sdae.pretrain_epochs": 1,
    "bow.codebook.words": 16,
    "bow.svr.models": 2,
}

_DAY_S, _SAMPLE_RATE, _CHURN_FRACTION, _LABELLED_COUNT = 86_400, 16_000, 0.02, 24
_EVENT_FREQUENCIES_HZ = {"": 0, "low": 300, "high": 2_000}


class NightMeasurement(NamedTuple):
    seconds: float
    """The wall-clock time of `compact`, `index`, `score` and `export`."""
    core_seconds: float
    """Their CPU time in all processes, which is less sensitive to other load on the machine."""
    disk_mb: float
    """The whole workspace at the end of the night, when it is largest."""
    live_mb: float
    """The live files of the index, the moments and the current model's results, and that model's learned state."""
    is_new_model: bool
    is_feed_consistent: bool


class SyntheticCollection:
    """A directory of noise files, two thirds of them with a tone. The first videos are labelled, and never change."""

    def __init__(self, directory: Path, video_count: int) -> None:
        self.directory, self._rng, self._video_indices = directory / "videos", np.random.default_rng(0), count()
        self.directory.mkdir()
        self._unlabelled = [self._write_video(next(self._video_indices)) for _ in range(video_count)][_LABELLED_COUNT:]
        self.labels = directory / "labels.csv"
        rows = (
            f"{video_index}.wav,{list(_EVENT_FREQUENCIES_HZ)[video_index % 3]}\n"
            for video_index in range(_LABELLED_COUNT)
        )
        self.labels.write_text("path,event\n" + "".join(rows))

    def _write_video(self, video_index: int) -> int:
        times = np.arange(3 * _SAMPLE_RATE) / _SAMPLE_RATE
        frequency_hz = list(_EVENT_FREQUENCIES_HZ.values())[video_index % 3] * self._rng.uniform(0.9, 1.1)
        waveform = 0.2 * np.sin(2 * np.pi * frequency_hz * times) + self._rng.normal(0, 0.05, len(times))
        with wave.open(str(self.directory / f"{video_index}.wav"), "wb") as file:
            file.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes((waveform * 32767).astype("<i2").tobytes())
        return video_index

    def apply_churn(self) -> None:
        """Rewrite 2% of the videos, and replace another 2% with new ones."""
        churn_count = round(_CHURN_FRACTION * (len(self._unlabelled) + _LABELLED_COUNT))
        changed, deleted = self._rng.choice(self._unlabelled, (2, churn_count), replace=False).tolist()
        for video_index in changed:
            self._write_video(video_index)
        for video_index in deleted:
            (self.directory / f"{video_index}.wav").unlink()
            self._unlabelled.remove(video_index)
            self._unlabelled.append(self._write_video(next(self._video_indices)))


def _sum_file_sizes(*directories: Path) -> int:
    return sum(path.stat().st_size for directory in directories for path in directory.rglob("*") if path.is_file())


def _count_live_bytes(workspace: Workspace) -> int:
    model = load_current_model(workspace)
    results = (open_scores_table(workspace, model), open_occurrences_table(workspace, model))
    tables = (workspace.index, *list_moments_tables(workspace), *results)
    return sum(file.size for table in tables for file in table.load_snapshot().files)


def _measure_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, including terminated ones."""
    current_process, total = psutil.Process(), 0.0
    for process in (current_process, *current_process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def _shift_mtimes_back_one_day(workspace: Path) -> None:
    for path in workspace.rglob("*"):
        os.utime(path, (path.stat().st_mtime - _DAY_S,) * 2)


def _export_scores(workspace: Path, since: str | None = None) -> tuple[str, dict[tuple[str, str], float | None]]:
    output_path = workspace.parent / "export.parquet"
    cursor = medspark.export(workspace, out=output_path, since=since)["last_run"]
    return cursor, {(row["id"], row["event"]): row["score"] for row in pq.read_table(output_path).to_pylist()}


def simulate_nights(directory: Path, *, videos: int, count: int, retrain_every: int = 10) -> Iterator[NightMeasurement]:
    """Build a workspace of `videos` videos in `directory`, and yield the measurements of `count` nightly runs."""
    collection, workspace = SyntheticCollection(directory, videos), directory / "workspace"

    def train_model(seed: int) -> None:
        settings = {**SMALL_MODEL_SETTINGS, "corpus.background": 0, "seed": seed}
        medspark.train(workspace, labels=collection.labels, detectors=["bow"], settings=settings)

    # To simulate elapsed days, file times are shifted back, and commits record removals as one day old.
    with mock.patch("medspark.workspace.table.time", time=lambda: time.time() - _DAY_S):
        medspark.index(collection.directory, workspace)
        train_model(0)
        medspark.score(workspace)
        model_bytes = _sum_file_sizes(workspace / "fits", workspace / "bases")
        cursor, replica = _export_scores(workspace)
        for night in range(1, count + 1):
            if is_new_model := night % retrain_every == 0:
                train_model(night)
            collection.apply_churn()
            _shift_mtimes_back_one_day(workspace)
            start, core_start = time.perf_counter(), _measure_cpu_seconds()
            medspark.compact(workspace, **RETENTION_OPTIONS)
            medspark.index(collection.directory, workspace, prune=True)
            medspark.score(workspace)
            cursor, changes = _export_scores(workspace, cursor)
            seconds, core_seconds = time.perf_counter() - start, _measure_cpu_seconds() - core_start
            replica = {key: score for key, score in (replica | changes).items() if score is not None}
            yield NightMeasurement(
                seconds=seconds,
                core_seconds=core_seconds,
                disk_mb=_sum_file_sizes(workspace) / 1e6,
                live_mb=(model_bytes + _count_live_bytes(Workspace.open(workspace))) / 1e6,
                is_new_model=is_new_model,
                is_feed_consistent=replica == _export_scores(workspace)[1],
            )


def main(video_count: int, night_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory, open_spark_context("nights"):
        results = list(simulate_nights(Path(directory), videos=video_count, count=night_count))
    rows = (
        [night_number, *night[:4], "new" * night.is_new_model] for night_number, night in enumerate(results, start=1)
    )
    print(*display.format_table(["night", "s", "core s", "disk MB", "live MB", "model"], rows), sep="\n")
    regular_nights = [(night.seconds, night.core_seconds) for night in results if not night.is_new_model]
    third_size = max(1, len(regular_nights) // 3)
    for name, subset in (("first", regular_nights[:third_size]), ("last", regular_nights[-third_size:])):
        seconds, core_seconds = np.median(subset, axis=0)
        print(f"In the {name} third, the median night takes {seconds:.1f} s, and {core_seconds:.1f} core-seconds.")
    print(f"The disk is at most {max(night.disk_mb / night.live_mb for night in results):.2f} times the live data.")
    consistent_count = sum(night.is_feed_consistent for night in results)
    print(f"The accumulated change feed equals a full export on {consistent_count} of {night_count} nights.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--videos", type=int, default=2_000)
    parser.add_argument("--nights", type=int, default=30)
    arguments = parser.parse_args()
    main(arguments.videos, arguments.nights)
