"""Measure each stage's time and peak memory on a collection, and on ten copies of its videos and labels.

python benchmarks/growth.py VIDEOS LABELS
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from timing import CommandMeasurement, build_parser, measure_medspark

from medspark.cli import display
from medspark.inputs.labels.reading import read_labels


def measure_stages(
    videos: Path, labels: Path, scratch_directory: Path, copy_count: int
) -> Iterator[tuple[str, CommandMeasurement]]:
    """Yield the name and measurement of each command, on `copy_count` copies of the collection."""
    paths, rows = sorted(videos.resolve().iterdir()), read_labels(labels)
    tables: dict[str, list[tuple[object, ...]]] = {
        "manifest": [
            ("id", "path"),
            *((f"{copy_index} {path.name}", path) for copy_index in range(copy_count) for path in paths),
        ],
        "labels": [
            ("id", "event", "split", "group"),
            *(
                (f"{copy_index} {row.path}", row.event, row.split, row.path)
                for copy_index in range(copy_count)
                for row in rows
            ),
        ],
    }
    for name, table in tables.items():
        with open(scratch_directory / f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows(table)
    label_options = ("--labels", scratch_directory / "labels.csv")
    commands: dict[str, tuple[object, ...]] = {
        "index": (scratch_directory / "manifest.csv",),
        "train": label_options,
        "evaluate": label_options,
        "score": (),
        "search": ("--event", max(row.event for row in rows)),
        "detect": (paths[0],),
        "export": ("--out", scratch_directory / "out.csv"),
        "compact": (),
    }
    for name, command_arguments in commands.items():
        measurement = measure_medspark(name, *command_arguments, "-w", scratch_directory / f"ws-{copy_count}")
        print(f"{name} × {copy_count}:", *map(round, measurement[1:]), file=sys.stderr, flush=True)
        yield name, measurement


def main(videos: Path, labels: Path, scratch_directory: Path) -> None:
    baseline, scaled = (dict(measure_stages(videos, labels, scratch_directory, copy_count)) for copy_count in (1, 10))
    rows = (
        [
            name,
            measurement.seconds,
            scaled[name].seconds,
            round(measurement.total_mb),
            round(scaled[name].total_mb),
            round(measurement.driver_mb),
            round(scaled[name].driver_mb),
        ]
        for name, measurement in baseline.items()
    )
    print(*display.format_table(["stage", "s", "× 10", "all MB", "× 10", "driver MB", "× 10"], rows), sep="\n")


if __name__ == "__main__":
    arguments = build_parser(__doc__, "videos", "labels").parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.videos, arguments.labels, Path(directory))
