"""The rows that each commit changed in a result table, from which `export --since` derives a consumer's state.

The Delta log is insufficient, because `compact` deletes the files that old versions reference. Before each commit, the
rows that it replaces, renames or removes are written to `_history/`, as is the id of each row that it adds. An entry
correctly describes the version before its own, even if its commit failed.
"""

import re
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medspark.core.location import Location
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace


class _Entry(NamedTuple):
    """A file of the change log. Entries sort by version, and within a version old rows precede new ids."""

    version: int
    is_new_ids: bool
    written_us: int
    file: Location


def record_changes(table: Table, version: int, *, new_ids: pa.ChunkedArray, old_rows: pa.Table | None = None) -> None:
    """Append entries to the table's change log. A commit may call this several times.

    Args:
        table: The table that is about to change.
        version: The version that the commit will create.
        new_ids: The ids that the commit adds.
        old_rows: The rows that it replaces, renames or removes, with their values before the commit.
    """
    for entry_type, rows in (("old", old_rows), ("new", pa.table({"id": new_ids}))):
        if rows is not None and rows.num_rows:
            name = f"{version}-{entry_type}-{time.time_ns() // 1000}-{uuid.uuid4().hex}.parquet"
            content = pa.BufferOutputStream()
            pq.write_table(rows, content, compression="zstd")
            (table.location / "_history" / name).write(content.getvalue().to_pybytes())


def _iter_entries(table: Table) -> Iterator[_Entry]:
    directory = table.location / "_history"
    for info in directory.list_directory():
        if match := re.fullmatch(r"(\d+)-(old|new)-(\d+)-\w+\.parquet", info.base_name):
            yield _Entry(
                version=int(match[1]),
                is_new_ids=match[2] == "new",
                written_us=int(match[3]),
                file=directory / info.base_name,
            )


def list_history_files(table: Table) -> list[str]:
    """Return the paths of the change log's files, relative to the table's directory."""
    names = (info.base_name for info in (table.location / "_history").list_directory())
    return [f"_history/{name}" for name in names if not name.startswith(".")]


def get_oldest_version(table: Table) -> int:
    """Return the earliest version for which the log still has all subsequent changes, or -1 if none expired."""
    return _read_expiry_watermark(table)[0]


def _read_expiry_watermark(table: Table) -> tuple[int, int]:
    """Return the last version whose entries expired, and its write time in microseconds; or (-1, 0)."""
    record = (table.location / "_history" / "expired.json").read_json()
    return (record["version"], record["written_us"]) if record else (-1, 0)


def delete_expired_changes(table: Table, before: datetime) -> int:
    """Delete the entries of the versions that were completely written before `before`. Return the count."""
    committed_version, entries = table.load_snapshot().version, list(_iter_entries(table))
    recent_versions = (entry.version for entry in entries if entry.written_us >= before.timestamp() * 1e6)
    min_retained_version = min([committed_version + 1, *recent_versions])
    expired_entries = [entry for entry in entries if entry.version < min_retained_version]
    if expired_entries:
        version, written_us = max(
            [*((entry.version, entry.written_us) for entry in expired_entries), _read_expiry_watermark(table)]
        )
        (table.location / "_history" / "expired.json").write_json({"version": version, "written_us": written_us})
    for entry in expired_entries:
        entry.file.delete_recursively()
    return len(expired_entries)


def load_drop_times(workspace: Workspace, model_id: str) -> list[datetime]:
    """Return the times when the model's results were dropped or rebuilt. Table versions may restart at each."""
    return list(map(datetime.fromisoformat, _get_drops_file(workspace, model_id).read_json() or []))


def record_drop(workspace: Workspace, model_id: str) -> None:
    drop_times = [*load_drop_times(workspace, model_id), datetime.now(UTC)]
    _get_drops_file(workspace, model_id).write_json([drop_time.isoformat() for drop_time in drop_times])


def _get_drops_file(workspace: Workspace, model_id: str) -> Location:
    return workspace.get_directory("models") / f"{model_id}.dropped.json"


def read_changes_between(table: Table, from_version: int, to_version: int, columns: list[str]) -> pa.Table:
    """Return one row per id that changed between two versions, with its values at `from_version`.

    Args:
        table: A table with `keeps_history`.
        from_version: The exclusive lower bound.
        to_version: The inclusive upper bound.
        columns: The columns to read, starting with `id`. The others are null for an id that had no row at
            `from_version`.
    """
    batches = [table.schema.empty_table().select(columns)]
    for entry in sorted(entry for entry in _iter_entries(table) if from_version < entry.version <= to_version):
        with pq.ParquetFile(entry.file.path, filesystem=entry.file.filesystem) as file:
            batches.append(file.read(["id"] if entry.is_new_ids else columns))
    rows = pa.concat_tables(batches, promote_options="default")
    ids = rows["id"].combine_chunks()
    return rows.take(pc.index_in(ids.unique(), ids))
