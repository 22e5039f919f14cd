"""Code shared by the export formats: table output, grouping hits by video, and file names."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import TypedDict

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from medspark.core.batching import batch_by_size
from medspark.core.hashing import compute_digest
from medspark.core.location import Location
from medspark.exporting.directory import OutputDirectory
from medspark.scoring.hits import escape_formulas

_WRITE_BATCH_SIZE = 50_000
_MAX_NAME_BYTES = 80


class Hit(TypedDict):
    """A row of `HIT_SCHEMA` for one occurrence, with the revision of the video that was scored."""

    id: str
    uri: str
    event: str
    score: float
    start_s: float
    end_s: float
    detected: bool
    model: str
    revision: str


def write_table(output_file: Location, tables: Iterable[pa.Table], schema: pa.Schema) -> int:
    """Atomically write `tables` as CSV or Parquet, by the extension of `output_file`, and return the row count."""
    is_csv, row_count = output_file.name.lower().endswith(".csv"), 0
    with (
        output_file.open_atomic_writer() as file,
        (pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter)(file, schema) as writer,
    ):
        for hits in map(pa.concat_tables, batch_by_size(tables, len, _WRITE_BATCH_SIZE)):
            writer.write_table(escape_formulas(hits) if is_csv else hits)
            row_count += hits.num_rows
    return row_count


def group_hits_by_video(tables: Iterable[pa.Table]) -> Iterator[list[Hit]]:
    """Yield each video's hits, sorted by start time. A video's hits must all be in one of the `tables`."""
    for table in tables:
        hits = table.sort_by([(name, "ascending") for name in ("id", "start_s", "event")]).to_pylist()
        yield from (list(video_hits) for _, video_hits in groupby(hits, lambda hit: hit["id"]))


def escape_file_name(text: str) -> str:
    """Return `text` as a file name component that is safe on any file system and in any shell or spreadsheet."""
    name = re.sub(r"[^\w.-]+", "_", text).lstrip(".-").encode()[:_MAX_NAME_BYTES]
    return name.decode(errors="ignore") or "_"


def build_file_stem(hit: Hit) -> str:
    """Return the video's file stem and a digest of its id, which distinguishes videos with the same file name."""
    name = str(Location.parse(hit["uri"])).rpartition("/")[2]
    return f"{escape_file_name(name.rpartition('.')[0] or name)}-{compute_digest(hit['id'])[:10]}"


def write_tracks(
    directory: OutputDirectory, videos: Iterable[list[Hit]], extension: str, format_track: Callable[[list[Hit]], str]
) -> int:
    """Write a text file for each video, delete the stale files, and return the number of hits.

    Args:
        videos: Each video's hits.
        extension: The file name extension, including the dot.
        format_track: Returns the file's content for one video's hits.
    """
    row_count = 0
    for hits in videos:
        directory.write_file(f"{build_file_stem(hits[0])}{extension}", format_track(hits).encode())
        row_count += len(hits)
    directory.delete_stale_files()
    return row_count
