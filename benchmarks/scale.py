"""Measure time and memory as the collection grows.

    python benchmarks/scale.py VIDEOS LABELS [--only night manifest]

`night` adds 100 videos to 800,000 indexed and scored ones, and `manifest` plans from 10 and 100 million rows.
The 800,000 rows are generated, with one segment each, in files of 128 rows as `index` writes them.
"""

import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from timing import CommandMeasurement, build_parser, measure_medspark

from medspark.features.video_descriptor import SUMMARY_TYPE, SUMMARY_WIDTH
from medspark.workspace import index_table
from medspark.workspace.workspace import Workspace

SCENARIOS = ["night", "manifest"]
INDEXED_COUNT, NEW_VIDEO_COUNT, ROWS_PER_FILE, ROWS_PER_GROUP = 800_000, 100, 128, 1_000_000


def print_measurement(description: str, measurement: CommandMeasurement, *keys: str) -> None:
    counts = ", ".join(f"{key} {measurement.result[key]:,.0f}" for key in keys)
    memory = f"driver {measurement.driver_mb:.0f} MB, all processes {measurement.total_mb:.0f} MB"
    print(f"{description}: {measurement.seconds:.1f} s; {memory}; {counts}", flush=True)


def build_manifest_rows(indices: np.ndarray, extensions: str | pa.Array) -> pa.Table:
    ids = pa.array(indices).cast(pa.string())
    paths = pc.binary_join_element_wise("/collection/", ids, extensions, "")
    return pa.table({"path": paths, "id": ids, "size": pa.repeat("1", len(ids)), "modified": pa.repeat("1", len(ids))})


def fill_index(workspace: Path) -> None:
    table = Workspace.open(workspace).index
    constants = {"revision": "1:1", "source": "", "indexed_at": datetime.now(UTC), "status": "ok", "reason": None}
    constants |= {"may_pass": False, "attempts": 1, "duration_s": 0.5, "music_ratio": 0.0}
    constants |= {"segments": [0.0] * 291, "frames": [0.0] * 21, "side_file": None}
    constant_columns = {
        name: pa.array([value] * ROWS_PER_FILE, index_table.SCHEMA.field(name).type)
        for name, value in constants.items()
    }
    files, rng = [], np.random.default_rng(0)
    for start_index in range(0, INDEXED_COUNT, ROWS_PER_FILE):
        rows = build_manifest_rows(np.arange(start_index, start_index + ROWS_PER_FILE), ".mp4")
        uris = pc.binary_join_element_wise("file://", rows["path"], "")
        summaries = [row.tobytes() for row in rng.standard_normal((ROWS_PER_FILE, SUMMARY_WIDTH)).astype(SUMMARY_TYPE)]
        files += table.write(
            [
                pa.table(
                    {"id": rows["id"], "uri": uris, "summary": summaries, **constant_columns}, schema=index_table.SCHEMA
                )
            ]
        )
    table.commit_files(table.load_snapshot(create=True), files, [])


def write_manifest(path: Path, row_count: int, new_paths: list[Path]) -> None:
    """Write `row_count` rows, followed by `new_paths`.

    The first rows are the indexed videos. With a larger `row_count`, those are 0.8% of the rows, and the rest are
    photos.
    """
    video_stride = 1 if row_count == INDEXED_COUNT else 125

    def iter_row_groups() -> Iterator[pa.Table]:
        for start_index in range(0, row_count, ROWS_PER_GROUP):
            indices = np.arange(start_index, min(start_index + ROWS_PER_GROUP, row_count))
            is_video = indices % video_stride == 0
            yield build_manifest_rows(
                np.where(is_video, indices // video_stride, -indices), pc.if_else(is_video, ".mp4", ".jpg")
            )
        blank = [""] * len(new_paths)
        yield pa.table(
            {
                "path": list(map(str, new_paths)),
                "id": [f"new {file.name}" for file in new_paths],
                "size": blank,
                "modified": blank,
            }
        )

    with pq.ParquetWriter(path, build_manifest_rows(np.arange(1), "").schema, use_dictionary=False) as writer:
        for group in iter_row_groups():
            writer.write_table(group)


def main(scratch_directory: Path, scenarios: list[str], video_directory: Path, labels: Path) -> None:
    paths, workspace, manifest = (
        sorted(video_directory.resolve().iterdir()),
        scratch_directory / "ws",
        scratch_directory / "manifest.parquet",
    )
    measure_medspark("run", video_directory, "--labels", labels, "-w", workspace, "--detector", "bow")
    fill_index(workspace)
    if "night" in scenarios:
        print_measurement("score, all", measure_medspark("score", "-w", workspace), "scored")
        write_manifest(manifest, INDEXED_COUNT, paths[:NEW_VIDEO_COUNT])
        print_measurement(
            "index, a night", measure_medspark("index", manifest, "-w", workspace), "indexed", "unchanged"
        )
        print_measurement("score, a night", measure_medspark("score", "-w", workspace), "scored", "unchanged")
        status = measure_medspark("status", "-w", workspace)
        print_measurement("status", status, "videos", "index_files")
        search = ("search", "-w", workspace, "--event", status.result["models"][0]["events"][0])
        print_measurement("search", measure_medspark(*search))
        print_measurement("search --occurrences", measure_medspark(*search, "--occurrences"))
    for row_count in (10_000_000, 100_000_000) if "manifest" in scenarios else ():
        write_manifest(manifest, row_count, paths[:1])
        print_measurement(
            f"index, {row_count:,} rows",
            measure_medspark("index", manifest, "-w", workspace),
            "unchanged",
            "passed_over",
        )


if __name__ == "__main__":
    parser = build_parser(__doc__, "videos", "labels")
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), arguments.only, arguments.videos, arguments.labels)
