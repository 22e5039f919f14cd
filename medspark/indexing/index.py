"""`index`: decode new and changed videos, and commit their rows in batches."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from typing import Unpack, cast

from medspark.config import Options, load_settings
from medspark.core.errors import TooManyFailuresError, UserError
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.core.results import IndexCounts, IndexFailure, IndexResult, PartialPipelineResult
from medspark.engine.commit import BatchCommitter, retry_on_conflict, try_commit
from medspark.engine.derived_table import TableUpdate
from medspark.engine.run import RunContext, start_run
from medspark.features.encoders import EncoderReference
from medspark.indexing.derived_tables import DERIVED_TABLES, list_derived_tables
from medspark.indexing.encoder_setup import check_encoder, prepare_encoder
from medspark.indexing.plan import MAX_RETRY_BACKOFF, DecodeTask, IndexOptions, IndexPlan, plan_index
from medspark.indexing.pruning import PruneDecision, plan_pruning
from medspark.indexing.task import MAX_REPORTED_FAILURES, IndexTaskResult, index_videos
from medspark.inputs.labels.reading import Labels
from medspark.inputs.settings import IndexSettings
from medspark.inputs.sources.path_filter import Globs
from medspark.inputs.sources.skipped_names import SKIP_REASONS
from medspark.inputs.sources.source import Source, SourceLike, open_source
from medspark.spark.cluster import Cluster
from medspark.workspace.embeddings import open_embeddings_table
from medspark.workspace.index_table import STATUSES
from medspark.workspace.runs import list_latest_start_times
from medspark.workspace.spill import read_spill_files
from medspark.workspace.statistics import save_statistics
from medspark.workspace.table import Snapshot, Table
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def index(
    source: SourceLike,
    workspace: PathLike,
    *,
    encoder: PathLike | None = None,
    only: Labels | None = None,
    exclude: Globs | None = None,
    media_root: PathLike | None = None,
    prune: bool = False,
    force_prune: bool = False,
    retry_failed: bool = False,
    redecode: bool = False,
    moved_from: PathLike | None = None,
    moved_to: PathLike | None = None,
    **options: Unpack[Options],
) -> IndexResult:
    """Add or update an index row for every video of `source`, and return this run's counts.

    `encoder` is shorthand for the setting `features.encoder`.
    `only` restricts the run to the videos that those labels name.
    `exclude` is one or more globs of files and directories to omit.
    `media_root` is the base directory of a table's relative paths.
    `prune` deletes the rows of videos that are no longer in this source. `force_prune` does so without a limit.
    `retry_failed` decodes failed videos again. `redecode` replaces the rows that an older decoder wrote.
    `moved_from` is the videos' previous directory, and `moved_to` is their current one if that is not `source`.
    """
    options = with_encoder(options, encoder)
    load_settings(options)
    video_source = open_source(
        source,
        excluded_directory=Location.parse(workspace).resolve_symlinks(),
        media_root=media_root,
        only=only,
        exclude=exclude,
    )
    if not video_source.is_complete and (prune or force_prune):
        raise UserError(
            f"{format_option('prune')} with {format_option('only')} would remove every other video of the source: "
            "give one of them."
        )
    if moved_from and not moved_to and not video_source.is_directory:
        raise UserError(
            f"The source is not a directory, so {format_option('moved_from')} needs {format_option('moved_to')}: "
            "the directory that now contains the videos."
        )
    index_options = IndexOptions(
        prune=prune or force_prune,
        force_prune=force_prune,
        retry_failed=retry_failed,
        redecode=redecode,
        moved_from=Location.parse(moved_from).resolve_symlinks() if moved_from else None,
        moved_to=Location.parse(moved_to).resolve_symlinks() if moved_to else None,
    )
    with start_run("index", workspace, options, create=True) as run:
        counts, prune_error = index_source(run, video_source, index_options)
        result: IndexResult = {**run.record_result(counts), **counts}
        check_failures(counts, run.settings.index, result)
        if prune_error:
            raise UserError(prune_error)
        return result


def with_encoder(options: Options, encoder: PathLike | None) -> Options:
    """Return `options` with `features.encoder` set to `encoder`, or unchanged if `encoder` is None."""
    if encoder is None:
        return options
    return {**options, "settings": {**(options.get("settings") or {}), "features.encoder": os.fspath(encoder)}}


def index_source(run: RunContext, source: Source, options: IndexOptions) -> tuple[IndexCounts, str | None]:
    """Index `source` and update the derived tables. Return the counts, and the error if pruning was rejected."""
    workspace, cluster, settings = run.workspace, run.cluster, run.settings.index
    encoder = prepare_encoder(workspace, run.encoder) if run.encoder else None
    cluster.preload_modules += ["medspark.indexing.moment_rows"]
    if encoder and encoder.name != workspace.features.encoder:  # It must load before it becomes the default.
        check_encoder(cluster, encoder)
    workspace.prepare_index_update()
    workspace.save_encoder(encoder.name if encoder else None)
    with run.measure_stage("index"):
        for table_type in DERIVED_TABLES:
            table_type.repair_before_index(run)
        log.info("Listing %s", source.location)
        plan, decision, planned_snapshot = _plan_and_update_rows(cluster, workspace, source, options, settings)
        run.add_warnings([*_iter_plan_warnings(plan, options), *decision.warnings])
        counts = _decode_videos(run, source.location, plan, planned_snapshot, encoder)
        counts["pruned"] = sum(plan.counts[update_type] for update_type in decision.update_types)
        _update_derived_tables(run, cast("dict[str, int]", counts))
    return counts, decision.error_message


def _update_derived_tables(run: RunContext, counts: dict[str, int]) -> None:
    """Update each type of derived table, and add its written row count to `counts`, under its `count_key`."""
    updates: dict[str, TableUpdate] = {}
    for table_type in DERIVED_TABLES:
        if update := table_type.update_after_index(run, updates):
            updates[table_type.name] = update
            if table_type.count_key:
                counts[table_type.count_key] = counts.get(table_type.count_key, 0) + update.written_count


def check_failures(counts: IndexCounts, settings: IndexSettings, result: IndexResult | PartialPipelineResult) -> None:
    """Raise `TooManyFailuresError`, with `result` attached, if new failures exceed `settings.max_failed_share`.

    One failure is always allowed, and videos that also failed in an earlier run are not counted.
    """
    failed_count = counts["failed"] - counts["failed_again"]
    attempted_count = failed_count + counts["indexed"]
    if failed_count > max(1, settings.max_failed_share * attempted_count):
        raise TooManyFailuresError(
            f"{failed_count:,} of the {attempted_count:,} attempted videos failed, which exceeds "
            f"index.max_failed_share ({settings.max_failed_share:g}). "
            "The other videos are saved; `medspark status --videos` lists the reasons.",
            result,
        )


def _iter_plan_warnings(plan: IndexPlan, options: IndexOptions) -> Iterator[str]:
    if row_count := plan.counts["unreachable"]:
        yield f"{row_count:,} indexed videos are listed and cannot be found; they keep their rows."
    if row_count := plan.counts["merged"]:
        yield f"{row_count:,} rows from {options.moved_from} were replaced by the rows of the new location."


def _decode_videos(
    run: RunContext, source: Location, plan: IndexPlan, planned_snapshot: Snapshot, encoder: EncoderReference | None
) -> IndexCounts:
    """Run the plan's tasks, commit their index and embeddings rows in batches, and return the counts."""
    workspace, cluster, settings = run.workspace, run.cluster, run.settings.index

    def run_task(started: datetime, task: DecodeTask) -> IndexTaskResult:
        return index_videos(workspace, settings, source.uri, started, read_spill_files(task.spill_file), encoder)

    if encoder and plan.tasks:
        if encoder.name == workspace.features.encoder:  # A new encoder has just been checked.
            check_encoder(cluster, encoder)
        # Create the log first: data files without a log are treated as corruption.
        open_embeddings_table(workspace, encoder.name).load_snapshot(create=True)
    video_count = sum(task.video_count for task in plan.tasks)
    log.info("%s videos to decode, %s unchanged", f"{video_count:,}", f"{plan.counts['unchanged']:,}")
    status_counts, duration_s, repeat_failure_count, embedded_count = Counter[str](), 0.0, 0, 0
    failures: list[IndexFailure] = []
    kept_row_count, kept_row_reason = 0, None
    batches = BatchCommitter(cluster, workspace.index, planned_snapshot, settings.wave_tasks).run(
        "Indexing",
        plan.tasks,
        run_task,
        count_videos=lambda task: task.video_count,
        get_written_files=lambda result: result.files,
        get_containing_files=lambda task: task.containing_files,
    )
    # Planning did not read the embeddings table, so any of its files may hold a row that these videos replace.
    empty_snapshot = Snapshot(handle=None, files=[])
    embeddings_committer = encoder and BatchCommitter(
        cluster, open_embeddings_table(workspace, encoder.name), empty_snapshot, settings.wave_tasks
    )
    for batch in batches:
        if embeddings_committer:
            embeddings_committer.commit_batch([file for result in batch for file in result.embeddings_files], ())
        for result in batch:
            status_counts.update(result.status_counts)
            duration_s += result.duration_s
            repeat_failure_count += result.repeat_failure_count
            failures = (failures + result.failures)[:MAX_REPORTED_FAILURES]
            embedded_count += sum(file.row_count for file in result.embeddings_files)
            kept_row_count += result.kept_row_count
            kept_row_reason = kept_row_reason or result.kept_row_reason
    if kept_row_count:
        warning = f"{kept_row_count:,} indexed videos could not be decoded again; they keep their rows."
        run.add_warnings([f"{warning} The first is {kept_row_reason}."])
    save_statistics(workspace)
    counts: IndexCounts = {
        "indexed": status_counts.total() - status_counts["failed"],
        "unchanged": plan.counts["unchanged"] + kept_row_count,
        "failed": status_counts["failed"],
        "failed_again": repeat_failure_count,
        "passed_over": plan.counts["passed_over"],
        "moved": plan.counts["moved"],
        "skipped": {reason: plan.counts[reason] for reason in SKIP_REASONS},
        "statuses": {status: status_counts[status] for status in STATUSES},
        "hours": duration_s / 3600,
        "failures": failures,
        "pruned": 0,
    }
    if encoder:
        counts["embedded"] = embedded_count
    return counts


def _plan_and_update_rows(
    cluster: Cluster, workspace: Workspace, source: Source, options: IndexOptions, settings: IndexSettings
) -> tuple[IndexPlan, PruneDecision, Snapshot]:
    """Plan the run, and commit its row deletions and moves against the snapshot that the plan was based on.

    Returns the plan, the pruning decision and that snapshot's files.
    """
    table, run_starts = workspace.index, list_latest_start_times(workspace, ("index", "run"), MAX_RETRY_BACKOFF)

    def try_plan(snapshot: Snapshot) -> tuple[IndexPlan, PruneDecision, list[Location], Snapshot]:
        plan = plan_index(cluster, workspace, snapshot, source, options, settings=settings, run_starts=run_starts)
        decision = plan_pruning(plan.counts, prune=options.prune, force=options.force_prune)
        row_updates = [
            update for update in plan.row_updates if update.update_type in ("always", *decision.update_types)
        ]
        change_files = [update.changes for update in row_updates]
        affected_files = [
            file for file in snapshot.files if any(file.name in update.containing_files for update in row_updates)
        ]
        try_commit(cluster, table, snapshot, [], affected_files, partial(read_spill_files, *change_files))
        return plan, decision, change_files, Snapshot(handle=None, files=snapshot.files)

    plan, decision, change_files, planned_snapshot = retry_on_conflict(table, try_plan)
    for derived_table in list_derived_tables(workspace) if change_files else ():
        _apply_changes(cluster, derived_table, change_files)
    return plan, decision, planned_snapshot


def _apply_changes(cluster: Cluster, table: Table, change_files: list[Location]) -> None:
    if table.load_snapshot().files:
        retry_on_conflict(
            table,
            lambda snapshot: try_commit(
                cluster, table, snapshot, [], snapshot.files, partial(read_spill_files, *change_files)
            ),
        )
