"""Search for a trained event, in the results that `score` stored."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.config import Settings
from medspark.core.batching import batch_by_size
from medspark.core.errors import UserError
from medspark.core.option_names import format_option
from medspark.features.layout import SEGMENT_S
from medspark.retrieval.label_lookup import LabelledSpans, collect_verdicts, load_labelled_spans
from medspark.retrieval.moment_index import map_files_in_threads
from medspark.retrieval.rankers import Timeline
from medspark.retrieval.searchers.protocol import Query, SearcherSpec
from medspark.scoring.advice import format_event_advice
from medspark.scoring.hit_filter import HitFilter, HitStream
from medspark.scoring.model_selection import (
    create_result_reader,
    get_event_index,
    load_results_snapshot,
    load_served_model,
)
from medspark.workspace.embeddings import EmbeddingReader, open_embeddings_table
from medspark.workspace.index_table import build_has_features_mask, read_videos
from medspark.workspace.integrity import verify_fits, verify_table
from medspark.workspace.models import ModelRecord, load_current_model, load_model, open_scores_table
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

_BATCH_ROW_COUNT = 20_000
_TIMELINE_CACHE_SIZE = 200


@dataclass(frozen=True, kw_only=True)
class EventSearcher:
    """Reads the hits of one event from the stored scores or occurrences of `model`."""

    workspace: Workspace
    query: Query
    model: ModelRecord
    event_index: int

    def iter_hits(self, hit_filter: HitFilter) -> HitStream:
        # The caller excludes the spans, which is too costly to do twice.
        reader = create_result_reader(self.model, self.query.options, replace(hit_filter, excluded_spans={}))
        reader.verify_table(self.workspace)
        result_table, snapshot = reader.get_table(self.workspace), load_results_snapshot(self.workspace, reader)
        if advice := format_event_advice(self.model, self.model.events[self.event_index]):
            log.warning("%s", advice)
        condition = None if hit_filter.video_id is None else pc.field("id") == hit_filter.video_id
        rows = result_table.iter_batches(snapshot, ["id", "uri", *reader.list_columns(self.event_index)], condition)
        tables = map(pa.Table.from_batches, batch_by_size(rows, len, _BATCH_ROW_COUNT))
        batches = (reader.extract_hits(table, self.event_index) for table in tables)
        return HitStream(batches, reader.get_threshold(self.event_index))

    def get_timelines(self, video_ids: Collection[str]) -> dict[str, Timeline]:
        """Return the timelines by id. They are not stored, so the model runs again on the stored features."""
        workspace, model = self.workspace, self.model
        verify_fits(workspace, model)
        embedding_files = (
            _find_files(open_embeddings_table(workspace, model.encoder), video_ids) if model.encoder else {}
        )
        timelines = {}
        for video_id, index_file in _find_files(workspace.index, video_ids).items():
            embedding_file = embedding_files.get(video_id)
            if timeline := _predict_timeline(
                workspace, model.id, self.event_index, video_id, index_file, embedding_file
            ):
                timelines[video_id] = timeline
        return timelines

    def find_labelled_spans(self) -> LabelledSpans:
        event, table = self.model.events[self.event_index], open_scores_table(self.workspace, self.model)
        labelled = load_labelled_spans(self.workspace, (self.model, load_current_model(self.workspace)), event)
        if labels := self.query.load_labels(self.workspace):
            verify_table(self.workspace, self.model, table)
            labelled |= collect_verdicts(
                [self.query.event or event, event], labels, table, table.load_snapshot().files
            ).labelled
        return labelled


def open_event_searcher(workspace: Workspace, query: Query, settings: Settings) -> EventSearcher:
    """Return a searcher for `query.event`, by the served model unless `query.model` is set."""
    assert query.event is not None
    if not query.unlabelled and query.load_labels(workspace):
        raise UserError(
            f"With {format_option('event')}, {format_option('labels')} requires {format_option('unlabelled', True)}: "
            "a trained event learns from verdicts only in `medspark train`."
        )
    model = load_served_model(workspace, query.model)
    return EventSearcher(workspace=workspace, query=query, model=model, event_index=get_event_index(model, query.event))


def _find_files(table: Table, video_ids: Collection[str]) -> dict[str, DataFile]:
    """Return the data file that has each video's row, by id."""
    files = table.load_snapshot().files
    masks = map_files_in_threads(table, files, partial(table.build_id_mask, ids=list(video_ids)))
    return {
        video_id: file
        for file, mask in zip(files, masks, strict=True)
        if mask.true_count
        for video_id in table.read_columns(file, ["id"])["id"].filter(mask).to_pylist()
    }


@lru_cache(_TIMELINE_CACHE_SIZE)
def _predict_timeline(
    workspace: Workspace,
    model_id: str,
    event_index: int,
    video_id: str,
    index_file: DataFile,
    embedding_file: DataFile | None,
) -> Timeline | None:
    """Return the event's probability in each segment of the video, or None if the video has no audio."""
    from medspark.scoring.model_assembly import load_fused_model  # It imports numba.

    fused_model, encoder = load_fused_model(workspace, model_id), load_model(workspace, model_id).encoder
    rows = workspace.index.read_columns(index_file, ["status", "duration_s"])
    mask = pc.and_(workspace.index.build_id_mask(index_file, [video_id]), build_has_features_mask(rows))
    containing_files: dict[str, Sequence[DataFile]] = {index_file.name: [embedding_file] if embedding_file else []}
    embeddings = (
        EmbeddingReader(open_embeddings_table(workspace, encoder), containing_files).read_embeddings
        if encoder
        else None
    )
    for video in read_videos(workspace.index, index_file, fused_model.columns, mask, embeddings):
        log_likelihood_ratios = fused_model(video, rows["duration_s"].filter(mask)[0].as_py()).timeline[:, event_index]
        return Timeline(
            times_s=(np.arange(len(log_likelihood_ratios)) + 0.5) * SEGMENT_S,
            scores=fused_model.default_calibrator.compute_probabilities(log_likelihood_ratios, event_index),
        )
    return None


SPEC = SearcherSpec(
    keyword="event",
    metavar="NAME",
    modifiers={"model"},
    is_requested=lambda query: query.event is not None,
    open_searcher=open_event_searcher,
)
