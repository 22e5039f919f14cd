"""Compute and store a pretrained encoder's embeddings for the indexed videos that have none."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import pyarrow as pa

from medspark.core.arrays import Array
from medspark.core.errors import MedsparkError
from medspark.core.location import Location
from medspark.engine.derived_table import KEY_COLUMNS, DerivedTable, RowFailure, TableUpdate
from medspark.features.encoders import EncoderReference
from medspark.inputs.settings import IndexSettings
from medspark.workspace.embeddings import (
    EmbeddingReader,
    build_embeddings_row,
    list_embeddings_tables,
    open_embeddings_table,
)
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    from medspark.audio.types import DecodeResult
    from medspark.engine.run import RunContext
    from medspark.spark.cluster import Cluster


@dataclass(frozen=True, kw_only=True)
class EmbeddingResult(TableUpdate):
    """The result of `embed_videos`. Each video with features in `index_snapshot` is embedded or in `failed_ids`."""

    encoder: str
    embeddings: EmbeddingReader
    failed_ids: frozenset[str]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class EmbeddingsTable(DerivedTable):
    name = "embeddings"
    progress_title = "Embedding"
    count_key = "embedded"

    encoder: EncoderReference
    settings: IndexSettings

    @property
    def tables(self) -> Sequence[Table]:
        return [open_embeddings_table(self.workspace, self.encoder.name)]

    def compute_rows(self, file: DataFile, mask: pa.Array, started: datetime) -> Iterator[pa.Table | RowFailure]:
        from medspark.decoding.client import embed_in_worker
        from medspark.spark.devices import get_task_gpu_index

        (table,) = self.tables
        for video in self.workspace.index.read_columns(file, [*KEY_COLUMNS, "duration_s"]).filter(mask).to_pylist():
            location = Location.parse(video["uri"])
            decode_result = embed_in_worker(location, self.encoder, get_task_gpu_index(), self.settings)
            if reason := _get_failure_reason(decode_result, video["duration_s"]):
                yield RowFailure(f"{location}: {reason}")
            elif decode_result.result is not None:
                yield build_embeddings_row(table, video, decode_result.result)

    def prepare_executors(self, cluster: Cluster) -> None:
        from medspark.indexing.encoder_setup import check_encoder

        check_encoder(cluster, self.encoder)

    @classmethod
    def list_tables(cls, workspace: Workspace) -> list[Table]:
        return list_embeddings_tables(workspace)

    @classmethod
    def get_current_table(cls, workspace: Workspace) -> Table | None:
        return open_embeddings_table(workspace, workspace.features.encoder) if workspace.features.encoder else None

    @classmethod
    def update_after_index(cls, run: RunContext, upstream: Mapping[str, TableUpdate]) -> EmbeddingResult | None:
        if not run.encoder:
            return None
        result = embed_videos(run.cluster, run.workspace, run.encoder, run.settings.index)
        run.add_warnings(result.warnings)
        return result


def embed_videos(cluster: Cluster, workspace: Workspace, encoder: str, settings: IndexSettings) -> EmbeddingResult:
    """Embed the indexed videos that have no embeddings from `encoder`. The next call retries those that fail.

    Raises `MedsparkError` if more than one video fails and their fraction exceeds `settings.max_failed_share`.
    """
    from medspark.engine.incremental import diff_against_index
    from medspark.engine.repair import repair_table
    from medspark.indexing.encoder_setup import prepare_encoder

    index, table = workspace.index, open_embeddings_table(workspace, encoder)
    encoder_reference = prepare_encoder(workspace, encoder)
    repair_table(cluster, table)
    derived_table = EmbeddingsTable(workspace=workspace, encoder=encoder_reference, settings=settings)
    update = derived_table.update_rows(cluster, None, task_videos=settings.task_videos, wave_tasks=settings.wave_tasks)
    initial_diff, written_count = update.initial_diff, update.written_count
    warnings = []
    if failed_count := initial_diff.counts["lacking"] - written_count:
        message = f"{failed_count:,} indexed videos could not be embedded. The first is {update.first_failure}."
        if failed_count > max(
            1, settings.max_failed_share * (initial_diff.counts["lacking"] + initial_diff.counts["unchanged"])
        ):
            raise MedsparkError(message)
        warnings.append(f"{message} `linear` and `mil` skip them, and they get no scores.")
    final_diff = (
        diff_against_index(cluster, index, table, initial_diff.index_snapshot)
        if written_count or initial_diff.stale_spill_files
        else initial_diff
    )
    failed_ids = (
        index.read_columns(selection.file, ["id"])["id"].filter(selection.to_mask())
        for selection in final_diff.missing_rows
    )
    return EmbeddingResult(
        encoder=encoder_reference.name,
        index_snapshot=initial_diff.index_snapshot,
        embeddings=EmbeddingReader(table=table, containing_files=final_diff.containing_files),
        written_count=written_count,
        failed_ids=frozenset(video_id for ids in failed_ids for video_id in ids.to_pylist()),
        warnings=warnings,
    )


def _get_failure_reason(decode_result: DecodeResult[Array], indexed_duration_s: float) -> str | None:
    if decode_result.status == "failed":
        return decode_result.reason
    if decode_result.result is None or decode_result.duration_s != indexed_duration_s:
        return "its audio differs from the indexed audio; run `medspark index --redecode` on its current location"
    return None
