"""A table of Parquet files under a Delta log. Executors write the files; the driver commits them."""

import errno
import json
import os
import re
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medspark.core.batching import batch_by_size
from medspark.core.credentials import redact_errors
from medspark.core.errors import DamagedFileError, UserError
from medspark.core.location import Location
from medspark.workspace.table_damage import find_log_corruption, is_corruption_error
from medspark.workspace.writer import FILE_NAME_PATTERN, FileWriter
from medspark.workspace.writer import DataFile as DataFile

if TYPE_CHECKING:
    import pyarrow.dataset
    from deltalake import DeltaTable

_REBUILD_COMMANDS = {"index": "`medspark index SOURCE -w WORKSPACE`", "score": "`medspark score -w WORKSPACE`"}
REBUILD_HINT = f"To rebuild it, run {_REBUILD_COMMANDS['index']}."

_INSERT_APP_ID = "medspark-new-rows"
_WRITER_APP_ID = "medspark"  # All writers share this id, so any two concurrent commits conflict.


class ConflictError(Exception):
    """Another writer committed first. The caller must load a new snapshot and retry."""


@cache
def _check_hard_links(directory: Location) -> None:
    """Raise `UserError` unless `directory` supports hard links, which make a local commit atomic and exclusive."""
    os.makedirs(directory.path, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=".", suffix=".tmp", dir=directory.path) as probe:
        try:
            os.link(probe.name, f"{probe.name}.link")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(
                f"{directory} is on a file system without hard links ({error.strerror}), which commits require. "
                "If it is a mounted store, specify the workspace by its s3://, gs://, abfs:// or hdfs:// URI. "
                "Otherwise put the workspace on a local disk or NFS. The videos can stay where they are."
            ) from None
        os.unlink(f"{probe.name}.link")


@dataclass(frozen=True)
class Snapshot:
    """The live files of a table at one version. Snapshots exist only on the driver."""

    handle: DeltaTable | None
    files: list[DataFile]

    @property
    def version(self) -> int:
        return -1 if self.handle is None else self.handle.version()

    @property
    def last_insert_version(self) -> int:
        """The last version that inserted rows, as opposed to merging, moving or removing them; or -1."""
        version = None if self.handle is None else self.handle.transaction_version(_INSERT_APP_ID)
        return -1 if version is None else version

    @property
    def row_count(self) -> int:
        return sum(file.row_count for file in self.files)

    def get_commit_times_ms(self) -> dict[str, int]:
        """Return, by name, when each live file was committed, in milliseconds since 1970."""
        if self.handle is None:
            return {}
        add_actions = pa.table(self.handle.get_add_actions()).select(["path", "modification_time"])
        return {unquote(add["path"]): add["modification_time"] for add in add_actions.to_pylist()}


@dataclass(frozen=True)
class Table:
    location: Location
    schema: pa.Schema
    keeps_history: bool = False
    """Whether each commit first records the rows that it changes. See `workspace.change_log`."""
    uncompressed_columns: tuple[str, ...] = ()
    """The columns that are written without compression."""
    rebuilt_by: Literal["index", "score"] | None = None
    """The command that repairs the table. If there is one, reading a damaged data file raises `DamagedFileError`."""

    @redact_errors()  # deltalake's errors include the server's response.
    def load_snapshot(self, *, create: bool = False) -> Snapshot:
        """Return the current snapshot, which is empty if the table does not exist.

        Writers pass `create`, which creates the table, or adds the columns that an older format lacks to its log.
        """
        if self.rebuilt_by != "index":  # `integrity.verify_table` checks the logs of scores and occurrences.
            return self._read_log(create=create)
        try:
            return self.read_verified_snapshot(create=create)
        except DamagedFileError as error:
            raise DamagedFileError(f"{error} {REBUILD_HINT}") from None

    @redact_errors()
    def read_verified_snapshot(self, *, create: bool = False) -> Snapshot:
        """Return the current snapshot. Raises `DamagedFileError` for a corrupt log, but not for a storage outage."""
        from deltalake.exceptions import DeltaError

        log_directory = self.location / "_delta_log"
        try:
            snapshot = self._read_log(create=create)
        except DeltaError:
            if corruption := find_log_corruption(log_directory):
                raise DamagedFileError(corruption) from None
            raise
        if snapshot.handle is None and self.list_directory_files():
            # Writers create the log before any data file, so a concurrent writer has created it by now.
            snapshot = self._read_log(create=False)
            if snapshot.handle is None:
                raise DamagedFileError(f"{log_directory} is missing or empty.")
        return snapshot

    def _read_log(self, *, create: bool) -> Snapshot:
        from deltalake import DeltaTable, Schema
        from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

        if not create and not (self.location / "_delta_log").is_directory():
            return Snapshot(handle=None, files=[])
        if create and self.location.is_local:
            _check_hard_links(self.location.parent)
        uri, options = self.location.url, None if self.location.is_local else self.location.store.delta_options
        try:
            handle = DeltaTable(uri, storage_options=options)
        except TableNotFoundError:
            if not create:
                return Snapshot(handle=None, files=[])
            with suppress(DeltaError):  # A concurrent writer created it, or the next line raises the cause.
                DeltaTable.create(uri, self.schema, mode="ignore", storage_options=options)
            handle = DeltaTable(uri, storage_options=options)
        logged_columns = {field.name for field in handle.schema().fields}
        if create and (missing_fields := [field for field in self.schema if field.name not in logged_columns]):
            with suppress(CommitFailedError):  # A concurrent writer committed first; the next snapshot retries.
                handle.alter.add_columns(Schema.from_arrow(pa.schema(missing_fields)).fields)
            handle = DeltaTable(uri, storage_options=options)
        add_actions = pa.table(handle.get_add_actions()).select(["path", "size_bytes", "num_records"]).to_pylist()
        files = (
            DataFile(name=unquote(add["path"]), size=add["size_bytes"], row_count=add["num_records"])
            for add in add_actions
        )
        return Snapshot(handle=handle, files=sorted(files))

    @redact_errors()
    def commit_files(
        self, snapshot: Snapshot, add: Sequence[DataFile], remove: Sequence[DataFile], *, has_new_rows: bool = False
    ) -> None:
        """Add and remove files atomically. Raises `ConflictError` if there was a commit after `snapshot`.

        Args:
            snapshot: The version that the change is based on. The table must exist.
            add: Files that have already been written to the table's directory.
            remove: Live files to remove from the log. They stay in the directory.
            has_new_rows: Whether the commit advances `Snapshot.last_insert_version`.
        """
        from deltalake.exceptions import CommitFailedError, DeltaError
        from deltalake.transaction import AddAction, CommitProperties, RemoveAction, Transaction

        assert snapshot.handle is not None
        for file in add:  # The log would accept a missing file, which would make the table unreadable.
            if not (self.location / file.name).is_file():
                raise OSError(
                    f"{self.location / file.name} is missing. Do the driver and executors share {self.location}?"
                )
        now_ms = int(time.time() * 1000)
        actions: list[AddAction | RemoveAction] = [
            *(
                AddAction(file.name, file.size, {}, now_ms, True, json.dumps({"numRecords": file.row_count}))
                for file in add
            ),
            *(RemoveAction(file.name, True, now_ms, file.size, {}) for file in remove),
        ]
        app_ids = [_WRITER_APP_ID, _INSERT_APP_ID] if has_new_rows else [_WRITER_APP_ID]
        properties = CommitProperties(app_transactions=[Transaction(name, snapshot.version + 1) for name in app_ids])
        try:
            snapshot.handle.create_write_transaction(actions, "append", self.schema, commit_properties=properties)
        except DeltaError as error:
            if isinstance(error, CommitFailedError) and self.load_snapshot().version != snapshot.version:
                raise ConflictError from error
            raise OSError(f"could not commit to {self.location}: {error}") from error

    @redact_errors()
    def list_unreferenced_files(self, min_age_hours: int) -> list[str]:
        """Return the names of the removed or uncommitted files that are older than `min_age_hours`."""
        handle = self.load_snapshot().handle
        names = (
            handle.vacuum(min_age_hours, dry_run=True, enforce_retention_duration=False, full=True) if handle else []
        )
        return [name for name in names if re.fullmatch(FILE_NAME_PATTERN, name)]

    def list_directory_files(self) -> list[DataFile]:
        """Return all live, replaced and uncommitted data files. Their `row_count` is unknown, and is set to 0."""
        infos = (info for info in self.location.list_directory() if re.fullmatch(FILE_NAME_PATTERN, info.base_name))
        return [DataFile(name=info.base_name, size=info.size, row_count=0) for info in infos]

    def open_writer(self) -> FileWriter:
        """Return a writer for a new file, which is not part of the table until it is committed."""
        return FileWriter(self.location, self.schema, uncompressed=self.uncompressed_columns)

    def write(self, batches: Iterable[pa.Table]) -> list[DataFile]:
        """Write `batches` to a new, uncommitted file. Return a list with that file, or [] if there are no rows."""
        with self.open_writer() as writer:
            for rows in batches:
                writer.add_rows(rows)
        return writer.files

    def _fill_missing_columns(self, rows: pa.Table, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` of `rows`, with nulls for those that a file of an older format lacks."""
        for name in set(names).difference(rows.column_names):
            field = self.schema.field(name)
            rows = rows.append_column(field, pa.nulls(rows.num_rows, field.type))
        return rows.select(names)

    @contextmanager
    def _open_parquet(self, file: DataFile) -> Iterator[pq.ParquetFile]:
        location = self.location / file.name
        try:
            with pq.ParquetFile(
                location.path,
                filesystem=location.filesystem,
                pre_buffer=not location.is_local,
                page_checksum_verification=True,
            ) as parquet:
                yield parquet
        except (OSError, pa.ArrowException) as error:
            # A file from `list_directory_files` has `row_count == 0`, and may be uncommitted and so incomplete.
            if not (self.rebuilt_by and file.row_count and is_corruption_error(error, location)):
                raise
            command = _REBUILD_COMMANDS[self.rebuilt_by]
            if isinstance(error, FileNotFoundError):
                raise DamagedFileError(f"{location} is missing. To rebuild it, run {command}.") from None
            raise DamagedFileError(
                f"{location} is damaged ({' '.join(str(error).split())}). "
                f"To rebuild it, delete the file and run {command}."
            ) from None

    def find_read_error(self, file: DataFile) -> DamagedFileError | None:
        """Read all of `file`, and return the error if it is missing or damaged."""
        try:
            deque(self.read(file), maxlen=0)
        except DamagedFileError as error:
            return error
        return None

    @contextmanager
    def translate_read_errors(self, snapshot: Snapshot | None = None) -> Iterator[None]:
        """Replace a read error of `to_dataset(snapshot)`, which names no file, with the file's `DamagedFileError`."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            if self.rebuilt_by and is_corruption_error(error, self.location):
                for file in (snapshot or self.load_snapshot()).files:
                    if corruption := self.find_read_error(file):
                        raise corruption from None
            raise

    def iter_batches(
        self, snapshot: Snapshot, names: Sequence[str] | None = None, condition: pc.Expression | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of the rows of `snapshot` that satisfy `condition`."""
        with self.translate_read_errors(snapshot):
            yield from self.to_dataset(snapshot).to_batches(names, condition)

    def read_columns(self, file: DataFile, names: Sequence[str]) -> pa.Table:
        """Return the columns `names` for all rows of `file`. Use it only for narrow columns."""
        with self._open_parquet(file) as parquet:
            return self._fill_missing_columns(parquet.read(names, use_threads=False), names)

    def read(
        self, file: DataFile, names: Sequence[str] | None = None, row_mask: pa.Array | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows of `file`, one row group at a time.

        Args:
            file: A data file of this table.
            names: The columns to read, or None for all.
            row_mask: bool (file.row_count,), or None for all rows. Row groups without a selected row are not read.
        """
        names = self.schema.names if names is None else names
        with self._open_parquet(file) as parquet:
            row_offset = 0
            for group_index in range(parquet.num_row_groups):
                group_row_count = parquet.metadata.row_group(group_index).num_rows
                group_mask = None if row_mask is None else row_mask.slice(row_offset, group_row_count)
                row_offset += group_row_count
                if group_mask is None or group_mask.true_count:
                    rows = self._fill_missing_columns(
                        parquet.read_row_group(group_index, names, use_threads=False), names
                    )
                    yield (
                        rows
                        if group_mask is None or group_mask.true_count == group_row_count
                        else rows.filter(group_mask)
                    )

    def build_id_mask(self, file: DataFile, ids: Iterable[str]) -> pa.Array:
        """Return a bool per row of `file`: whether its id is in `ids`."""
        return pc.is_in(self.read_columns(file, ["id"])["id"].combine_chunks(), pa.array(ids, pa.string()))

    def to_dataset(self, snapshot: Snapshot | None = None) -> pyarrow.dataset.Dataset:
        """Return a dataset of the live rows. Reading the directory would also return replaced and uncommitted rows."""
        import pyarrow.dataset

        paths = [(self.location / file.name).path for file in (snapshot or self.load_snapshot()).files]
        file_format = pyarrow.dataset.ParquetFileFormat(page_checksum_verification=True)
        return pyarrow.dataset.FileSystemDataset.from_paths(paths, self.schema, file_format, self.location.filesystem)

    def scan_columns(
        self, names: Sequence[str], snapshot: Snapshot | None = None, min_batch_rows: int = 1
    ) -> Iterator[pa.Table]:
        """Yield the narrow columns `names` of the whole table, in batches.

        Args:
            names: The columns to read.
            snapshot: The version to read, or None for the current one.
            min_batch_rows: The minimum row count of every batch but the last.
        """
        batches = self.to_dataset(snapshot).to_batches(columns=list(names), fragment_readahead=16)
        yield from map(pa.Table.from_batches, batch_by_size(batches, len, min_batch_rows))
