"""`score`: score the videos that the current model has not scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Unpack

import numpy as np
import pyarrow as pa

from medspark.config import Options
from medspark.core.location import PathLike
from medspark.core.results import ScoreCounts, ScoreResult
from medspark.engine.derived_table import KEY_COLUMNS
from medspark.engine.repair import repair_results
from medspark.engine.result_tables import ResultTables
from medspark.engine.run import RunContext, start_run
from medspark.indexing.embeddings import embed_videos
from medspark.scoring.advice import format_advice_notes
from medspark.scoring.model_assembly import build_occurrence_columns, build_score_columns, load_fused_model
from medspark.workspace.embeddings import EmbeddingReader
from medspark.workspace.index_table import read_videos
from medspark.workspace.integrity import record_scoring_finished, verify_fits
from medspark.workspace.models import load_current_model, set_served_model
from medspark.workspace.table import DataFile

_TASK_VIDEOS = 5_000


def score(workspace: PathLike, **options: Unpack[Options]) -> ScoreResult:
    """Score new and changed videos with the current model, which `search` then serves."""
    with start_run("score", workspace, options) as run:
        counts = score_index(run)
        return {**run.record_result(counts), **counts}


def score_index(run: RunContext) -> ScoreCounts:
    """Update the current model's scores and occurrences to the latest index, and mark the model as served."""
    workspace, cluster, index_settings = run.workspace, run.cluster, run.settings.index
    model, index_snapshot, embeddings = load_current_model(workspace), None, None
    verify_fits(workspace, model)
    run.add_warnings(repair_results(cluster, workspace, model))
    if model.encoder:
        with run.measure_stage("index"):
            embedding_result = embed_videos(cluster, workspace, model.encoder, index_settings)
        run.add_warnings(embedding_result.warnings)
        index_snapshot, embeddings = embedding_result.index_snapshot, embedding_result.embeddings
    results = ModelResults(workspace=workspace, model=model, embeddings=embeddings, run_id=run.id)
    with run.measure_stage("score"):
        update = results.update_rows(
            cluster, index_snapshot, task_videos=_TASK_VIDEOS, wave_tasks=index_settings.wave_tasks
        )
    for table in results.tables:
        record_scoring_finished(table)
    set_served_model(workspace, model, update.index_snapshot.version)
    run.add_warnings(format_advice_notes(model))
    counts = update.initial_diff.counts
    return {
        "model": model.id,
        "scored": update.written_count,
        "unchanged": counts["unchanged"],
        "no_sound": counts["no_sound"],
    }


@dataclass(frozen=True, kw_only=True)
class ModelResults(ResultTables):
    """One model's scores and occurrences, which one pass over the features computes together."""

    embeddings: EmbeddingReader | None
    run_id: str

    def compute_rows(self, file: DataFile, mask: pa.Array, started: datetime) -> Iterator[pa.Table]:
        fused_model, index = load_fused_model(self.workspace, self.model.id), self.workspace.index
        rows = index.read_columns(file, [*KEY_COLUMNS, "duration_s"])
        row_indices = {video_id: row_index for row_index, video_id in enumerate(rows["id"].to_pylist())}
        durations = rows["duration_s"].to_pylist()
        read_embeddings = self.embeddings.read_embeddings if self.embeddings else None
        predictions = {
            row_indices[video.id]: fused_model(video, durations[row_indices[video.id]])._replace(timeline=np.empty(0))
            for video in read_videos(index, file, fused_model.columns, mask, read_embeddings)
        }
        if row_count := len(predictions):
            columns = {name: rows[name].take(list(predictions)) for name in KEY_COLUMNS}
            columns |= {"run": pa.repeat(self.run_id, row_count), "scored_at": pa.repeat(started, row_count)}
            values = list(predictions.values())
            yield pa.table(columns | build_occurrence_columns(values) | build_score_columns(values), schema=self.schema)
