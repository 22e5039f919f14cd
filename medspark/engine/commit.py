"""The single write path: executors write and rewrite files, and the driver commits them atomically."""

import random
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.errors import MedsparkError
from medspark.core.progress import track_progress
from medspark.spark.cluster import Cluster
from medspark.workspace.change_log import record_changes
from medspark.workspace.table import ConflictError, DataFile, Snapshot, Table

CHANGES_SCHEMA = pa.schema(dict.fromkeys(("id", "new_id", "uri", "revision", "source"), pa.string()))
"""Changes to rows, by id. A row with a null `new_id` is deleted; the others are updated with the non-null values."""

_MAX_COMMIT_ATTEMPTS = 30
_MAX_FILES_PER_TASK_ITEM = 8


def build_delete_rows(ids: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return rows of `CHANGES_SCHEMA` that delete `ids`."""
    return pa.table([ids, *[pa.nulls(len(ids), pa.string())] * (len(CHANGES_SCHEMA) - 1)], schema=CHANGES_SCHEMA)


def read_with_row_positions(table: Table, file: DataFile, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the narrow `columns` of `file`, with its name as `containing_file` and each row's index as `row`."""
    rows = table.read_columns(file, columns)
    yield rows.append_column("containing_file", pa.repeat(file.name, len(rows))).append_column(
        "row", pa.arange(0, len(rows))
    )


def build_row_position_schema(table: Table, columns: Sequence[str]) -> pa.Schema:
    """Return the schema of the rows that `read_with_row_positions` yields."""
    return pa.schema(
        [*(table.schema.field(name) for name in columns), ("containing_file", pa.string()), ("row", pa.int64())]
    )


def try_commit(
    cluster: Cluster,
    table: Table,
    snapshot: Snapshot,
    added: Sequence[DataFile],
    candidate_files: Sequence[DataFile],
    changes: Callable[[], pa.Table],
) -> None:
    """Add files and apply row changes in one commit. Raises `ConflictError` if another writer committed first.

    Args:
        cluster: Rewrites the affected files.
        table: The table to change.
        snapshot: The version that the commit is based on.
        added: New files to add.
        candidate_files: The live files that may contain changed ids. Only those that do are rewritten.
        changes: Returns rows of `CHANGES_SCHEMA`. It is called on the executors.
    """
    files_per_item = max(1, min(_MAX_FILES_PER_TASK_ITEM, len(candidate_files) // cluster.slot_count))
    items = [
        candidate_files[start_index : start_index + files_per_item]
        for start_index in range(0, len(candidate_files), files_per_item)
    ]
    rewritten = [
        pair
        for pairs in cluster.map_items(partial(_rewrite_files, table, snapshot.version + 1, changes), items)
        for pair in pairs
    ]
    replacements = [file for _, files in rewritten for file in files]
    if added or rewritten:
        if added and table.keeps_history:
            record_changes(table, snapshot.version + 1, new_ids=_read_delete_rows(table, added)["id"])
        try:
            table.commit_files(
                snapshot, [*added, *replacements], [old_file for old_file, _ in rewritten], has_new_rows=bool(added)
            )
        except ConflictError:
            for file in replacements:
                (table.location / file.name).delete_recursively()
            raise


def retry_on_conflict[T](table: Table, attempt: Callable[[Snapshot], T]) -> T:
    """Call `attempt` with a new snapshot until it raises no `ConflictError`, and return its result.

    Raises `MedsparkError` after `_MAX_COMMIT_ATTEMPTS` conflicts.
    """
    for attempt_index in range(_MAX_COMMIT_ATTEMPTS):
        try:
            return attempt(table.load_snapshot(create=True))
        except ConflictError:
            time.sleep(random.uniform(0, 0.1 * (attempt_index + 1)))
    raise MedsparkError(
        f"{_MAX_COMMIT_ATTEMPTS} attempts to commit to {table.location} conflicted with other runs. "
        "Retry when they have finished."
    )


class BatchCommitter:
    """Commits one run's files to a table in batches. Each commit replaces existing rows that have the same ids."""

    def __init__(self, cluster: Cluster, table: Table, planned: Snapshot, tasks_per_slot: int) -> None:
        self._cluster, self._table, self._tasks_per_slot = cluster, table, tasks_per_slot
        self._known_file_names = {file.name for file in planned.files}

    def run[T, U](
        self,
        title: str,
        tasks: Sequence[T],
        work: Callable[[datetime, T], U],
        *,
        count_videos: Callable[[T], int],
        get_written_files: Callable[[U], Sequence[DataFile]],
        get_containing_files: Callable[[T], Collection[str]] = lambda task: (),
    ) -> Iterator[list[U]]:
        """Run `tasks` in batches, and yield each batch's results after committing its files.

        Args:
            title: The description of the progress bar.
            tasks: The work items. A batch has `tasks_per_slot` of them per executor slot.
            work: Runs on an executor, with the batch's start time by the driver's clock, and one task.
            count_videos: Returns a task's number of videos, for the progress bar.
            get_written_files: Returns the files to commit from a task's result.
            get_containing_files: Returns the names of the files in the planned snapshot that contain a task's ids.
        """
        completed_count = 0
        with track_progress(title, sum(map(count_videos, tasks)), "videos") as report_progress:
            while tasks:
                # Recomputed per batch, since a cluster can grow.
                batch_size = self._tasks_per_slot * self._cluster.slot_count
                batch, tasks = tasks[:batch_size], tasks[batch_size:]
                report_batch_progress = partial(
                    lambda offset, video_count: report_progress(offset + video_count), completed_count
                )
                results = self._cluster.map_items(
                    partial(work, datetime.now(UTC)),
                    batch,
                    task_count=batch_size,
                    report_progress=report_batch_progress,
                    get_weight=count_videos,
                )
                added = [file for result in results for file in get_written_files(result)]
                self.commit_batch(
                    added, {containing_file for task in batch for containing_file in get_containing_files(task)}
                )
                completed_count += sum(map(count_videos, batch))
                yield results

    def commit_batch(self, added: Sequence[DataFile], containing_files: Collection[str]) -> None:
        """Commit `added`, and delete older rows with the same ids.

        Those rows are in `containing_files`, according to the plan, or in files that other runs committed after it.
        """
        table = self._table

        def commit_on_snapshot(snapshot: Snapshot) -> None:
            candidate_files = [
                file
                for file in snapshot.files
                if file.name in containing_files or file.name not in self._known_file_names
            ]
            try_commit(self._cluster, table, snapshot, added, candidate_files, partial(_read_delete_rows, table, added))

        if added:
            retry_on_conflict(table, commit_on_snapshot)
            self._known_file_names.update(file.name for file in added)


def _read_delete_rows(table: Table, files: Iterable[DataFile]) -> pa.Table:
    return build_delete_rows(pa.concat_tables(table.read_columns(file, ["id"]) for file in files)["id"])


def _rewrite_files(
    table: Table, version: int, read_changes: Callable[[], pa.Table], files: Sequence[DataFile]
) -> list[tuple[DataFile, list[DataFile]]]:
    """Apply the changes to `files`. Return each affected file with its replacement (none if no row remains)."""
    changes = read_changes()
    rewritten = []
    for file in files:
        ids = table.read_columns(file, ["id"])["id"].combine_chunks()
        file_changes = changes.filter(pc.is_in(changes["id"], ids))
        if file_changes.num_rows:
            keep_mask = pc.invert(
                pc.is_in(ids, file_changes.filter(file_changes["new_id"].is_null())["id"].combine_chunks())
            )
            moves = file_changes.filter(file_changes["new_id"].is_valid())
            if table.keeps_history:
                old_rows = pa.concat_tables(
                    table.read(file, row_mask=pc.is_in(ids, file_changes["id"].combine_chunks()))
                )
                record_changes(table, version, old_rows=old_rows, new_ids=moves["new_id"])
            rewritten.append(
                (file, table.write(_apply_moves(rows, moves) for rows in table.read(file, row_mask=keep_mask)))
            )
    return rewritten


def _apply_moves(rows: pa.Table, moves: pa.Table) -> pa.Table:
    if moves.num_rows:
        row_moves = moves.take(pc.index_in(rows["id"], moves["id"].combine_chunks()))
        for name in {"id", "uri", "revision", "source"}.intersection(rows.column_names):
            values = pc.coalesce(row_moves["new_id" if name == "id" else name], rows[name])
            rows = rows.set_column(rows.schema.get_field_index(name), name, values)
    return rows
