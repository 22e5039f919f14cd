"""List the videos of a manifest: a table with `path`, and optionally `id`, `size` and `modified`."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import batched
from math import ceil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.dataframes import TableSource, wrap_parquet_directory
from medspark.inputs.sources.directory_listing import NOT_MEDIA, FileEntry, make_missing_entry, stat_file, walk_tree
from medspark.inputs.sources.listing import ListingBatch, ListingPartition, build_listing_table
from medspark.inputs.tables.reader import read_header, read_table, resolve_column_names

_COLUMNS = ("path", "id", "size", "modified")
_OTHER_LAYOUTS = (("media_file", "clipid", *_COLUMNS[2:]), ("filename", *_COLUMNS[1:]))
"""TRECVID's ClipMD, and ESC-50's table."""
_PARTITION_ROWS = 4_000_000
_MAX_PARTITIONS = 64
_LISTING_PAGE_SIZE = 1_000


def plan_partitions(manifest: Location, root: Location) -> list[ListingPartition]:
    """Partition a Parquet manifest by row group. Any other manifest is a single partition.

    Relative paths are resolved against `root`.
    """
    _check_has_videos(manifest, _read_manifest(manifest, None))
    if not manifest.name.lower().endswith(".parquet"):
        return [partial(_list_videos, manifest, root, partial(_read_manifest, manifest, None))]
    metadata = pq.read_metadata(manifest.path, filesystem=manifest.filesystem)
    row_group_count = metadata.num_row_groups
    groups_per_partition = max(1, row_group_count * _PARTITION_ROWS // max(metadata.num_rows, 1))
    row_group_ranges = (
        range(start_index, min(start_index + groups_per_partition, row_group_count))
        for start_index in range(0, row_group_count, groups_per_partition)
    )
    return [
        partial(_list_videos, manifest, root, partial(_read_manifest, manifest, row_groups))
        for row_groups in row_group_ranges
    ]


def plan_table_partitions(table: TableSource, root: Location) -> list[ListingPartition]:
    """Return a partition for each batch of an in-memory table. Each partition serialises only its own rows."""
    batches = list(_read_manifest(table, None))
    _check_has_videos(table, batches)
    return [partial(_list_videos, str(table), root, partial(iter, [rows])) for rows in batches]


def plan_directory_partitions(directory: Location, files: Sequence[Location], root: Location) -> list[ListingPartition]:
    """Partition the `files` of the Parquet dataset in `directory`. Relative paths are resolved against `root`."""
    _check_has_videos(directory, _read_manifest(wrap_parquet_directory(directory, files), None))
    return [
        partial(_list_videos, directory, root, partial(_read_files, directory, file_group))
        for file_group in _group_files(files)
    ]


def plan_spilled_partitions(display_name: str, files: Sequence[Location], root: Location) -> list[ListingPartition]:
    """Partition the `files` to which a Spark DataFrame's manifest columns were spilled.

    Error messages call the table `display_name`. Relative paths are resolved against `root`.
    """
    return [
        partial(_list_videos, display_name, root, partial(_read_files, file_group[0].parent, file_group))
        for file_group in _group_files(files)
    ]


def list_manifest_columns(table: TableSource) -> list[str]:
    """Return the names of the columns of `table` that a manifest uses."""
    layout = _detect_layout(table)
    return list(resolve_column_names(table, table.header, layout, [layout[:1]]).values())


def _group_files(files: Sequence[Location]) -> list[tuple[Location, ...]]:
    """Split `files` into at most `_MAX_PARTITIONS` groups, since each partition may list an object store prefix."""
    return list(batched(files, ceil(len(files) / _MAX_PARTITIONS) or 1, strict=False))


def _check_has_videos(manifest: Location, batches: Iterable[pa.Table]) -> None:
    if not any(_filter_media_rows(manifest, rows).num_rows for rows in batches):
        raise UserError(f"{manifest} has no videos.")


def _detect_layout(manifest: Location) -> tuple[str, ...]:
    header = read_header(manifest, ("path", *(columns[0] for columns in _OTHER_LAYOUTS)))
    return next((layout for layout in _OTHER_LAYOUTS if layout[0] in header and "path" not in header), _COLUMNS)


def _read_manifest(manifest: Location, row_groups: range | None) -> Iterator[pa.Table]:
    columns = _detect_layout(manifest)
    for rows in read_table(manifest, columns, [columns[:1]], row_groups):
        yield rows.rename_columns([*_COLUMNS, "line"])


def _read_files(directory: Location, files: Sequence[Location]) -> Iterator[pa.Table]:
    return _read_manifest(wrap_parquet_directory(directory, files), None)


def _filter_media_rows(manifest: Location | str, rows: pa.Table) -> pa.Table:
    pathless_rows = rows.filter(pc.and_(pc.equal(rows["path"], ""), pc.not_equal(rows["id"], "")))
    if pathless_rows.num_rows:
        raise UserError(f"{manifest}, line {pathless_rows['line'][0]}: the path is empty.")
    # Extensions repeat, so each distinct one is matched once. Only the paths that pass are matched in full.
    suffixes = pc.dictionary_encode(pc.utf8_slice_codeunits(rows["path"], -4).combine_chunks())
    rows = rows.filter(pc.invert(pc.take(pc.match_substring_regex(suffixes.dictionary, NOT_MEDIA), suffixes.indices)))
    return rows.filter(
        pc.and_(pc.not_equal(rows["path"], ""), pc.invert(pc.match_substring_regex(rows["path"], NOT_MEDIA)))
    )


def _list_videos(
    manifest: Location | str, root: Location, read_batches: Callable[[], Iterable[pa.Table]]
) -> Iterator[ListingBatch]:
    resolve_path = _make_path_resolver(root)
    pending_by_bucket: dict[tuple[str, str], list[tuple[Location, str]]] = defaultdict(list)
    for rows in read_batches():
        media_rows = _filter_media_rows(manifest, rows)
        entries, ids = [], []
        for path, video_id, size, modified, line in zip(
            *(column.to_pylist() for column in media_rows.columns), strict=True
        ):
            location = resolve_path(path)
            if size and modified:
                size_bytes = _parse_size(size, f"{manifest}, line {line}")
                entries.append(FileEntry(location=location, size=size_bytes, revision=f"{size_bytes}:{modified}"))
            elif location.is_local:
                entries.append(stat_file(location))
            else:
                pending_by_bucket[location.scheme, location.authority].append((location, video_id))
                continue
            ids.append(video_id)
        yield ListingBatch(
            videos=build_listing_table(entries, ids), non_media_count=rows.num_rows - media_rows.num_rows
        )
    for videos in pending_by_bucket.values():
        locations, video_ids = zip(*videos, strict=True)
        yield ListingBatch(
            videos=build_listing_table(_fetch_entries_by_listing(locations), video_ids), non_media_count=0
        )


def _make_path_resolver(base_directory: Location) -> Callable[[str], Location]:
    """Return a function that resolves a path against `base_directory`, as a listing of its directory names it."""
    resolve_symlinks = lru_cache(4096)(Location.resolve_symlinks)

    def resolve_path(path: str) -> Location:
        location = Location.parse(path if "/" in path else path.replace("\\", "/"), base=base_directory)
        return resolve_symlinks(location.parent) / location.name

    return resolve_path


def _parse_size(text: str, source_position: str) -> int:
    if len(text) < 16 and text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d{1,3}([,.\s]\d{3}){1,4}", text):  # A byte count is an integer: these are thousands separators.
        return int(re.sub(r"\D", "", text))
    if not re.fullmatch(r"\d{1,15}(\.0+)?|\d(\.\d+)?[eE]\+?(0?\d|1[0-4])", text):
        raise UserError(f"{source_position}: the size {text!r} is not an integer number of bytes.")
    return round(float(text))


def _fetch_entries_by_listing(locations: Sequence[Location]) -> list[FileEntry]:
    """Return the entries of objects in one bucket by listing their common prefix, to avoid a request per object."""
    common_prefix = locations[0].with_path(os.path.commonpath([location.parent.path for location in locations]))
    requested_locations, entries = set(locations), {}
    # Listing takes a request per page. Beyond one page per requested object, a request per object is cheaper.
    if common_prefix.has_paginated_listing or len(requested_locations) > _LISTING_PAGE_SIZE:
        max_listed_count = _LISTING_PAGE_SIZE * len(requested_locations)
        for listed_count, entry in enumerate(walk_tree(common_prefix, lambda _: None), start=1):
            if isinstance(entry, FileEntry) and entry.location in requested_locations:
                entries[entry.location] = entry
            if len(entries) == len(requested_locations) or listed_count >= max_listed_count:
                break
        else:
            return [entries.get(location) or make_missing_entry(location) for location in locations]
    return [entries.get(location) or stat_file(location) for location in locations]
