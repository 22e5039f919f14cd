"""Read-only copies of dropped or rebuilt results, from which `export --since` computes retractions.

`models/_history/MODEL-GENERATION/` contains `archive.json`, and the live files and the change log of each table. A
model's generation is the number of times that its results were dropped before. `compact --keep-days` deletes the
archives.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from medspark.core.location import Location
from medspark.workspace.change_log import list_history_files, load_drop_times, record_drop
from medspark.workspace.models import ModelRecord
from medspark.workspace.table import DataFile, Snapshot, Table
from medspark.workspace.workspace import Workspace


class TableVersion(NamedTuple):
    """A live or archived table at one version. `snapshot` has only its files."""

    table: Table
    snapshot: Snapshot
    version: int


class Archive(BaseModel):
    """The content of `archive.json`."""

    model_config = ConfigDict(validate_by_name=True)

    format: Annotated[int, Field(alias="format")] = 1
    model: Annotated[ModelRecord, Field(alias="model")]
    generation: Annotated[int, Field(alias="generation")]
    archived_at: Annotated[datetime, Field(alias="archived_at")]
    tables: Annotated[dict[str, tuple[int, list[DataFile]]], Field(alias="tables")]
    """The version and the live files of `scores` and `occurrences`. A corrupt or empty table is omitted."""

    def get_table_version(self, workspace: Workspace, live_table: Table) -> TableVersion | None:
        """Return the archived copy of `live_table`, or None if it was not archived."""
        if (table_type := live_table.location.parent.name) not in self.tables:
            return None
        version, files = self.tables[table_type]
        location = _get_directory(workspace, self.model.id, self.generation) / table_type
        return TableVersion(
            replace(live_table, location=location, rebuilt_by=None), Snapshot(handle=None, files=files), version
        )


def copy_results_to_archive(
    workspace: Workspace, model: ModelRecord, tables: Sequence[Table], archived_at: datetime
) -> None:
    """Copy the model's intact `tables` to an archive, and increment the model's generation.

    Tables that do not exist are skipped. `delete_expired_archives` compares `archived_at` with its cutoff.
    """
    generation = len(load_drop_times(workspace, model.id))
    directory, archived_tables = _get_directory(workspace, model.id, generation), {}
    for table in tables:
        if (snapshot := table.load_snapshot()).handle is not None:
            table_type = table.location.parent.name
            for name in (*(file.name for file in snapshot.files), *list_history_files(table)):
                _copy_file(table.location / name, directory / table_type / name)
            archived_tables[table_type] = (snapshot.version, snapshot.files)
    if archived_tables:
        archive = Archive(model=model, generation=generation, archived_at=archived_at, tables=archived_tables)
        (directory / "archive.json").write(archive.model_dump_json(by_alias=True).encode())
    record_drop(workspace, model.id)


def load_archive(workspace: Workspace, model_id: str, generation: int) -> Archive | None:
    """Return the archive of the model's `generation`, or None if it does not exist."""
    return _read_archive(_get_directory(workspace, model_id, generation))


def delete_expired_archives(workspace: Workspace, cutoff: datetime) -> int:
    """Delete the archives with `archived_at` up to `cutoff`, and incomplete ones that are older. Return the count."""
    root, deleted_count = get_archive_root(workspace), 0
    for child in root.list_directory():
        directory = root / child.base_name
        if archive := _read_archive(directory):
            is_expired = archive.archived_at <= cutoff
        else:
            is_expired = all(info.mtime < cutoff for info in directory.list_directory(recursive=True) if info.is_file)
        if is_expired:
            (directory / "archive.json").delete_recursively()  # First, so that a partly deleted archive is never read.
            directory.delete_recursively()
            deleted_count += 1
    return deleted_count


def delete_archives(workspace: Workspace, predicate: Callable[[Archive], bool]) -> None:
    """Delete the archives that satisfy `predicate`."""
    root = get_archive_root(workspace)
    for directory in (root / child.base_name for child in root.list_directory()):
        if (archive := _read_archive(directory)) and predicate(archive):
            directory.delete_recursively()


def get_archive_root(workspace: Workspace) -> Location:
    return workspace.get_directory("models") / "_history"


def _get_directory(workspace: Workspace, model_id: str, generation: int) -> Location:
    return get_archive_root(workspace) / f"{model_id}-{generation}"


def _read_archive(directory: Location) -> Archive | None:
    file = directory / "archive.json"
    return Archive.model_validate_json(file.read()) if file.is_file() else None


def _copy_file(source: Location, target: Location) -> None:
    if target.is_local:
        os.makedirs(target.parent.path, exist_ok=True)
    source.filesystem.copy_file(source.path, target.path)
    target.flush_to_disk()
