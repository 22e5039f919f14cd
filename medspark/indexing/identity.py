"""File identity checks that a planning bucket cannot make from its own rows.

The first planning pass spills the candidates. If a check produces findings, planning is repeated with them.
"""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.arrays import Array
from medspark.core.location import Location
from medspark.core.progress import track_progress
from medspark.decoding.client import decode_in_worker
from medspark.features.segment_comparison import have_equal_band_levels
from medspark.inputs.settings import IndexSettings
from medspark.inputs.sources.directory_listing import stat_file
from medspark.spark.cluster import Cluster
from medspark.spark.join import join_by_id
from medspark.workspace.index_table import STATUSES_WITH_FEATURES, read_videos, split_revisions
from medspark.workspace.spill import read_spill_files, write_spill_file
from medspark.workspace.table import DataFile
from medspark.workspace.workspace import Workspace

FINDINGS_SCHEMA = pa.schema(dict.fromkeys(("id", "revision", "finding"), pa.string()))
"""A finding applies to the listed video that has this `id` and `revision`."""

DUPLICATE_LINK, SAME_AUDIO, UNREADABLE = "duplicate_link", "same_audio", "unreadable"

_LINKED_VIDEOS_SCHEMA = pa.schema(
    {"id": pa.string(), "link_id": pa.string(), "revision": pa.string(), "is_indexed": pa.bool_()}
)
"""`id` is the URI of the link's target, so that the join brings all links to one file into one bucket."""


class _IndexRow(TypedDict):
    id: str
    uri: str
    revision: str
    file_revision: str
    """`revision` without its decoder suffix."""
    status: str
    duration_s: float | None


def iter_spill_file(file: Location) -> Iterator[pa.Table]:
    yield read_spill_files(file)


def has_finding(videos: pa.Table, findings: pa.Table, finding: str) -> Array:
    """Return a boolean mask over `videos`: True where `findings` has `finding` for the video's id and revision."""
    findings = findings.filter(pc.equal(findings["finding"], finding))
    revisions = findings["revision"].take(pc.index_in(videos["id"], findings["id"].combine_chunks()))
    return np.array(pc.equal(revisions, videos["revision"]).fill_null(False), bool)


def write_linked_videos(scratch: Location, videos: pa.Table, is_indexed: pa.ChunkedArray) -> list[Location]:
    """Write the listed `videos` that are reached through a symlink to a spill file. Return it, or [] if none are.

    `is_indexed` has one boolean per video.
    """
    rows = pa.table([videos["target_uri"], videos["id"], videos["revision"], is_indexed], schema=_LINKED_VIDEOS_SCHEMA)
    rows = rows.filter(rows["id"].is_valid())
    return [write_spill_file(scratch, rows)] if rows.num_rows else []


def find_duplicate_links(cluster: Cluster, linked_videos: Sequence[Location]) -> list[Location]:
    """Return spill files of findings for all but one of the links to each file.

    The link that is kept is an indexed one if there is any, and otherwise the first in sort order.
    """
    if not linked_videos:
        return []
    side = (_LINKED_VIDEOS_SCHEMA, [partial(iter_spill_file, file) for file in linked_videos])
    return [
        file
        for files in join_by_id(cluster, [side], partial(_write_duplicate_findings, cluster.scratch))
        for file in files
    ]


def _write_duplicate_findings(scratch: Location, sides: list[pa.Table], bucket_count: int) -> list[Location]:
    links = sides[0].sort_by([("is_indexed", "descending"), ("link_id", "ascending")])
    targets = links["id"].combine_chunks()
    duplicates = links.filter(pc.index_in(targets, targets).to_numpy() != np.arange(len(targets)))
    columns = [duplicates["link_id"], duplicates["revision"], pa.repeat(DUPLICATE_LINK, len(duplicates))]
    return [write_spill_file(scratch, pa.table(columns, schema=FINDINGS_SCHEMA))] if len(duplicates) else []


def verify_moves(
    cluster: Cluster, workspace: Workspace, settings: IndexSettings, tasks: Sequence[Location]
) -> list[Location]:
    """Compare files that have the size of an index row, but not its modification time, with that row.

    Each of `tasks` is a spill file of listed videos, with the `containing_file` and `row` of their index rows.
    Returns spill files of findings. A file with other audio has no finding.
    """
    if not tasks:
        return []
    verify_task = partial(_verify_task, workspace, settings, cluster.scratch)
    with track_progress("Verifying moved videos", len(tasks), "tasks") as report_progress:
        return cluster.map_items(verify_task, tasks, task_count=len(tasks), report_progress=report_progress)


def _verify_task(workspace: Workspace, settings: IndexSettings, scratch: Location, task: Location) -> Location:
    videos, findings = read_spill_files(task), []
    for file_name in videos["containing_file"].unique().to_pylist():
        file = DataFile(name=file_name, size=0, row_count=0)
        rows = workspace.index.read_columns(file, ["id", "uri", "revision", "status", "duration_s"])
        rows = rows.append_column("file_revision", split_revisions(rows["revision"])[0])
        for video in videos.filter(pc.equal(videos["containing_file"], file_name)).to_pylist():
            (row,) = rows.slice(video["row"], 1).to_pylist()
            if finding := _compare_with_row(workspace, settings, Location.parse(video["uri"]), file, row):
                findings.append({**video, "finding": finding})
    return write_spill_file(scratch, pa.Table.from_pylist(findings, FINDINGS_SCHEMA))


def _compare_with_row(
    workspace: Workspace, settings: IndexSettings, location: Location, file: DataFile, row: _IndexRow
) -> str | None:
    """Compare bytes if the indexed file still exists unchanged. Otherwise decode, and compare the stored features."""
    original = Location.parse(row["uri"])
    if original.is_local and location.is_local and stat_file(original).revision == row["file_revision"]:
        with suppress(OSError):  # Decoding reports the error.
            if filecmp.cmp(original.path, location.path, shallow=False):
                return SAME_AUDIO
    decode_result = decode_in_worker(location, workspace.features, settings)
    if decode_result.is_transient:
        return UNREADABLE
    if decode_result.result is None or row["status"] not in STATUSES_WITH_FEATURES:
        return (
            SAME_AUDIO
            if (decode_result.status, decode_result.duration_s) == (row["status"], row["duration_s"])
            else None
        )
    (stored_video,) = read_videos(workspace.index, file, ["segments"], workspace.index.build_id_mask(file, [row["id"]]))
    return (
        SAME_AUDIO if have_equal_band_levels(stored_video.arrays["segments"], decode_result.result.segments) else None
    )
