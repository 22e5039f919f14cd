"""The indexing task: decode videos sequentially in a worker process, and write one Parquet file per table."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import datetime
from typing import Any, NamedTuple, TypedDict

import pyarrow as pa

from medspark.audio.types import DecodeResult
from medspark.core.batching import batch_by_size
from medspark.core.location import Location
from medspark.core.results import IndexFailure
from medspark.decoding.client import decode_and_embed_in_worker
from medspark.decoding.types import ExtractedFeatures
from medspark.features.encoders import EncoderReference
from medspark.features.layout import Features
from medspark.features.video_descriptor import compute_summary
from medspark.inputs.settings import IndexSettings
from medspark.spark.devices import get_task_gpu_index
from medspark.workspace import index_table, sidecar_files
from medspark.workspace.arrow_arrays import FLOAT_LIST_TYPE, convert_matrix_to_arrow
from medspark.workspace.embeddings import build_embeddings_row, open_embeddings_table
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

MAX_REPORTED_FAILURES = 10
_BATCH_DURATION_S = 500


class _PlannedVideo(TypedDict):
    """The columns of a `DecodeTask` row that indexing uses."""

    id: str
    uri: str
    revision: str
    attempts: int
    has_valid_row: bool
    """Whether the index has a row of this revision that did not fail."""


class IndexTaskResult(NamedTuple):
    files: list[DataFile]
    embeddings_files: list[DataFile]
    status_counts: Counter[str]
    duration_s: float
    failures: list[IndexFailure]
    """At most `MAX_REPORTED_FAILURES` of the failures."""
    repeat_failure_count: int
    """The number of failed files that had already failed at the same revision."""
    kept_row_count: int
    """The number of unchanged files that could not be decoded again, and keep their existing rows."""
    kept_row_reason: str | None
    """The location and error of the first such file."""


def index_videos(
    workspace: Workspace,
    settings: IndexSettings,
    source: str,
    started: datetime,
    videos: pa.Table,
    encoder: EncoderReference | None = None,
) -> IndexTaskResult:
    """Decode `videos`, and write their index rows, and embeddings if `encoder` is set, to uncommitted data files.

    `videos` holds the rows of a `DecodeTask`. The URI `source` and the time `started` are stored in each row.
    """
    status_counts = Counter[str]()
    duration_s, repeat_failure_count = 0.0, 0
    failures: list[IndexFailure] = []
    kept_row_reasons = []
    embeddings_table = open_embeddings_table(workspace, encoder.name) if encoder else None
    embeddings_writer = embeddings_table.open_writer() if embeddings_table else None

    def index_video(video: _PlannedVideo) -> dict[str, Any] | None:
        """Return the new row, or None to keep the existing one. Returning frees a long video's arrays early."""
        nonlocal duration_s, repeat_failure_count
        decode_result = decode_and_embed_in_worker(
            Location.parse(video["uri"]), workspace.features, encoder, get_task_gpu_index(), settings
        )
        if decode_result.status == "failed" and video["has_valid_row"]:
            kept_row_reasons.append(f"{Location.parse(video['uri'])}: {decode_result.reason}")
            return None
        status_counts[decode_result.status] += 1
        duration_s += decode_result.duration_s or 0
        if decode_result.status == "failed":
            failures.append({"uri": video["uri"], "reason": decode_result.reason or ""})
            repeat_failure_count += video["attempts"] > 1
        row = _build_row(video, source, started, decode_result)
        if extracted := decode_result.result:
            row |= _build_feature_columns(workspace.index, extracted.features)
            if embeddings_table and embeddings_writer and extracted.embeddings is not None:
                embeddings_writer.add_rows(build_embeddings_row(embeddings_table, row, extracted.embeddings))
        return row

    with embeddings_writer or nullcontext():
        files = workspace.index.write(_iter_tables(filter(None, map(index_video, videos.to_pylist()))))
    return IndexTaskResult(
        files=files,
        embeddings_files=embeddings_writer.files if embeddings_writer else [],
        status_counts=status_counts,
        duration_s=duration_s,
        failures=failures[:MAX_REPORTED_FAILURES],
        repeat_failure_count=repeat_failure_count,
        kept_row_count=len(kept_row_reasons),
        kept_row_reason=next(iter(kept_row_reasons), None),
    )


def _build_row(
    video: _PlannedVideo, source: str, started: datetime, decode_result: DecodeResult[ExtractedFeatures]
) -> dict[str, Any]:
    """Return the video's row, with nulls for its features."""
    return {
        **dict.fromkeys(index_table.SCHEMA.names),
        **video,
        "revision": video["revision"] + index_table.DECODER_SUFFIX,
        "source": source,
        "indexed_at": started,
        "status": decode_result.status,
        "reason": decode_result.reason and decode_result.reason.encode(errors="replace").decode(),
        "may_pass": decode_result.is_transient,
        "duration_s": decode_result.duration_s,
    }


def _build_feature_columns(index: Table, features: Features) -> dict[str, Any]:
    columns = {"music_ratio": features.music_ratio, "summary": compute_summary(features.segments).tobytes()}
    arrays = {"segments": features.segments, "frames": features.frames}
    if sidecar_files.is_long("segments", features.segments):
        return {**columns, sidecar_files.COLUMN: sidecar_files.write_sidecar_file(index, arrays)}
    return {**columns, **arrays}


def _iter_tables(rows: Iterator[dict[str, Any]]) -> Iterator[pa.Table]:
    """Yield `rows` as Arrow tables. Short videos are batched, because each table has a fixed overhead."""
    for batch in batch_by_size(rows, lambda row: row["duration_s"] or 1, _BATCH_DURATION_S):
        columns = [
            pa.chunked_array([convert_matrix_to_arrow(row[field.name]) for row in batch])
            if field.type == FLOAT_LIST_TYPE
            else pa.array([row[field.name] for row in batch], field.type)
            for field in index_table.SCHEMA
        ]
        yield pa.table(columns, schema=index_table.SCHEMA)
