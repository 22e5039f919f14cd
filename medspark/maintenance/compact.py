"""`compact`: merge small files and delete unreferenced ones, without disturbing concurrent runs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from math import ceil, inf
from typing import Unpack

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.core.results import CompactCounts, CompactResult
from medspark.engine.commit import retry_on_conflict
from medspark.engine.run import RunContext, start_run
from medspark.indexing.derived_tables import DERIVED_TABLES, list_derived_tables
from medspark.maintenance.retention import delete_expired_records, drop_models
from medspark.spark.cluster import Cluster
from medspark.workspace.runs import list_active_runs, redact_stored_runs
from medspark.workspace.sidecar_files import list_referenced_sidecar_files, list_sidecar_files_before
from medspark.workspace.statistics import save_statistics
from medspark.workspace.table import DataFile, Snapshot, Table
from medspark.workspace.workspace import Workspace

_TARGET_FILE_BYTES = 96 << 20
_MAX_MERGE_FRACTION, _MIN_MERGE_BUDGET_BYTES = 0.5, 256 << 10


def compact(
    workspace: PathLike,
    *,
    keep_hours: float = 24,
    keep_models: int | None = None,
    keep_days: float | None = None,
    **options: Unpack[Options],
) -> CompactResult:
    """Merge small data files, delete files that have been unreferenced for `keep_hours`, and return the counts.

    Files that an active run may need are kept.
    `keep_models` drops all but that number of the newest models. The current and the served model are always kept.
    `keep_days` deletes run summaries and reports that are older than that, and the data that `export --since` reads:
    the tables' change logs, and the archived rows of dropped models.
    """
    if not 0 <= keep_hours <= 1e6:
        raise UserError(f"{format_option('keep_hours')} must be between 0 and 1,000,000 hours, but is {keep_hours!r}.")
    if keep_days is not None and not 0 <= keep_days <= 1e5:
        raise UserError(f"{format_option('keep_days')} must be between 0 and 100,000 days, but is {keep_days!r}.")
    if keep_models is not None and not (isinstance(keep_models, int) and keep_models >= 1):
        raise UserError(f"{format_option('keep_models')} must be an integer of at least 1, but is {keep_models!r}.")
    started = datetime.now(UTC)
    with start_run("compact", workspace, options) as run:
        run.workspace.prepare_index_update()
        dropped_ids = [] if keep_models is None else _drop_models(run, keep_models, keep_hours, started)
        tables, deleted_count = _list_intact_tables(run), 0
        redact_stored_runs(run.workspace)
        if keep_days is not None:
            deleted_count += delete_expired_records(
                run.workspace, tables, _get_safe_cutoff(run, started - timedelta(days=keep_days))
            )
        # Delete first, because merging needs free disk space.
        deleted_count += delete_unreferenced_files(run, tables, keep_hours)
        merged_groups = [
            group for table in tables for group in _merge_small_files(run.cluster, table, is_limited=keep_hours > 0)
        ]
        if merged_groups and not keep_hours:
            deleted_count += delete_unreferenced_files(run, tables, keep_hours)
        save_statistics(run.workspace)
        counts: CompactCounts = {
            "merged": sum(map(len, merged_groups)),
            "into": len(merged_groups),
            "deleted": deleted_count,
            "dropped_models": dropped_ids,
        }
        return {**run.record_result(counts), **counts}


def _list_intact_tables(run: RunContext) -> list[Table]:
    """Return the workspace's tables, except corrupt result tables, whose logs cannot identify unreferenced files."""
    workspace = run.workspace
    errors_by_table = {
        table: message
        for table_type in DERIVED_TABLES
        for table, message in table_type.find_damaged_tables(workspace).items()
    }
    run.add_warnings([f"{message} The table is not compacted." for message in errors_by_table.values()])
    return [workspace.index, *(table for table in list_derived_tables(workspace) if table not in errors_by_table)]


def _get_safe_cutoff(run: RunContext, cutoff: datetime) -> datetime:
    """Return `cutoff`, or the earliest start time of another active run if that is earlier.

    An active run may read any file that became unreferenced, and commit any file that was written, since it started.
    """
    start_times = [started for run_id, started in list_active_runs(run.workspace).items() if run_id != run.id]
    return min([cutoff, *start_times])


def _drop_models(run: RunContext, keep_count: int, keep_hours: float, started: datetime) -> list[str]:
    if other_run_ids := sorted(set(list_active_runs(run.workspace)) - {run.id}):
        run.add_warnings([f"No model is dropped, because run {other_run_ids[0]} is active and may need it."])
        return []
    return drop_models(run.workspace, keep_count, datetime.now(UTC) - timedelta(hours=keep_hours), started)


def delete_unreferenced_files(run: RunContext, tables: Sequence[Table], keep_hours: float) -> int:
    """Delete and count the files that have been unreferenced for `keep_hours`, and that no active run can need."""
    now = datetime.now(UTC)
    cutoff = _get_safe_cutoff(run, now - timedelta(hours=keep_hours))
    deleted_count = _delete_locations(
        _iter_abandoned_directories(run.workspace, cutoff, list_active_runs(run.workspace))
    )
    for table_type in DERIVED_TABLES:
        deleted_count += _delete_locations(table_type.list_replaced_tables(run.workspace, cutoff))
    for table in tables:
        deleted_count += _delete_locations(_iter_unreferenced_files(table, cutoff, now))
        deleted_count += _delete_locations(_list_unreferenced_sidecars(run.cluster, table, cutoff))
    return deleted_count


def _group_small_files(files: Sequence[DataFile], max_total_bytes: float) -> Iterator[list[DataFile]]:
    """Yield groups of small files in ascending size. The total size of all groups is at most `max_total_bytes`."""
    group: list[DataFile] = []
    group_bytes = total_bytes = 0
    for file in sorted(files, key=lambda file: file.size):
        total_bytes += file.size
        if file.size >= _TARGET_FILE_BYTES / 2 or total_bytes > max_total_bytes:
            break
        if group_bytes + file.size > _TARGET_FILE_BYTES:
            yield group
            group, group_bytes = [], 0
        group.append(file)
        group_bytes += file.size
    if len(group) > 1:
        yield group


def _concatenate_files(table: Table, files: Sequence[DataFile]) -> list[DataFile]:
    return table.write(rows for file in files for rows in table.read(file))


def _merge_small_files(cluster: Cluster, table: Table, *, is_limited: bool) -> list[list[DataFile]]:
    """Merge groups of small files, and return the committed groups. A group that another run changed is skipped.

    The original files stay on disk until they expire, beside those that the next `index` replaces. `is_limited`
    restricts the merge to half of the table, which keeps disk usage under three times the table's live size.
    """
    files = table.load_snapshot().files
    max_total_bytes = (
        max(_MAX_MERGE_FRACTION * sum(file.size for file in files), _MIN_MERGE_BUDGET_BYTES) if is_limited else inf
    )
    groups = list(_group_small_files(files, max_total_bytes))
    written_files = cluster.map_items(partial(_concatenate_files, table), groups, task_count=len(groups))
    valid_indices: list[int] = []

    def commit_groups(snapshot: Snapshot) -> None:
        live_files = set(snapshot.files)
        valid_indices[:] = [index for index, group in enumerate(groups) if live_files.issuperset(group)]
        if valid_indices:
            table.commit_files(
                snapshot,
                [file for index in valid_indices for file in written_files[index]],
                [file for index in valid_indices for file in groups[index]],
            )

    if groups:
        retry_on_conflict(table, commit_groups)
    return [groups[index] for index in valid_indices]


def _delete_locations(locations: Iterable[Location]) -> int:
    location_list = list(locations)
    for location in location_list:
        location.delete_recursively()
    return len(location_list)


def _iter_unreferenced_files(table: Table, cutoff: datetime, now: datetime) -> Iterator[Location]:
    for name in table.list_unreferenced_files(ceil((now - cutoff) / timedelta(hours=1))):
        file = table.location / name
        if (modified_at := file.get_file_info().mtime) and modified_at < cutoff:
            yield file


def _list_unreferenced_sidecars(cluster: Cluster, table: Table, cutoff: datetime) -> list[Location]:
    """Return the sidecar files older than `cutoff` that no data file references: live, replaced or uncommitted.

    A data file that is still being written cannot be read. It can reference an old sidecar file only by copying the
    reference from the file that it replaces, which is kept while the writing run is active.
    """
    old_paths = list_sidecar_files_before(table, cutoff)
    if not old_paths:
        return []
    live_names = {file.name for file in table.load_snapshot().files}
    referenced_paths = cluster.map_items(
        lambda file: list_referenced_sidecar_files(table, file, is_live=file.name in live_names),
        table.list_directory_files(),
    )
    return [table.location / path for path in sorted(old_paths.difference(*referenced_paths))]


def _iter_abandoned_directories(
    workspace: Workspace, cutoff: datetime, active_run_ids: Collection[str]
) -> Iterator[Location]:
    """Yield the scratch and checkpoint directories of killed runs that were last modified before `cutoff`."""
    for name in ("scratch", "checkpoints"):
        directory = workspace.get_directory(name)
        for child in directory.list_directory():
            if child.is_file or child.base_name in active_run_ids:
                continue
            location = directory / child.base_name
            modification_times = [
                info.mtime for info in (child, *location.list_directory(recursive=True)) if info.mtime
            ]
            if modification_times and max(modification_times) < cutoff:
                yield location
