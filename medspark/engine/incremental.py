"""The update loop of every derived table: compare it with the index, remove stale rows and compute missing ones."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.location import Location
from medspark.engine.commit import (
    BatchCommitter,
    build_delete_rows,
    build_row_position_schema,
    read_with_row_positions,
    retry_on_conflict,
    try_commit,
)
from medspark.engine.derived_table import KEY_COLUMNS, DerivedTable, RowFailure, TableUpdate
from medspark.spark.cluster import Cluster
from medspark.spark.join import join_by_id
from medspark.workspace.index_table import build_has_features_mask
from medspark.workspace.spill import read_spill_files, write_spill_file
from medspark.workspace.table import DataFile, Snapshot, Table


class RowSelection(NamedTuple):
    """A subset of the rows of an index file. Bit n of `bits` selects row n, which keeps a plan small."""

    file: DataFile
    bits: int
    bits_by_table: tuple[int, ...] = ()
    """If one pass fills several tables, the bitmask of the rows that each table is missing."""

    def to_mask(self, table_index: int | None = None) -> pa.Array:
        """Return a bool per row of the file: whether it is selected, or whether table `table_index` is missing it."""
        bits = self.bits if table_index is None else self.bits_by_table[table_index]
        packed = np.frombuffer(bits.to_bytes(self.file.row_count // 8 + 1, "little"), np.uint8)
        return pa.array(np.unpackbits(packed, count=self.file.row_count, bitorder="little").astype(bool))


class TaskOutput(NamedTuple):
    """The result of one task."""

    files: list[list[DataFile]]
    """The written files, per table."""
    failure: str | None = None
    """The message of the task's first `RowFailure`."""


@dataclass(frozen=True, kw_only=True)
class TableDiff:
    """The difference between a derived table and the index."""

    table: Table
    snapshot: Snapshot
    index_snapshot: Snapshot
    missing_rows: list[RowSelection]
    """The indexed videos with audio that have no row in the table."""
    containing_files: dict[str, Sequence[DataFile]]
    """For each index file, the table's files that contain its videos' rows."""
    stale_spill_files: list[Location]
    """Spill files with the delete rows for the videos that changed or were removed."""
    stale_files: set[str]
    """The names of the table's files that contain stale rows."""
    counts: Counter[str]
    """The video counts under the keys `lacking` (no row in the table), `unchanged` and `no_sound`."""


@dataclass(frozen=True, kw_only=True)
class CompletedUpdate(TableUpdate):
    initial_diff: TableDiff
    """The diff of the last of the `tables` before the update. `written_count` also refers to that table."""
    first_failure: str | None


class _BucketDiff(NamedTuple):
    missing_bits: Counter[str]
    file_pairs: set[tuple[str, str]]
    stale: list[Location]
    stale_files: set[str]
    counts: Counter[str]


def update_derived_table(
    cluster: Cluster, derived: DerivedTable, indexed: Snapshot | None, *, task_videos: int, wave_tasks: int
) -> CompletedUpdate:
    """Remove the stale rows of `derived.tables`, and compute the missing ones in one pass over the videos.

    Args:
        cluster: Runs `derived.compute_rows`.
        derived: The table to update.
        indexed: The snapshot of the index to match, or None for the current one.
        task_videos: The approximate maximum number of videos per task.
        wave_tasks: The number of tasks per executor slot between two commits.
    """
    tables, diffs = derived.tables, []
    outdated_tables = [table for table in tables if not derived.has_current_version(table)]
    for table in reversed(tables):
        diff = diff_against_index(
            cluster, derived.workspace.index, table, indexed, is_outdated=table in outdated_tables
        )
        diffs.append(diff)
        indexed = diff.index_snapshot
    diffs.reverse()
    if any(diff.missing_rows for diff in diffs):
        derived.prepare_executors(cluster)
    for diff in diffs:
        if diff.stale_spill_files:
            retry_on_conflict(diff.table, partial(_delete_stale_rows, cluster, diff))
    for table in outdated_tables:
        derived.record_version(table)
    written_count, failure = _write_missing_rows(cluster, derived, diffs, task_videos, wave_tasks)
    last_diff = diffs[-1]
    return CompletedUpdate(
        index_snapshot=last_diff.index_snapshot,
        written_count=written_count,
        initial_diff=last_diff,
        first_failure=failure,
    )


def diff_against_index(
    cluster: Cluster, index: Table, table: Table, indexed: Snapshot | None = None, *, is_outdated: bool = False
) -> TableDiff:
    """Compare `table` with `indexed`, or with the current index. With `is_outdated`, every row is stale."""
    # The table is read first, so that none of its rows comes from a newer index than the one compared.
    snapshot = table.load_snapshot(create=True)
    indexed = indexed or index.load_snapshot()
    sides = [
        (
            build_row_position_schema(side, columns),
            [partial(read_with_row_positions, side, file, columns) for file in files],
        )
        for side, columns, files in (
            (index, (*KEY_COLUMNS, "status"), indexed.files),
            (table, KEY_COLUMNS, snapshot.files),
        )
    ]
    buckets = join_by_id(cluster, sides, partial(_diff_bucket, cluster.scratch, is_outdated))
    missing_bits = sum((bucket.missing_bits for bucket in buckets), Counter[str]())
    files_by_name, containing_files = {file.name: file for file in snapshot.files}, defaultdict(list)
    for index_file, table_file in sorted({pair for bucket in buckets for pair in bucket.file_pairs}):
        containing_files[index_file].append(files_by_name[table_file])
    return TableDiff(
        table=table,
        snapshot=snapshot,
        index_snapshot=indexed,
        missing_rows=[
            RowSelection(file=file, bits=missing_bits[file.name]) for file in indexed.files if missing_bits[file.name]
        ],
        containing_files=dict(containing_files),
        stale_spill_files=[file for bucket in buckets for file in bucket.stale],
        stale_files={name for bucket in buckets for name in bucket.stale_files},
        counts=sum((bucket.counts for bucket in buckets), Counter[str]()),
    )


def _diff_bucket(scratch: Location, is_outdated: bool, sides: list[pa.Table], bucket_count: int) -> _BucketDiff:
    index_rows, table_rows = sides
    videos = index_rows.filter(build_has_features_mask(index_rows))
    expected_keys, stored_keys = (
        pc.binary_join_element_wise(*(rows[name] for name in KEY_COLUMNS), "\n").combine_chunks()
        for rows in (videos, table_rows)
    )
    if is_outdated:
        stored_keys = pa.repeat("", len(table_rows))  # No index row has an empty key.
    stored_file_names = table_rows["containing_file"].take(pc.index_in(expected_keys, stored_keys))
    missing = videos.filter(stored_file_names.is_null())
    stale = table_rows.filter(pc.invert(pc.is_in(stored_keys, expected_keys)))
    missing_bits = Counter[str]()
    for file_name, row in zip(missing["containing_file"].to_pylist(), missing["row"].to_pylist(), strict=True):
        missing_bits[file_name] += 1 << row
    pairs = (
        pc.binary_join_element_wise(videos["containing_file"], stored_file_names, "/").drop_null().unique().to_pylist()
    )
    return _BucketDiff(
        missing_bits=missing_bits,
        file_pairs={tuple(pair.split("/")) for pair in pairs},
        stale=[write_spill_file(scratch, build_delete_rows(stale["id"]))] if len(stale) else [],
        stale_files=set(stale["containing_file"].unique().to_pylist()),
        counts=Counter(
            lacking=len(missing), unchanged=len(videos) - len(missing), no_sound=len(index_rows) - len(videos)
        ),
    )


def _write_missing_rows(
    cluster: Cluster, derived: DerivedTable, diffs: Sequence[TableDiff], task_videos: int, wave_tasks: int
) -> tuple[int, str | None]:
    """Return the number of rows written to the last table, and the first failure."""
    missing_bits_by_table = [{selection.file: selection.bits for selection in diff.missing_rows} for diff in diffs]
    selections = [
        RowSelection(file=file, bits=reduce(or_, bits), bits_by_table=bits)
        for file in diffs[0].index_snapshot.files
        if any(bits := tuple(bits_by_file.get(file, 0) for bits_by_file in missing_bits_by_table))
    ]
    tasks = list(_group_into_tasks(selections, min(task_videos, _count_videos(selections) / cluster.slot_count)))
    first_committer, *other_committers = (
        BatchCommitter(cluster, diff.table, diff.snapshot, wave_tasks) for diff in diffs
    )
    row_count, failure = 0, None
    work = partial(_run_task, derived)
    for outputs in first_committer.run(
        derived.progress_title,
        tasks,
        work,
        count_videos=_count_videos,
        get_written_files=lambda output: output.files[0],
    ):
        for table_index, committer in enumerate(other_committers, start=1):
            committer.commit_batch([file for output in outputs for file in output.files[table_index]], ())
        row_count += sum(file.row_count for output in outputs for file in output.files[-1])
        failure = failure or next((output.failure for output in outputs if output.failure), None)
    return row_count, failure


def _run_task(derived: DerivedTable, started: datetime, task: Sequence[RowSelection]) -> TaskOutput:
    """Compute the task's rows, and write to each table the rows that it lacks."""
    tables, failure = derived.tables, None
    with ExitStack() as stack:
        writers = [stack.enter_context(table.open_writer()) for table in tables]
        for selection in task:
            missing_ids = [
                _read_missing_ids(derived.workspace.index, selection, table_index) for table_index in range(len(tables))
            ]
            for rows in derived.compute_rows(selection.file, selection.to_mask(), started):
                if isinstance(rows, RowFailure):
                    failure = failure or rows.message
                    continue
                for table, writer, ids in zip(tables, writers, missing_ids, strict=True):
                    missing_rows = rows if ids is None else rows.filter(pc.is_in(rows["id"], ids))
                    writer.add_rows(missing_rows.select(table.schema.names))
    return TaskOutput(files=[writer.files for writer in writers], failure=failure)


def _read_missing_ids(index: Table, selection: RowSelection, table_index: int) -> pa.Array | None:
    """Return the selected ids that one table lacks, or None if it lacks them all."""
    if selection.bits_by_table[table_index] == selection.bits:
        return None
    return index.read_columns(selection.file, ["id"])["id"].filter(selection.to_mask(table_index)).combine_chunks()


def _delete_stale_rows(cluster: Cluster, diff: TableDiff, snapshot: Snapshot) -> None:
    compared_files = set(diff.snapshot.files)
    candidate_files = [file for file in snapshot.files if file.name in diff.stale_files or file not in compared_files]
    try_commit(cluster, diff.table, snapshot, [], candidate_files, partial(read_spill_files, *diff.stale_spill_files))


def _count_videos(task: Sequence[RowSelection]) -> int:
    return sum(selection.bits.bit_count() for selection in task)


def _group_into_tasks(selections: Sequence[RowSelection], videos_per_task: float) -> Iterator[list[RowSelection]]:
    """Yield tasks of about `videos_per_task` videos, without splitting an index file."""
    task: list[RowSelection] = []
    video_count = 0
    for selection in selections:
        if task and video_count + _count_videos([selection]) / 2 > videos_per_task:
            yield task
            task, video_count = [], 0
        task.append(selection)
        video_count += _count_videos([selection])
    if task:
        yield task
