"""Open a source (a directory, glob, file, manifest or table of paths) as partitions that are listed in parallel."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, islice
from typing import Any, Protocol

import pyarrow as pa

from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.inputs.dataframes import (
    SparkDataFrame,
    TableLike,
    is_spark_dataframe,
    is_table_like,
    list_parquet_files,
    wrap_table,
)
from medspark.inputs.datasets import yfcc
from medspark.inputs.labels.matching import LabelledVideoFilter
from medspark.inputs.labels.reading import Labels, read_labels
from medspark.inputs.sources import manifests
from medspark.inputs.sources.directory_listing import (
    NOT_MEDIA,
    FileEntry,
    SkippedDirectory,
    scan_directory,
    stat_file,
    walk_tree,
)
from medspark.inputs.sources.listing import ListingBatch, ListingPartition, build_listing_table
from medspark.inputs.sources.path_filter import NOT_MEDIA_REASON, Exclusions, Globs, PathFilter, parse_globs
from medspark.inputs.sources.skipped_names import SKIP_REASONS
from medspark.inputs.tables.reader import is_table

_TARGET_PARTITION_COUNT = 64
_MAX_SCANNED_CHILDREN = 10_000
_LISTING_BATCH_SIZE = 20_000

SourceLike = PathLike | TableLike | Iterable[PathLike]


class Executors(Protocol):
    """The cluster operations that partition a source whose listing is too large for the driver."""

    def call_on_executor(self, function: Callable[[], list[ListingPartition]]) -> list[ListingPartition]: ...

    def spill_columns(self, frame: SparkDataFrame, column_names: Sequence[str]) -> list[Location]: ...


@dataclass(frozen=True)
class Source:
    location: Location
    partitions: list[ListingPartition]
    plan_partitions: Callable[[Executors], list[ListingPartition]] | None = None
    """If set, it uses the executors to compute the partitions that replace `partitions`."""
    is_directory: bool = False
    is_manifest: bool = False
    is_complete: bool = True
    """False if `only` restricts the listing to the labelled videos."""
    is_skipped: Callable[[Location], bool] = lambda file: False
    """Returns whether the listing deliberately omits a file, even if it exists."""


def open_source(
    source_like: SourceLike,
    *,
    excluded_directory: Location | None = None,
    media_root: PathLike | None = None,
    only: Labels | None = None,
    exclude: Globs | None = None,
) -> Source:
    """Plan the listing of a source. Raise `UserError` if it has no videos, where that is cheap to check.

    Args:
        excluded_directory: A directory that is not listed, normally the workspace.
        media_root: The directory against which a manifest's relative paths are resolved.
        only: Labels. Only the videos that they may match are listed.
        exclude: Globs of the files and directories to omit.
    """
    root, globs = Location.parse(media_root) if media_root else None, parse_globs(exclude)
    if root is not None and not root.is_directory():
        raise UserError(f"{format_option('media_root')}: {root} is not a directory.")
    if isinstance(source_like, str | os.PathLike):
        source = _open_path(source_like, excluded_directory, root, globs)
    else:
        source = _exclude_rows(_open_table(source_like, root), globs, root or Location.parse("."))
    if only is None or (isinstance(only, Sequence) and not only):
        return source
    is_labelled = LabelledVideoFilter(read_labels(only, needs_event=False))
    return replace(_map_batches(source, partial(_keep_labelled, is_labelled)), is_complete=False)


def _map_batches(source: Source, transform: Callable[[ListingBatch], ListingBatch]) -> Source:
    def wrap_partitions(partitions: list[ListingPartition]) -> list[ListingPartition]:
        return [partial(_transform_partition, partition, transform) for partition in partitions]

    plan_partitions = source.plan_partitions
    plan_wrapped_partitions = (
        (lambda executors: wrap_partitions(plan_partitions(executors))) if plan_partitions else None
    )
    return replace(source, partitions=wrap_partitions(source.partitions), plan_partitions=plan_wrapped_partitions)


def _transform_partition(
    partition: ListingPartition, transform: Callable[[ListingBatch], ListingBatch]
) -> Iterator[ListingBatch]:
    return map(transform, partition())


def _keep_labelled(is_labelled: LabelledVideoFilter, batch: ListingBatch) -> ListingBatch:
    return batch._replace(videos=batch.videos.filter(pa.array(map(is_labelled, batch.videos.to_pylist()), pa.bool_())))


def _exclude_rows(source: Source, globs: Sequence[str], root: Location) -> Source:
    """Apply `exclude` to a source that names its files. No other rule skips a file that is named explicitly."""
    if not globs:
        return source
    exclusions = Exclusions.from_globs(globs, root.resolve_symlinks())
    return replace(_map_batches(source, partial(_drop_excluded, exclusions)), is_skipped=exclusions.matches)


def _drop_excluded(exclusions: Exclusions, batch: ListingBatch) -> ListingBatch:
    is_kept = [not exclusions.matches(Location.parse(uri)) for uri in batch.videos["uri"].to_pylist()]
    videos = batch.videos.filter(pa.array(is_kept, pa.bool_()))
    return batch._replace(videos=videos, skipped={"excluded": is_kept.count(False)})


def _open_table(table: Any, media_root: Location | None) -> Source:
    """Open a table or a list of paths. All share one source location, so `prune` removes what earlier ones listed."""
    if not is_table_like(table):
        try:
            paths = [os.fspath(path) for path in table]
        except TypeError:
            raise UserError("The source must be a path, a list of paths, a DataFrame or an Arrow table.") from None
        table = pa.table({"path": pa.array(map(_escape_path, paths), pa.string())})
    table_source = wrap_table(table, "The source table")
    location, root = table_source.with_path(table_source.path), media_root or table_source.parent
    if not is_spark_dataframe(table):
        return Source(
            location=location, partitions=manifests.plan_table_partitions(table_source, root), is_manifest=True
        )
    column_names = manifests.list_manifest_columns(table_source)

    def plan_partitions(executors: Executors) -> list[ListingPartition]:
        return manifests.plan_spilled_partitions(str(table_source), executors.spill_columns(table, column_names), root)

    return Source(location=location, partitions=[], plan_partitions=plan_partitions, is_manifest=True)


def _escape_path(path: str) -> str:
    """Return a URI for a path that a table cell would alter: one that is not UTF-8, or that ends in a space."""
    return path if path.isprintable() and path == path.strip() else Location.parse(path).uri


def _open_path(
    path: PathLike, excluded_directory: Location | None, media_root: Location | None, globs: Sequence[str]
) -> Source:
    if not os.fspath(path):
        raise UserError("The source is empty: pass a directory, a glob or a manifest.")
    location = Location.parse(path)

    def open_manifest(partitions: list[ListingPartition]) -> Source:
        manifest = Source(location=location, partitions=partitions, is_manifest=True)
        return _exclude_rows(manifest, globs, media_root or location.parent)

    if location.is_file():
        location = location.parent.resolve_symlinks() / location.name
        if yfcc.is_metadata(location):
            return open_manifest(yfcc.plan_partitions(location, media_root))
        if is_table(location):
            return open_manifest(manifests.plan_partitions(location, media_root or location.parent))
        source = Source(location=location, partitions=[partial(_list_file, stat_file(location))])
        source = _exclude_rows(source, globs, location.parent)
    elif location.is_directory():
        location = location.resolve_symlinks()
        if files := list_parquet_files(location, excluded_directory):
            return open_manifest(manifests.plan_directory_partitions(location, files, media_root or location.parent))
        source = replace(_open_directory(location, None, excluded_directory, globs), is_directory=True)
    elif re.search(r"[*?\[]", location.path):
        root = location
        while re.search(r"[*?\[]", root.path) and not root.is_directory():
            root = root.parent
        pattern = root.resolve_symlinks() / location.path[len(root.path) :].lstrip("/")
        if not root.is_directory():
            raise UserError(f"{location} has no videos.")
        source = replace(
            _open_directory(root.resolve_symlinks(), pattern.path, excluded_directory, globs), location=pattern
        )
    else:
        raise UserError(f"{location}: no such folder or file.")
    if media_root is not None:
        raise UserError(
            f"{format_option('media_root')} requires a manifest or YFCC100M's metadata, and {location} is neither."
        )
    if not source.plan_partitions and not any(
        batch.videos.num_rows for partition in source.partitions for batch in partition()
    ):
        qualifier = f" that {format_option('exclude')} does not match" if globs else ""
        raise UserError(f"{location} has no videos{qualifier}.")
    return source


def _list_file(entry: FileEntry) -> Iterator[ListingBatch]:
    videos = [] if re.search(NOT_MEDIA, entry.location.name) else [entry]
    yield ListingBatch(videos=build_listing_table(videos, [""] * len(videos)), non_media_count=1 - len(videos))


def _open_directory(
    root: Location, pattern: str | None, excluded_directory: Location | None, globs: Sequence[str]
) -> Source:
    path_filter = PathFilter(
        root=root, exclusions=Exclusions.from_globs(globs, root), pattern=pattern, workspace=excluded_directory
    )
    plan_partitions = partial(_plan_directory_partitions, path_filter)
    if root.has_paginated_listing:
        return Source(location=root, partitions=plan_partitions(), is_skipped=path_filter.is_skipped)
    return Source(
        location=root,
        partitions=[partial(_list_recursively, root, path_filter)],
        plan_partitions=lambda executors: executors.call_on_executor(plan_partitions),
        is_skipped=path_filter.is_skipped,
    )


def _plan_directory_partitions(path_filter: PathFilter) -> list[ListingPartition]:
    """Partition the listing by subdirectory, breadth first, until there are `_TARGET_PARTITION_COUNT` partitions."""
    partitions: list[ListingPartition] = []
    pending_directories = deque([path_filter.root])
    while pending_directories and len(partitions) + len(pending_directories) < _TARGET_PARTITION_COUNT:
        directory = pending_directories.popleft()
        children = list(islice(scan_directory(directory), _MAX_SCANNED_CHILDREN + 1))
        if len(children) > _MAX_SCANNED_CHILDREN:  # One task lists this directory as a stream.
            partitions.append(partial(_list_recursively, directory, path_filter))
            continue
        partitions.append(partial(_list_direct_files, directory, path_filter))
        directories = (child for child in children if isinstance(child, Location))
        pending_directories.extend(child for child in directories if not path_filter.get_directory_skip_reason(child))
    return partitions + [partial(_list_recursively, directory, path_filter) for directory in pending_directories]


def _list_direct_files(directory: Location, path_filter: PathFilter) -> Iterator[ListingBatch]:
    def iter_children() -> Iterator[FileEntry | SkippedDirectory]:
        for child in scan_directory(directory):
            if isinstance(child, FileEntry):
                yield child
            elif reason := path_filter.get_directory_skip_reason(child):
                yield SkippedDirectory(location=child, reason=reason)

    return _iter_listing_batches(iter_children(), path_filter)


def _list_recursively(directory: Location, path_filter: PathFilter) -> Iterator[ListingBatch]:
    return _iter_listing_batches(walk_tree(directory, path_filter.get_directory_skip_reason), path_filter)


def _iter_listing_batches(
    children: Iterable[FileEntry | SkippedDirectory], path_filter: PathFilter
) -> Iterator[ListingBatch]:
    for batch in batched(children, _LISTING_BATCH_SIZE, strict=False):
        videos, skip_counts = [], Counter[str]()
        for child in batch:
            if isinstance(child, SkippedDirectory):
                skip_counts[child.reason] += 1
            elif reason := path_filter.get_file_skip_reason(child.location, child.target):
                skip_counts[reason] += 1
            else:
                videos.append(child)
        yield ListingBatch(
            videos=build_listing_table(videos, [""] * len(videos)),
            non_media_count=skip_counts[NOT_MEDIA_REASON],
            skipped={reason: skip_counts[reason] for reason in SKIP_REASONS},
        )
