"""Derive a model with renamed or fewer events. It shares the original's fits, and its scores are copied."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from medspark.engine.commit import BatchCommitter
from medspark.engine.run import RunContext
from medspark.inputs.labels.label import normalise_name
from medspark.workspace import models
from medspark.workspace.integrity import record_scoring_finished, verify_table
from medspark.workspace.model_labels import get_labels_file
from medspark.workspace.models import ModelRecord
from medspark.workspace.table import DataFile, Snapshot, Table
from medspark.workspace.workspace import Workspace

EventChanges = Mapping[str, str | None]
"""The new name of each event, or None to delete it. The keys match in any letter case."""


def has_any_event(model: ModelRecord, changes: EventChanges) -> bool:
    return not set(map(normalise_name, changes)).isdisjoint(map(normalise_name, model.events))


def verify_results(workspace: Workspace, model: ModelRecord) -> None:
    """Raise `DamagedFileError` if the model's tables cannot be copied."""
    for table in (models.open_occurrences_table(workspace, model), models.open_scores_table(workspace, model)):
        verify_table(workspace, model, table)


def replace_model(run: RunContext, model: ModelRecord, changes: EventChanges) -> ModelRecord | None:
    """Save a copy of `model` with the `changes`, and move the original's roles to it. The original is kept.

    Returns the copy, or None if no event remains. The roles are then unassigned.
    """
    workspace = run.workspace
    normalised_changes = {normalise_name(event): new_name for event, new_name in changes.items()}
    names = {
        index: name
        for index, event in enumerate(model.events)
        if (name := normalised_changes.get(normalise_name(event), event))
    }
    derived = _derive_model(model, names) if names else None
    if derived:
        if get_labels_file(workspace, model).is_file():
            get_labels_file(workspace, derived).write(get_labels_file(workspace, model).read())
        models.save_model(workspace, derived, _derive_labelled(workspace, model, names))
        for get_table in (models.open_occurrences_table, models.open_scores_table):
            _copy_results(run, get_table(workspace, model), get_table(workspace, derived), list(names))
    models.move_roles(workspace, model, derived)
    return derived


def _derive_model(model: ModelRecord, names: Mapping[int, str]) -> ModelRecord:
    """Return the model with only the events whose indices are keys of `names`, under those names."""

    def select_events[T](values: Sequence[T]) -> list[T]:
        return [values[index] for index in names]

    def select_ranking_events(ranking: models.Ranking) -> models.Ranking:
        selected = ranking.copy()
        for key in ("scales", "biases", "priors", "thresholds"):
            if key in ranking:
                selected[key] = select_events(ranking[key])
        return selected

    output_indices = model.output_indices
    if len(names) < len(model.events):
        output_indices = select_events(output_indices or range(len(model.events)))
    return replace(
        model,
        events=list(names.values()),
        output_indices=output_indices,
        rankings={name: select_ranking_events(ranking) for name, ranking in model.rankings.items()},
        forecasts=model.forecasts and select_events(model.forecasts),
        trained_at=datetime.now(UTC).isoformat(),
    )


def _derive_labelled(workspace: Workspace, model: ModelRecord, names: Mapping[int, str]) -> models.LabelledVideoIds:
    labelled = models.load_labelled(workspace, model)
    return replace(
        labelled,
        by_event={name: labelled.by_event.get(model.events[index], []) for index, name in names.items()},
        positive_counts=[labelled.positive_counts[index] for index in names],
        intervals={name: labelled.intervals.get(model.events[index], {}) for index, name in names.items()},
    )


def _copy_results(run: RunContext, source: Table, target: Table, event_indices: Sequence[int]) -> None:
    """Copy the rows of `source`, with the columns of the events at `event_indices` renumbered from 0."""
    if (snapshot := source.load_snapshot()).handle is None:
        return
    source_columns = []
    for column in target.schema.names:
        column_prefix, _, index = column.rpartition("_")
        source_columns.append(
            models.get_score_column_name(column_prefix, event_indices[int(index)]) if index.isdecimal() else column
        )
    target.load_snapshot(create=True)
    written_files = run.cluster.map_items(partial(_copy_file, source, target, source_columns), snapshot.files)
    # The target already exists if an event is renamed to an earlier name. The commit replaces its rows.
    committer = BatchCommitter(run.cluster, target, Snapshot(handle=None, files=[]), run.settings.index.wave_tasks)
    committer.commit_batch([file for files in written_files for file in files], ())
    record_scoring_finished(target)


def _copy_file(source: Table, target: Table, source_columns: Sequence[str], file: DataFile) -> list[DataFile]:
    return target.write(rows.rename_columns(target.schema.names) for rows in source.read(file, source_columns))
