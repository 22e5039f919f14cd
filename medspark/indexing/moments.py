"""Keep the moment index up to date with the index. It is computed from stored features, so nothing is decoded."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa

from medspark.core.errors import DamagedFileError
from medspark.core.location import Location
from medspark.engine.derived_table import DerivedTable, TableUpdate
from medspark.indexing.embeddings import EmbeddingResult, EmbeddingsTable
from medspark.inputs.settings import IndexSettings
from medspark.workspace.embeddings import get_class_head
from medspark.workspace.moments_table import (
    ROLES,
    MomentsRecord,
    get_record_file,
    list_moments_tables,
    list_replaced_directories,
    load_projection,
    load_record,
    open_record_table,
    read_projection,
    set_current_record,
    start_table,
)
from medspark.workspace.statistics import compute_index_totals
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    from medspark.engine.run import RunContext
    from medspark.indexing.moment_rows import WindowReader
    from medspark.spark.cluster import Cluster

log = logging.getLogger(__name__)

_VIDEOS_PER_TASK = 10_000
_REFIT_GROWTH_FACTOR = 2


@dataclass(frozen=True, kw_only=True)
class MomentsTable(DerivedTable):
    name = "moments"
    progress_title = "Storing moments"

    record: MomentsRecord
    reader: WindowReader

    @property
    def tables(self) -> Sequence[Table]:
        return [open_record_table(self.workspace, self.record)]

    def compute_rows(self, file: DataFile, mask: pa.Array, started: datetime) -> Iterator[pa.Table]:
        return self.reader.compute_rows(load_projection(open_record_table(self.workspace, self.record)), file, mask)

    @classmethod
    def list_tables(cls, workspace: Workspace) -> list[Table]:
        return list_moments_tables(workspace)

    @classmethod
    def list_replaced_tables(cls, workspace: Workspace, cutoff: datetime) -> list[Location]:
        return list_replaced_directories(workspace, cutoff)

    @classmethod
    def repair_before_index(cls, run: RunContext) -> None:
        """Also delete a record if it or its projection is corrupt, so that the projection is refitted."""
        from medspark.engine.repair import report_rebuild

        for role in ROLES:
            try:
                if record := load_record(run.workspace, role):
                    read_projection(open_record_table(run.workspace, record))
            except DamagedFileError as error:
                report_rebuild(error)
                get_record_file(run.workspace, role).delete_recursively()
        super().repair_before_index(run)

    @classmethod
    def update_after_index(cls, run: RunContext, upstream: Mapping[str, TableUpdate]) -> TableUpdate | None:
        embedding_result = upstream.get(EmbeddingsTable.name)
        assert isinstance(embedding_result, EmbeddingResult | None)
        return update_moments(run.cluster, run.workspace, embedding_result, run.settings.index)


def update_moments(
    cluster: Cluster, workspace: Workspace, embedding_result: EmbeddingResult | None, settings: IndexSettings
) -> TableUpdate | None:
    """Compute the missing moment rows. Return the update, or None if the table is current or there is no audio.

    `embedding_result` is this run's update of the embeddings, or None if the workspace has no encoder. The projection
    is refitted when the encoder or the context features have changed, or the collection's duration has doubled. Unless
    the features have changed, searches use the old table until the new one is complete.
    """
    snapshot, encoder = (
        (embedding_result.index_snapshot, embedding_result.encoder)
        if embedding_result
        else (workspace.index.load_snapshot(), None)
    )
    total_duration_s = compute_index_totals(workspace, snapshot)["hours"] * 3600
    records = filter(None, (load_record(workspace, "next"), load_record(workspace, "current")))
    record = next((record for record in records if _is_projection_valid(record, encoder, total_duration_s)), None)
    table = open_record_table(workspace, record) if record else None
    is_complete = (
        record
        and table
        and record.row_count == table.load_snapshot().row_count
        and MomentsTable.has_current_version(table)
    )
    if (
        record
        and is_complete
        and record.index_version == snapshot.version
        and not (embedding_result and embedding_result.written_count)
    ):
        return None

    from medspark.engine.repair import repair_table
    from medspark.indexing.moment_rows import WindowReader, fit_moment_projection  # This module imports numba.

    reader = WindowReader(
        index=workspace.index,
        total_duration_s=total_duration_s,
        read_embeddings=embedding_result.embeddings.read_embeddings if embedding_result else None,
        class_head=get_class_head(workspace, encoder),
    )
    if record is None:
        log.info("Fitting the moment index to the collection")
        projection = fit_moment_projection(chain(*cluster.map_items(reader.sample_blocks, snapshot.files)))
        if projection is None:
            return None
        record = start_table(workspace, projection, encoder, total_duration_s)
        repair_table(cluster, open_record_table(workspace, record))  # An earlier fit may have had the same digest.
    derived_table = MomentsTable(
        workspace=workspace, record=record, reader=replace(reader, total_duration_s=record.seconds)
    )
    update = derived_table.update_rows(cluster, snapshot, task_videos=_VIDEOS_PER_TASK, wave_tasks=settings.wave_tasks)
    set_current_record(workspace, record, snapshot.version)
    return update


def _is_projection_valid(record: MomentsRecord, encoder: str | None, total_duration_s: float) -> bool:
    return (
        record.has_current_features
        and record.encoder == encoder
        and total_duration_s < _REFIT_GROWTH_FACTOR * record.seconds
    )
