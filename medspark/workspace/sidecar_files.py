"""Sidecar files, which store the arrays of one long recording in chunks, so that a slice can be read alone.

Parquet reads and writes a value whole, using about seven times its size in memory. A long recording's row therefore has
nulls for its arrays, and references a file in the table's `_long/` directory. That file has the same array columns,
with one row and one row group per two minutes. It is immutable, so rewriting the table copies only its path.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from medspark.core.arrays import Array, Arrays
from medspark.core.location import Location
from medspark.features.layout import ROWS_PER_S
from medspark.workspace.arrow_arrays import convert_arrow_to_numpy, convert_matrix_to_arrow
from medspark.workspace.lazy_array import make_lazy_array
from medspark.workspace.table import DataFile, Table
from medspark.workspace.writer import FILE_NAME_PATTERN, FileWriter

COLUMN = "side_file"
"""The column with the sidecar file's path, relative to the table's directory, or null."""

_DIRECTORY = "_long"  # Delta's vacuum skips names that start with an underscore.
_CHUNK_DURATION_S = 120
_MAX_INLINE_DURATION_S = 2 * 3600


def is_long(name: str, rows: Array) -> bool:
    """Return whether `rows`, the array `name` of a recording, is too long to store inline."""
    return len(rows) > _MAX_INLINE_DURATION_S * ROWS_PER_S[name]


def write_sidecar_file(table: Table, arrays: Arrays) -> str:
    """Write `arrays`, which are keyed by column name, and return the value for `COLUMN`."""
    chunk_row_counts = {name: round(_CHUNK_DURATION_S * ROWS_PER_S[name]) for name in arrays}
    layout = {name: {"shape": rows.shape, "piece_rows": chunk_row_counts[name]} for name, rows in arrays.items()}
    schema = pa.schema([table.schema.field(name) for name in arrays], {"layout": json.dumps(layout)})
    with FileWriter(table.location / _DIRECTORY, schema, row_group_bytes=0) as writer:
        for chunk_index in range(max(-(-len(rows) // chunk_row_counts[name]) for name, rows in arrays.items())):
            chunks = [
                convert_matrix_to_arrow(
                    rows[chunk_index * chunk_row_counts[name] : (chunk_index + 1) * chunk_row_counts[name]],
                    schema.field(name).type,
                )
                for name, rows in arrays.items()
            ]
            writer.add_rows(pa.table(chunks, schema=schema))
    return f"{_DIRECTORY}/{writer.files[0].name}"


def read_sidecar_file(table: Table, path: str, names: Sequence[str]) -> Arrays:
    """Return lazy arrays for the columns `names` of the sidecar file at `path`. Only its footer is read now."""
    file = table.location / path
    footer = pq.read_metadata(file.path, filesystem=file.filesystem)
    columns = {name: _ColumnReader(file, footer, name) for name in names}
    return {name: make_lazy_array(column.length, column.read) for name, column in columns.items()}


class _ColumnReader:
    """Reads row slices of one array in a sidecar file."""

    def __init__(self, file: Location, footer: pq.FileMetaData, name: str) -> None:
        self._file, self._footer, self._name = file, footer, name
        layout = json.loads(footer.metadata[b"layout"])[name]
        (self.length, self._width), self._chunk_row_count = layout["shape"], layout["piece_rows"]
        self._cached_chunks: dict[int, Array] = {}  # Consecutive slices usually overlap.

    def read(self, rows: slice) -> Array:
        first_chunk_index = min(rows.start, self.length - 1) // self._chunk_row_count
        chunk_indices = range(first_chunk_index, max(first_chunk_index + 1, -(-rows.stop // self._chunk_row_count)))
        chunks_by_index = {
            chunk_index: self._cached_chunks[chunk_index]
            for chunk_index in chunk_indices
            if chunk_index in self._cached_chunks
        }
        if uncached_indices := [chunk_index for chunk_index in chunk_indices if chunk_index not in chunks_by_index]:
            with pq.ParquetFile(self._file.path, filesystem=self._file.filesystem, metadata=self._footer) as parquet:
                for chunk_index in uncached_indices:
                    value = parquet.read_row_group(chunk_index, [self._name], use_threads=False)[0][0]
                    chunks_by_index[chunk_index] = convert_arrow_to_numpy(value).reshape(-1, self._width)
        self._cached_chunks = {chunk_index: chunks_by_index[chunk_index] for chunk_index in chunk_indices[-2:]}
        row_offset = first_chunk_index * self._chunk_row_count
        return np.concatenate([chunks_by_index[chunk_index] for chunk_index in chunk_indices])[
            rows.start - row_offset : rows.stop - row_offset
        ]


def list_sidecar_files_before(table: Table, cutoff: datetime) -> set[str]:
    """Return the relative paths of the table's sidecar files that were written before `cutoff`."""
    return {
        f"{_DIRECTORY}/{info.base_name}"
        for info in (table.location / _DIRECTORY).list_directory()
        if re.fullmatch(FILE_NAME_PATTERN, info.base_name) and info.mtime and info.mtime < cutoff
    }


def list_referenced_sidecar_files(table: Table, file: DataFile, *, is_live: bool) -> set[str]:
    """Return the sidecar paths in the data `file`. An unreadable file has none, or raises if `is_live`."""
    try:
        return set(table.read_columns(file, [COLUMN])[COLUMN].drop_null().to_pylist())
    except pa.ArrowInvalid, FileNotFoundError:
        if is_live:
            raise
        return set()  # The file is incomplete, or a concurrent run has deleted it.
