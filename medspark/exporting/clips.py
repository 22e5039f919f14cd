"""Write an audio clip for each occurrence, and `clips.csv`, which lists them."""

import logging
from collections.abc import Iterable
from contextlib import closing
from itertools import batched

import pyarrow as pa

from medspark.core.location import Location
from medspark.decoding.client import decoder_process, save_clips_in_worker
from medspark.exporting.directory import OutputDirectory
from medspark.exporting.source_check import find_changed_videos
from medspark.exporting.writers import Hit, build_file_stem, escape_file_name, write_table
from medspark.inputs.settings import IndexSettings
from medspark.scoring.hits import HIT_SCHEMA
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

_SCHEMA = HIT_SCHEMA.append(pa.field("clip", pa.string()))
_MAX_CLIP_DURATION_S = 60
_BATCH_SIZE = 1000


def write_clips(
    directory: OutputDirectory, videos: Iterable[list[Hit]], workspace: Workspace, index_settings: IndexSettings
) -> int:
    """Write a WAV file per hit, and `clips.csv`. This is a `registry.FormatWriter`."""
    hit_count = 0
    with closing(decoder_process):
        for batch in batched(videos, _BATCH_SIZE, strict=False):
            sources = {hits[0]["id"]: (Location.parse(hits[0]["uri"]), hits[0]["revision"]) for hits in batch}
            skip_reasons = find_changed_videos(workspace, sources, index_settings)
            for hits in batch:
                _write_video_clips(directory, hits, skip_reasons.get(hits[0]["id"]), index_settings)
                hit_count += len(hits)
    directory.delete_stale_files()
    row_batches = batched(directory.iter_rows(), _BATCH_SIZE, strict=False)
    write_table(
        directory.location / "clips.csv", (pa.Table.from_pylist(rows, _SCHEMA) for rows in row_batches), _SCHEMA
    )
    return hit_count


def _write_video_clips(
    directory: OutputDirectory, hits: list[Hit], skip_reason: str | None, index_settings: IndexSettings
) -> None:
    """Write one video's clips, unless there is a `skip_reason`. The row of a clip that was not cut has no `clip`."""
    file_names = [
        f"{build_file_stem(hit)}-{hit['start_s']:08.2f}-{hit['end_s']:.2f}-{escape_file_name(hit['event'])}.wav"
        for hit in hits
    ]
    intervals = [(hit["start_s"], min(hit["end_s"], hit["start_s"] + _MAX_CLIP_DURATION_S)) for hit in hits]
    video, clip_files = Location.parse(hits[0]["uri"]), [directory.location / name for name in file_names]
    saved_indices: set[int] = set()
    if skip_reason is None:
        decode_result = save_clips_in_worker(video, intervals, clip_files, index_settings)
        saved_indices, skip_reason = decode_result.result or set(), decode_result.reason
    for index in set(range(len(hits))) - saved_indices:
        # An earlier clip of the same revision has the scored audio, and may be its only copy.
        if (directory.get_earlier_row(file_names[index]) or {}).get("revision") == hits[index]["revision"]:
            saved_indices.add(index)
    if len(saved_indices) < len(hits):
        log.warning(
            "Some clips of %s were not written: %s.", video, skip_reason or "it has changed since it was indexed"
        )
    for index, (hit, clip_file) in enumerate(zip(hits, clip_files, strict=True)):
        is_saved = index in saved_indices
        row = {**hit, "clip": clip_file.name if is_saved else None}
        directory.register_file(clip_file.name, clip_file.read() if is_saved else None, row)
