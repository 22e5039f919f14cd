"""Remove deleted videos from every table, and delete the files that still hold their rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medspark.core.location import Location
from medspark.engine.commit import build_delete_rows, retry_on_conflict, try_commit
from medspark.engine.run import RunContext
from medspark.indexing.derived_tables import DERIVED_TABLES, list_derived_tables
from medspark.maintenance.compact import delete_unreferenced_files
from medspark.maintenance.video_lookup import DeletedVideos, list_history_files
from medspark.workspace.statistics import save_statistics
from medspark.workspace.table import Snapshot, Table


def delete_rows(run: RunContext, videos: DeletedVideos) -> dict[str, int]:
    """Delete the rows of `videos` from all tables. Return the deleted live row counts, by workspace directory.

    The index's replaced files are deleted last, so that a repeated call can find the videos of an interrupted one.
    """
    workspace, row_counts = run.workspace, Counter[str]()
    tables = [*list_derived_tables(workspace), workspace.index]
    changes = build_delete_rows(pa.array(sorted(videos.uris_by_id), pa.string()))

    def commit_removals(table: Table, snapshot: Snapshot) -> None:
        try_commit(run.cluster, table, snapshot, [], snapshot.files, lambda: changes)

    for table in reversed(tables):  # Start with the index, so that no derived table is refilled from it.
        if row_count := table.load_snapshot().row_count:
            retry_on_conflict(table, partial(commit_removals, table))
            directory = table.location if table == workspace.index else table.location.parent
            row_counts[directory.name] += row_count - table.load_snapshot().row_count
    run.cluster.map_items(partial(_redact_history, videos.ids), list(list_history_files(workspace)))
    delete_unreferenced_files(run, tables, keep_hours=0)
    _delete_orphaned_tables(run, tables)
    save_statistics(workspace)
    return dict(+row_counts)


def _redact_history(video_ids: Collection[str], file: Location) -> None:
    """Set the videos' URIs and revisions to null. Their scores and times are kept, to determine retractions."""
    content = pa.BufferReader(file.read())
    is_deleted = pc.is_in(pq.read_table(content, columns=["id"])["id"], pa.array(video_ids, pa.string()))
    if pc.any(is_deleted).as_py():
        rows = pq.read_table(content)
        for name in {"uri", "revision"}.intersection(rows.column_names):
            rows = rows.set_column(rows.schema.get_field_index(name), name, pc.if_else(is_deleted, None, rows[name]))
        with file.open_atomic_writer() as output:
            pq.write_table(rows, output, compression="zstd")


def _delete_orphaned_tables(run: RunContext, tables: Sequence[Table]) -> None:
    """Delete the tables that a killed run left behind, and the temporary files of interrupted writes."""
    workspace, locations = run.workspace, {table.location for table in tables}
    for directory in (
        directory for table_type in DERIVED_TABLES for directory in table_type.list_directories(workspace)
    ):
        for info in directory.list_directory():
            if not info.is_file and directory / info.base_name not in locations:
                (directory / info.base_name).delete_recursively()
    started = datetime.now(UTC).replace(microsecond=0)
    for directory in map(workspace.get_directory, ("models", "metrics", "bases")):
        for info in directory.list_directory():
            if info.base_name.startswith(".") and info.base_name.endswith(".tmp") and info.mtime < started:
                (directory / info.base_name).delete_recursively()
