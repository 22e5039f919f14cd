"""Resolve the model, the ranking and the events that a query requests."""

import difflib
import logging
import re
from collections.abc import Sequence

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.option_names import format_option
from medspark.inputs.labels.label import normalise_name
from medspark.scoring.hit_filter import HitFilter
from medspark.scoring.result_reader import ResultReader
from medspark.workspace.index_table import STATUSES_WITH_FEATURES
from medspark.workspace.models import (
    ModelRecord,
    load_current_model,
    load_model,
    load_model_by_role,
    open_scores_table,
    read_served_index_version,
)
from medspark.workspace.statistics import compute_index_totals
from medspark.workspace.table import Snapshot
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)


def load_served_model(workspace: Workspace, model_id: str | None) -> ModelRecord:
    """Load the model `model_id`, or by default the served model. Logs a warning if the served scores are stale."""
    if model_id is not None:
        model = load_model(workspace, model_id)
        if not open_scores_table(workspace, model).load_snapshot().files:
            raise UserError(f"Model {model_id} has scored no videos.")
        return model
    current, served = load_current_model(workspace), load_model_by_role(workspace, "served")
    if served is None:
        raise UserError(f"Nothing is scored yet: run `medspark score -w {workspace.root}` first.")
    if served.id != current.id:
        log.warning(
            "These scores are from model %s. Scoring with model %s is pending: run `medspark score`.",
            served.id,
            current.id,
        )
    elif _has_unscored_changes(workspace, served):
        log.warning("Videos have been added or changed since the last scoring: run `medspark score`.")
    return served


def _has_unscored_changes(workspace: Workspace, model: ModelRecord) -> bool:
    """Return whether videos were added to the index, or changed, after `model` last scored it."""
    index_snapshot, scored_version = workspace.index.load_snapshot(), read_served_index_version(workspace)
    if scored_version is not None:
        return index_snapshot.last_insert_version > scored_version
    status_counts = compute_index_totals(workspace, index_snapshot)["statuses"]
    audio_video_count = sum(status_counts[status] for status in STATUSES_WITH_FEATURES)
    return (
        index_snapshot.last_insert_version >= 0
        or audio_video_count > open_scores_table(workspace, model).load_snapshot().row_count
    )


def create_result_reader(model: ModelRecord, options: Options, hit_filter: HitFilter) -> ResultReader:
    """Return a reader of the ranking that `options["detectors"]` names, or of the model's default ranking."""
    ranking, default_ranking = resolve_ranking(model, options), next(iter(model.rankings))
    if hit_filter.occurrences and ranking != default_ranking:
        raise UserError(
            f"Occurrences are ranked by {default_ranking}, not {ranking}: "
            f"omit {format_option('detectors')}, or train with only {ranking}."
        )
    return ResultReader(model=model, ranking=ranking, hit_filter=hit_filter)


def load_results_snapshot(workspace: Workspace, reader: ResultReader) -> Snapshot:
    """Return the snapshot of `reader`'s table. Raises UserError if the model's occurrences are not stored."""
    model, snapshot = reader.model, reader.get_table(workspace).load_snapshot()
    # Scoring always writes occurrences first, so only a model that an older version scored can have fewer.
    may_be_incomplete = reader.hit_filter.occurrences and (
        snapshot.handle is None or read_served_index_version(workspace) is None
    )
    if may_be_incomplete and snapshot.row_count < open_scores_table(workspace, model).load_snapshot().row_count:
        raise UserError(
            f"Model {model.id} was scored before medspark stored occurrences. "
            f"Run `medspark score -w {workspace.root}`, which stores those of the current model."
        )
    return snapshot


def resolve_ranking(model: ModelRecord, options: Options) -> str:
    """Return the one ranking that `options["detectors"]` names, or by default the model's first ranking."""
    requested = options.get("detectors") or next(iter(model.rankings))
    names = [requested] if isinstance(requested, str) else list(requested)
    if len(names) > 1 or names[0] not in model.rankings:
        raise UserError(
            f"{format_option('detectors')} is {', '.join(map(str, names))}, "
            f"but must be one of this model's rankings: {', '.join(model.rankings)}."
        )
    return names[0]


def get_event_index(model: ModelRecord, event: str) -> int:
    """Return the event's index. An exact match wins, then one that ignores case, then one that ignores separators."""
    if not isinstance(event, str):
        raise UserError(f"{format_option('event')} must be the name of one event, not {event!r}.")
    for normalise in (str, normalise_name, _normalise_separators):
        indices = [index for index, name in enumerate(model.events) if normalise(name) == normalise(event)]
        if len(indices) == 1:
            return indices[0]
        if indices:
            candidates = ", ".join(repr(model.events[index]) for index in indices)
            raise UserError(f"The event {event!r} is ambiguous: it matches {candidates}. Pass the exact name.")
    close_matches = difflib.get_close_matches(event, model.events, n=10, cutoff=0)
    raise UserError(
        f"The model has no event {event!r}; it has {', '.join(close_matches)}{', ...' * (len(model.events) > 10)}."
    )


def _normalise_separators(name: str) -> str:
    return normalise_name(re.sub(r"[_-]", " ", name))


def get_event_indices(model: ModelRecord, event: str | None) -> Sequence[int]:
    """Return the index of `event` in a list, or the indices of all events if it is None."""
    return range(len(model.events)) if event is None else [get_event_index(model, event)]
