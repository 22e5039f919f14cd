"""Compare the speed of `train` with another version, from scratch and again after 40 verdicts.

    python benchmarks/train_speed.py VIDEOS LABELS BASELINE

BASELINE is a checkout of the other version. Each version indexes the videos for itself.
"""

import csv
import os
import sys
import tempfile
from pathlib import Path

from timing import ROOT, build_parser, measure_command

from medspark.cli import display
from medspark.inputs.labels.reading import read_labels

VERDICT_COUNT = 40


def write_verdicts(labels: Path, file: Path) -> None:
    """Write verdicts for a new event: yes for training videos of one event, and no for as many others."""
    rows = [row for row in read_labels(labels) if row.split != "test"]
    event = max(row.event for row in rows)
    with open(file, "w", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(("path", "event", "verdict"))
        for verdict in ("yes", "no"):
            selected_rows = [row for row in rows if (row.event == event) == (verdict == "yes")][: VERDICT_COUNT // 2]
            writer.writerows((row.path, "reviewed", verdict) for row in selected_rows)


def time_training(videos: Path, labels: Path, scratch_directory: Path) -> list[float]:
    """Index `videos`, and return the seconds of the first `train` and of a second one with verdicts."""

    def time_command(*arguments: object) -> float:
        return measure_command(
            sys.executable, "-P", "-m", "medspark", *arguments, "-w", scratch_directory / "workspace"
        ).seconds

    write_verdicts(labels, scratch_directory / "verdicts.csv")
    time_command("index", videos)
    return [
        time_command("train", "--labels", labels, *extra_options)
        for extra_options in ((), ("--labels", scratch_directory / "verdicts.csv"))
    ]


def main(videos: Path, labels: Path, baseline: Path) -> None:
    times = []
    for checkout in (baseline.resolve(), ROOT):
        os.environ["PYTHONPATH"] = str(checkout)
        with tempfile.TemporaryDirectory() as scratch_directory:
            times.append(time_training(videos, labels, Path(scratch_directory)))
    names = ("train", f"train after {VERDICT_COUNT} verdicts")
    rows = (
        [name, baseline_s, current_s, baseline_s / current_s]
        for name, baseline_s, current_s in zip(names, *times, strict=True)
    )
    print(*display.format_table(["command", "baseline s", "current s", "times as fast"], rows), sep="\n")


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "videos", "labels", "baseline").parse_args()))
