"""The listing: the table of videos that every source type yields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from medspark.inputs.sources.directory_listing import FileEntry

SCHEMA = pa.schema(
    {"id": pa.string(), "uri": pa.string(), "revision": pa.string(), "size": pa.int64(), "target_uri": pa.string()}
)
"""`target_uri` is the URI of `FileEntry.target`, or null."""


class ListingBatch(NamedTuple):
    videos: pa.Table
    non_media_count: int
    """The number of files that were omitted because their names match `NOT_MEDIA`."""
    skipped: Mapping[str, int] = {}
    """The number of files and directories for each of `skipped_names.SKIP_REASONS`."""


ListingPartition = Callable[[], Iterator[ListingBatch]]
"""A function that lists one partition of a source, in one task."""


def build_listing_table(entries: Sequence[FileEntry], ids: Sequence[str]) -> pa.Table:
    """Return a table of `SCHEMA` with a row per entry. An empty id defaults to the URI."""
    uris = [entry.location.uri for entry in entries]
    return pa.table(
        [
            [video_id or uri for video_id, uri in zip(ids, uris, strict=True)],
            uris,
            [entry.revision for entry in entries],
            [entry.size for entry in entries],
            [entry.target and entry.target.uri for entry in entries],
        ],
        schema=SCHEMA,
    )
