"""Plan an `index` run: executors compare the listing with the index, one bucket of ids at a time.

| Video                            | Index row                              | Action                        |
|----------------------------------|----------------------------------------|-------------------------------|
| listed                           | none                                   | decode                        |
| listed                           | different revision                     | decode                        |
| listed                           | same revision                          | keep                          |
| listed                           | same revision, different URI           | move the row                  |
| listed                           | failed, and due for a retry            | decode                        |
| listed                           | older decoder, with `redecode`         | decode                        |
| listed at its new path           | same size, different modification time | compare the audio first       |
| listed through a second symlink  | any                                    | treat as not listed           |
| listed, but the file is missing  | has features                           | keep (`unreachable`)          |
| listed at its new path           | at both the old and the new path       | delete the old row (`merged`) |
| not listed, possibly unreachable | from this source                       | keep (`inaccessible`)         |
| not listed                       | from this source                       | `deleted`: see `plan_pruning` |
| not listed                       | from an older version of this manifest | `dropped`: see `plan_pruning` |
| not listed                       | from another source                    | keep                          |
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.engine.commit import CHANGES_SCHEMA, build_delete_rows, build_row_position_schema, read_with_row_positions
from medspark.indexing import identity
from medspark.indexing.manifest_dates import is_older_manifest_version
from medspark.indexing.pruning import MAX_PRUNE_FRACTION, find_unreachable_paths, plan_pruning
from medspark.inputs.settings import IndexSettings
from medspark.inputs.sources import listing
from medspark.inputs.sources.directory_listing import MISSING
from medspark.inputs.sources.listing import ListingPartition
from medspark.inputs.sources.source import Source
from medspark.spark.cluster import Cluster
from medspark.spark.dataframes import SourceExecutors
from medspark.spark.join import hash_ids, join_by_id
from medspark.workspace.index_table import DECODER_SUFFIX, split_revisions
from medspark.workspace.spill import write_spill_file
from medspark.workspace.table import DataFile, Snapshot, Table
from medspark.workspace.workspace import Workspace

MAX_RETRY_BACKOFF = 32
"""The maximum number of runs, or days, between two attempts to decode a file with a transient failure."""

_PLANNING_COLUMNS = ("id", "uri", "revision", "source", "status", "may_pass", "attempts", "indexed_at")
_MAX_TASK_BYTES = 2 << 30
_FILE_OVERHEAD_BYTES = 100_000  # Opening a file takes about as long as decoding this many bytes.
_MICROSECONDS_PER_DAY = 86_400_000_000


class DecodeTask(NamedTuple):
    """A group of videos that one task decodes into one data file."""

    spill_file: Location
    video_count: int
    size_bytes: int
    containing_files: set[str]
    """The names of the data files that hold rows which these videos replace."""


class RowUpdate(NamedTuple):
    """Index rows to delete, or to move to another URI."""

    update_type: str
    """`always`, or `deleted` or `dropped` for rows that only pruning removes.

    `superseded` rows are removed when the batch with their replacements is committed.
    """
    changes: Location
    containing_files: set[str]


class IndexPlan(NamedTuple):
    tasks: list[DecodeTask]
    row_updates: list[RowUpdate]
    counts: Counter[str]
    """The counts of `listed`, `unchanged` and `moved` videos, `passed_over` files, and the cases in the table above.

    Also the rows `source_rows` and `older_manifest_rows`, and the unlisted rows `other_source_rows`.
    `skipped_rows` counts the `deleted` rows that the listing omits deliberately. Each of `SKIP_REASONS` has a count.
    """
    linked_videos: Sequence[Location] = ()
    """Spill files for `identity.find_duplicate_links`."""
    unverified_moves: Sequence[DecodeTask] = ()
    """Tasks for `identity.verify_moves`."""


@dataclass(frozen=True, kw_only=True)
class IndexOptions:
    """The options of `index` that affect planning."""

    prune: bool = False
    force_prune: bool = False
    retry_failed: bool = False
    redecode: bool = False
    moved_from: Location | None = None
    moved_to: Location | None = None


@dataclass(frozen=True, kw_only=True)
class _Planner:
    """Plans one bucket of ids on an executor."""

    source: Source
    options: IndexOptions
    settings: IndexSettings
    run_starts: Sequence[datetime]
    scratch: Location
    slot_count: int

    def plan_bucket(self, sides: list[pa.Table], bucket_count: int) -> IndexPlan:
        """Return the plan for one bucket. `sides` holds its listed videos, index rows and identity findings."""
        videos, indexed_rows, findings = sides
        counts = Counter[str]()
        for row in videos.filter(videos["uri"].is_null()).to_pylist():
            counts[row["revision"]] += row["size"]
        videos = _deduplicate_videos(videos.filter(videos["uri"].is_valid()), self.source.location)
        is_duplicate = identity.has_finding(videos, findings, identity.DUPLICATE_LINK)
        duplicate_ids, videos = videos["id"].filter(is_duplicate), videos.filter(~is_duplicate)
        # If a moved video is already indexed at its new location, compare it with that row.
        indexed_rows = indexed_rows.take(pc.sort_indices(pc.not_equal(indexed_rows["id"], indexed_rows["stored_id"])))
        previous_rows = indexed_rows.take(pc.index_in(videos["id"], indexed_rows["id"].combine_chunks()))
        previous_revisions, decoder_suffixes = split_revisions(previous_rows["revision"])

        has_new_uri = _to_bool_mask(pc.not_equal(videos["uri"], previous_rows["uri"]))
        is_same_file = _to_bool_mask(pc.equal(videos["revision"], previous_revisions))
        is_unverified = np.zeros(videos.num_rows, bool)
        if self.options.moved_from is not None:  # Copying changes the modification times.
            previous_sizes = pc.replace_substring_regex(previous_revisions, ":.*", "")
            has_same_size = _to_bool_mask(pc.equal(videos["size"].cast(pa.string()), previous_sizes))
            is_from_old_path = has_new_uri & _to_bool_mask(
                pc.starts_with(previous_rows["uri"], self.options.moved_from.uri)
            )
            is_unverified = (
                is_from_old_path
                & has_same_size
                & ~is_same_file
                & _to_bool_mask(pc.not_equal(videos["revision"], MISSING))
            )
            is_same_file |= identity.has_finding(videos, findings, identity.SAME_AUDIO)
        has_failed = _to_bool_mask(pc.equal(previous_rows["status"], "failed"))
        attempts = np.where(is_same_file & has_failed, previous_rows["attempts"].fill_null(0).to_numpy(), 0)
        should_retry = self.options.retry_failed | (
            _to_bool_mask(previous_rows["may_pass"]) & (has_new_uri | self._is_retry_due(previous_rows, attempts))
        )
        is_outdated = self.options.redecode & _to_bool_mask(pc.not_equal(decoder_suffixes, DECODER_SUFFIX))
        # Videos on a temporarily unmounted disk must keep their features.
        is_missing = _to_bool_mask(pc.equal(videos["revision"], MISSING))
        is_missing |= identity.has_finding(videos, findings, identity.UNREADABLE)
        has_usable_row = _to_bool_mask(previous_rows["id"].is_valid()) & ~has_failed
        is_unreachable = is_missing & has_usable_row
        should_decode = (~is_same_file | (has_failed & should_retry) | is_outdated) & ~is_unreachable
        # An outdated row is moved before it is decoded again, so that it survives if decoding fails.
        should_move = has_new_uri & is_same_file & ~(has_failed & should_retry) & ~is_unreachable

        is_listed = _to_bool_mask(pc.is_in(indexed_rows["id"], videos["id"].combine_chunks()))
        is_renamed = _to_bool_mask(pc.not_equal(indexed_rows["id"], indexed_rows["stored_id"]))
        # Delete a renamed row that is not moved (its file changed or already has a row), or it would remain forever.
        retained_ids = previous_rows["stored_id"].filter(should_move | is_unreachable).combine_chunks()
        is_merged = is_renamed & is_listed & ~_to_bool_mask(pc.is_in(indexed_rows["stored_id"], retained_ids))
        masks = self._classify_unlisted_rows(indexed_rows, is_listed, duplicate_ids)

        moves = {
            "id": previous_rows["stored_id"],
            "new_id": videos["id"],
            "uri": videos["uri"],
            "revision": pc.binary_join_element_wise(videos["revision"], decoder_suffixes, ""),
            "source": pa.repeat(self.source.location.uri, videos.num_rows),
        }
        row_updates = list(
            self._write_row_update(
                "always",
                pa.table(moves, schema=CHANGES_SCHEMA).filter(should_move),
                previous_rows["containing_file"].filter(should_move),
            )
        )
        delete_masks = {
            "always": is_merged | masks["placeholder"],
            "deleted": masks["deleted"],
            "dropped": masks["dropped"],
        }
        for update_type, mask in delete_masks.items():
            row_updates += self._write_row_update(
                update_type,
                build_delete_rows(indexed_rows["stored_id"].filter(mask)),
                indexed_rows["containing_file"].filter(mask),
            )
        # No file is rewritten for these alone. See `plan_index`.
        superseded_ids = previous_rows["stored_id"].filter(should_decode & ~is_same_file).drop_null()
        row_updates += self._write_row_update(
            "superseded", build_delete_rows(superseded_ids), pa.chunked_array([], pa.string())
        )
        masks |= {"unchanged": ~should_decode, "moved": should_move, "unreachable": is_unreachable, "merged": is_merged}
        counts.update({name: int(mask.sum()) for name, mask in masks.items()})
        counts.update(listed=videos.num_rows, superseded=len(superseded_ids), symlink=len(duplicate_ids))
        pending_videos = (
            videos.append_column("attempts", pa.array(attempts + 1))
            .append_column("containing_file", previous_rows["containing_file"])
            .append_column("has_valid_row", pa.array(is_same_file & has_usable_row))
        )
        tasks_per_batch = ceil(self.settings.wave_tasks * self.slot_count / bucket_count)
        return IndexPlan(
            tasks=list(self._split_into_tasks(pending_videos.filter(should_decode), tasks_per_batch)),
            row_updates=row_updates,
            counts=counts,
            linked_videos=identity.write_linked_videos(self.scratch, videos, previous_rows["id"].is_valid()),
            unverified_moves=list(
                self._split_into_tasks(
                    pending_videos.append_column("row", previous_rows["row"]).filter(is_unverified), tasks_per_batch
                )
            ),
        )

    def _is_retry_due(self, previous_rows: pa.Table, attempts: Array) -> Array:
        """Return a mask of the rows whose backoff has expired.

        After `index.attempts` attempts, the backoff is 2 runs or days, and doubles up to `MAX_RETRY_BACKOFF`.
        """
        backoff = np.minimum(2.0 ** (attempts - self.settings.attempts + 1).clip(0, 10), MAX_RETRY_BACKOFF)
        last_attempt_us = previous_rows["indexed_at"].cast(pa.int64()).fill_null(0).to_numpy()
        run_starts_us = np.sort([int(start.timestamp() * 1e6) for start in self.run_starts])
        elapsed_runs = len(run_starts_us) - np.searchsorted(run_starts_us, last_attempt_us)
        elapsed_days = (run_starts_us[-1] - last_attempt_us) / _MICROSECONDS_PER_DAY
        return (attempts < self.settings.attempts) | (np.maximum(elapsed_runs, elapsed_days) >= backoff)

    def _classify_unlisted_rows(
        self, indexed_rows: pa.Table, is_listed: Array, duplicate_ids: pa.ChunkedArray
    ) -> dict[str, Array]:
        """Return a boolean mask over `indexed_rows` for each case that `plan_pruning` distinguishes."""
        source, all_false = self.source, np.zeros(indexed_rows.num_rows, bool)
        is_from_source = _to_bool_mask(pc.equal(indexed_rows["source"], source.location.uri))
        if source.is_directory:
            is_from_source = is_from_source | _to_bool_mask(
                pc.starts_with(indexed_rows["id"], source.location.uri + "/")
            )
        is_unlisted = is_from_source & ~is_listed & source.is_complete
        is_from_older_manifest, is_inaccessible, is_placeholder = all_false, all_false.copy(), all_false
        uris = pc.if_else(
            pc.not_equal(indexed_rows["id"], indexed_rows["stored_id"]), indexed_rows["id"], indexed_rows["uri"]
        )
        is_skipped = _to_bool_mask(pc.is_in(indexed_rows["id"], duplicate_ids.combine_chunks())) & is_unlisted
        is_skipped[is_unlisted] |= np.array(
            [source.is_skipped(Location.parse(uri)) for uri in uris.filter(is_unlisted).to_pylist()], bool
        )
        if source.is_manifest:
            sources = indexed_rows["source"].unique().to_pylist()
            older_manifests = [
                uri for uri in sources if is_older_manifest_version(Location.parse(uri), source.location)
            ]
            is_from_older_manifest = (
                _to_bool_mask(pc.is_in(indexed_rows["source"], pa.array(older_manifests, pa.string())))
                & ~is_from_source
                & source.is_complete
            )
        else:
            # The row of a dangling symlink has no features, and is obsolete once the symlink is fixed.
            is_placeholder = is_unlisted & _to_bool_mask(pc.starts_with(indexed_rows["revision"], MISSING))
            is_unlisted &= ~is_placeholder
            is_inaccessible[is_unlisted & ~is_skipped] = find_unreachable_paths(
                uris.filter(is_unlisted & ~is_skipped).to_pylist()
            )
        return {
            "source_rows": is_from_source,
            "older_manifest_rows": is_from_older_manifest,
            "other_source_rows": ~is_listed & ~is_from_source & ~is_from_older_manifest & source.is_manifest,
            "deleted": is_unlisted & ~is_inaccessible,
            "dropped": is_from_older_manifest & ~is_listed,
            "inaccessible": is_inaccessible,
            "skipped_rows": is_unlisted & is_skipped,
            "placeholder": is_placeholder,
        }

    def _write_row_update(
        self, update_type: str, changes: pa.Table, containing_files: pa.ChunkedArray
    ) -> Iterator[RowUpdate]:
        if changes.num_rows:
            yield RowUpdate(
                update_type=update_type,
                changes=write_spill_file(self.scratch, changes),
                containing_files=_get_unique_names(containing_files),
            )

    def _split_into_tasks(self, pending_videos: pa.Table, tasks_per_batch: int) -> Iterator[DecodeTask]:
        """Yield tasks of about equal size in bytes, that fill whole commit batches.

        Videos whose rows are in the same data file stay adjacent, so that the file is rewritten only once.
        """
        if not pending_videos.num_rows:
            return
        sort_keys = [("containing_file", "ascending"), ("hash", "ascending")]
        pending_videos = pending_videos.append_column("hash", pa.array(hash_ids(pending_videos))).sort_by(sort_keys)
        weights = pending_videos["size"].to_numpy() + _FILE_OVERHEAD_BYTES
        task_count = max(weights.sum() / _MAX_TASK_BYTES, pending_videos.num_rows / self.settings.task_videos)
        task_count = (
            tasks_per_batch * ceil(task_count / tasks_per_batch)
            if task_count > 1
            else min(tasks_per_batch, 1 + weights.sum() // (30 << 20))
        )
        task_positions = (np.cumsum(weights) - weights / 2) * (task_count / weights.sum())
        for row_indices in np.split(
            np.arange(pending_videos.num_rows), np.flatnonzero(np.diff(task_positions.astype(int))) + 1
        ):
            for task_rows in np.array_split(row_indices, ceil(len(row_indices) / (1.25 * self.settings.task_videos))):
                rows = pending_videos.take(task_rows)
                size_bytes, containing_files = int(weights[task_rows].sum()), _get_unique_names(rows["containing_file"])
                yield DecodeTask(
                    spill_file=write_spill_file(self.scratch, rows),
                    video_count=len(task_rows),
                    size_bytes=size_bytes,
                    containing_files=containing_files,
                )


def plan_index(
    cluster: Cluster,
    workspace: Workspace,
    snapshot: Snapshot,
    source: Source,
    options: IndexOptions,
    *,
    settings: IndexSettings,
    run_starts: Sequence[datetime],
) -> IndexPlan:
    """Compare the listing of `source` with the index at `snapshot`, and return the decode tasks and row updates.

    `run_starts` holds the start times of the latest indexing runs, including this one, for the retry backoff. Raises
    `UserError` if the listing is empty, or if no video matches `options.moved_from`.
    """
    new_root = options.moved_to or source.location
    index, slot_count = workspace.index, cluster.slot_count
    partitions = source.plan_partitions(SourceExecutors(cluster)) if source.plan_partitions else source.partitions
    sides = [
        (listing.SCHEMA, [partial(_read_listing, partition) for partition in partitions]),
        (
            build_row_position_schema(index, _PLANNING_COLUMNS).append(pa.field("stored_id", pa.string())),
            [partial(_read_indexed_rows, index, file, options.moved_from, new_root) for file in snapshot.files],
        ),
    ]
    planner = _Planner(
        source=replace(source, partitions=[], plan_partitions=None),
        options=options,
        settings=settings,
        run_starts=run_starts,
        scratch=cluster.scratch,
        slot_count=slot_count,
    )
    plans = join_by_id(cluster, [*sides, (identity.FINDINGS_SCHEMA, [])], planner.plan_bucket)
    unverified_moves = [task for plan in plans for task in plan.unverified_moves]
    findings = [
        *identity.find_duplicate_links(cluster, [file for plan in plans for file in plan.linked_videos]),
        *identity.verify_moves(cluster, workspace, settings, [task.spill_file for task in unverified_moves]),
    ]
    if findings:
        readers = [partial(identity.iter_spill_file, file) for file in findings]
        plans = join_by_id(cluster, [*sides, (identity.FINDINGS_SCHEMA, readers)], planner.plan_bucket)
    counts = sum((plan.counts for plan in plans), Counter[str]())
    if not counts["listed"]:  # Pruning must never act on an empty listing.
        raise UserError(
            f"{source.location} has no videos, or none that {format_option('only')} selects "
            f"and {format_option('exclude')} does not match."
        )
    if options.moved_from is not None and not (counts["unchanged"] or counts["moved"] or unverified_moves):
        raise UserError(
            f"None of these videos was indexed under {options.moved_from}: check {format_option('moved_from')}."
        )
    row_updates = [update for plan in plans for update in plan.row_updates]
    decision = plan_pruning(counts, prune=options.prune, force=options.force_prune)
    # A file that pruning rewrites would be rewritten again for its changed videos, unless both are deleted together.
    # Those videos then have no row until their batch is committed, so this applies only if they are few.
    if (
        any(counts[update_type] for update_type in decision.update_types)
        and counts["superseded"] <= MAX_PRUNE_FRACTION * snapshot.row_count
    ):
        row_updates = [
            update._replace(update_type="deleted") if update.update_type == "superseded" else update
            for update in row_updates
        ]
    return IndexPlan(
        tasks=sorted((task for plan in plans for task in plan.tasks), key=_get_task_sort_key),
        row_updates=row_updates,
        counts=counts,
    )


def _get_task_sort_key(task: DecodeTask) -> tuple[str, int]:
    """Sort new videos first, by descending size. Tasks that replace rows of the same files then share a batch."""
    return min(task.containing_files, default=""), -task.size_bytes


def _read_listing(partition: ListingPartition) -> Iterator[pa.Table]:
    """Yield the partition's videos, then one row per counter: null `uri`, name in `revision`, value in `size`."""
    counts = Counter[str]()
    for batch in partition():
        counts.update(batch.skipped, passed_over=batch.non_media_count)
        yield batch.videos
    rows = [{"id": "", "revision": name, "size": count} for name, count in counts.items() if count]
    yield pa.Table.from_pylist(rows, listing.SCHEMA)


def _read_indexed_rows(
    index: Table, file: DataFile, old_root: Location | None, new_root: Location
) -> Iterator[pa.Table]:
    """Yield the rows of `file`, with `old_root` replaced by `new_root` in `id`, and the original in `stored_id`."""
    for rows in read_with_row_positions(index, file, _PLANNING_COLUMNS):
        ids = rows["id"]
        if old_root is not None:
            old_prefix, new_prefix = (root.uri.rstrip("/") + "/" for root in (old_root, new_root))
            ids = pc.if_else(
                pc.starts_with(ids, old_prefix), pc.utf8_replace_slice(ids, 0, len(old_prefix), new_prefix), ids
            )
        yield rows.set_column(0, "id", ids).append_column("stored_id", rows["id"])


def _to_bool_mask(condition: pa.ChunkedArray) -> Array:
    return np.asarray(condition.fill_null(False).to_numpy(zero_copy_only=False))


def _get_unique_names(containing_files: pa.ChunkedArray) -> set[str]:
    return set(containing_files.drop_null().unique().to_pylist())


def _deduplicate_videos(videos: pa.Table, source: Location) -> pa.Table:
    """Drop repeated manifest rows. Raise `UserError` if one id has two URIs."""
    ids = videos["id"].combine_chunks()
    first_indices = pc.index_in(ids, ids).to_numpy()
    conflicts = videos.filter(pc.not_equal(videos["uri"], videos["uri"].take(first_indices)))
    if conflicts.num_rows:
        raise UserError(f"{source} gives the id {conflicts['id'][0].as_py()!r} to more than one file.")
    return videos.filter(first_indices == np.arange(len(first_indices)))
