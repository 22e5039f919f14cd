"""Write one new Parquet file. Afterwards it is either complete and flushed to disk, or deleted."""

import uuid
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from medspark.core.location import Location

FILE_NAME_PATTERN = r"[0-9a-f]{32}\.parquet"
"""Matches the file names that `FileWriter` generates."""


class DataFile(NamedTuple):
    name: str
    size: int
    row_count: int


class FileWriter:
    """A context manager that writes rows to a new file in `directory`. No file is created if there are no rows.

    Args:
        directory: The parent directory of the file.
        schema: The schema of the rows.
        row_group_bytes: A row group is written when the buffered rows reach this size.
        uncompressed: The columns to write without compression.
    """

    def __init__(
        self,
        directory: Location,
        schema: pa.Schema,
        *,
        row_group_bytes: int = 8 << 20,
        uncompressed: Collection[str] = (),
    ) -> None:
        self._location = directory / f"{uuid.uuid4().hex}.parquet"
        self._schema, self._row_group_bytes = schema, row_group_bytes
        codecs = {name: "none" if name in uncompressed else "zstd" for name in schema.names}
        self._compression = codecs if uncompressed else "zstd"  # Per-column codecs miss the leaves of list columns.
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._row_count = 0
        self._exit_stack = ExitStack()
        self._parquet: pq.ParquetWriter | None = None
        self.files: list[DataFile] = []
        """After the context exits: the written file, or nothing if there were no rows."""

    def __enter__(self) -> Self:
        return self

    def add_rows(self, rows: pa.Table) -> None:
        if rows.num_rows:
            self._pending.append(rows)
            self._pending_bytes += rows.nbytes
            if self._pending_bytes >= self._row_group_bytes:
                self._write_row_group()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._finalize_file()
        finally:
            if not self.files:
                with suppress(OSError):
                    self._exit_stack.close()
                with suppress(OSError):
                    self._location.delete_recursively()

    def _write_row_group(self) -> None:
        if self._parquet is None:
            self._stream = self._exit_stack.enter_context(self._location.open_writer())
            parquet = pq.ParquetWriter(
                self._stream,
                self._schema,
                compression=self._compression,
                use_dictionary=False,
                use_byte_stream_split=False,  # It would save 10% of the size, but Spark 4.0 cannot read it.
                write_statistics=False,
                write_page_checksum=True,
                memory_pool=pa.system_memory_pool(),  # Releases a long video's buffers immediately.
            )
            self._parquet = self._exit_stack.enter_context(parquet)
        row_group = pa.concat_tables(self._pending)
        self._parquet.write_table(row_group)
        self._row_count += row_group.num_rows
        self._pending, self._pending_bytes = [], 0

    def _finalize_file(self) -> None:
        if self._pending:
            self._write_row_group()
        if self._parquet is not None:
            self._parquet.close()
            size = self._stream.tell()
            self._exit_stack.close()
            self._location.flush_to_disk()
            self.files = [DataFile(name=self._location.name, size=size, row_count=self._row_count)]
