"""Remove the corrupt parts of derived tables, so that the next update recomputes those rows."""

import logging
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from medspark.core.errors import DamagedFileError
from medspark.engine.commit import retry_on_conflict
from medspark.spark.cluster import Cluster
from medspark.workspace.archive import copy_results_to_archive
from medspark.workspace.integrity import TableCorruption, find_table_corruption, record_rebuild_started
from medspark.workspace.models import ModelRecord, open_occurrences_table, open_scores_table
from medspark.workspace.table import DataFile, Snapshot, Table
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

_VERIFIED_FILE = "_verified.json"
"""The modification time, by name, of each data file that was modified after its commit and then found intact."""


def repair_table(cluster: Cluster, table: Table) -> None:
    """Replace a corrupt log with an empty one, and remove missing or corrupt data files from the log."""
    try:
        snapshot = table.load_snapshot()
    except DamagedFileError as error:
        report_rebuild(error)
        (table.location / "_delta_log").delete_recursively()
        table.load_snapshot(create=True)
        return
    errors = _find_corrupt_files(cluster, table, snapshot)
    for file in _remove_files(table, errors):
        report_rebuild(errors[file])


def repair_results(cluster: Cluster, workspace: Workspace, model: ModelRecord) -> list[str]:
    """Repair the model's scores and occurrences, which also have a change log. Return a warning per corrupt table."""
    tables = (open_scores_table(workspace, model), open_occurrences_table(workspace, model))
    corruptions = {
        table: corruption
        for table in tables
        if (corruption := _find_result_corruption(cluster, workspace, model, table))
    }
    if not corruptions:
        return []
    # The lost rows cannot be retracted, so the cursors of `export --since` into a corrupt table become invalid.
    copy_results_to_archive(
        workspace, model, [table for table in tables if table not in corruptions], datetime.now(UTC)
    )
    for table, corruption in corruptions.items():
        if corruption.lost_files is None:
            table.location.delete_recursively()
        record_rebuild_started(table)
        _remove_files(table, corruption.lost_files or ())
    return [f"{corruption.message} The lost rows are scored again." for corruption in corruptions.values()]


def report_rebuild(error: DamagedFileError) -> None:
    log.warning("%s Its content is being rebuilt.", _strip_remedy(error))


def _strip_remedy(error: DamagedFileError) -> str:
    """Return the error's message without its remedy."""
    return str(error).partition(" To rebuild it")[0]


def _find_result_corruption(
    cluster: Cluster, workspace: Workspace, model: ModelRecord, table: Table
) -> TableCorruption | None:
    """Return the corruption that `find_table_corruption` detects, plus the data files that fail their checksums."""
    corruption = find_table_corruption(workspace, model, table)
    if corruption and corruption.lost_files is None:
        return corruption
    if not (errors := _find_corrupt_files(cluster, table, table.load_snapshot())):
        return corruption
    if corruption:
        return TableCorruption(corruption.message, [*errors, *(corruption.lost_files or ())])
    return TableCorruption(_strip_remedy(next(iter(errors.values()))), list(errors))


def _find_corrupt_files(cluster: Cluster, table: Table, snapshot: Snapshot) -> dict[DataFile, DamagedFileError]:
    """Return the read error of each missing or corrupt data file.

    Only the files whose size or modification time has changed since their commit are read.
    """
    infos = {info.base_name: info for info in table.location.list_directory()}
    commit_times_ms = snapshot.get_commit_times_ms()
    verified_mtimes_ns: dict[str, int] = {}
    with suppress(ValueError):
        verified_mtimes_ns = (table.location / _VERIFIED_FILE).read_json() or {}

    def is_unmodified(file: DataFile) -> bool:
        if (info := infos.get(file.name)) is None or info.size != file.size:
            return False
        return bool(
            info.mtime_ns // 1_000_000 <= commit_times_ms[file.name]
            or verified_mtimes_ns.get(file.name) == info.mtime_ns
        )

    modified_files = [file for file in snapshot.files if not is_unmodified(file)]
    if not modified_files:
        return {}
    results = zip(modified_files, cluster.map_items(table.find_read_error, modified_files), strict=True)
    errors = {file: error for file, error in results if error}
    intact_names = {file.name for file in snapshot.files if file not in errors} & infos.keys()
    (table.location / _VERIFIED_FILE).write_json({name: infos[name].mtime_ns for name in intact_names})
    return errors


def _remove_files(table: Table, files: Collection[DataFile]) -> list[DataFile]:
    """Remove `files` from the log, and return those that were live. A concurrent run has replaced the others."""
    return retry_on_conflict(table, partial(_commit_removal, table, files)) if files else []


def _commit_removal(table: Table, files: Collection[DataFile], snapshot: Snapshot) -> list[DataFile]:
    if live_files := [file for file in snapshot.files if file in files]:
        table.commit_files(snapshot, [], live_files)
    return live_files
