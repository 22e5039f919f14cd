"""The optional deletions of `compact`: old models with the files that only they use, and old records."""

import re
from collections.abc import Collection, Iterator
from datetime import datetime

from medspark.core.arrays import select_by_prefix
from medspark.core.hashing import compute_arrays_digest
from medspark.core.location import Location
from medspark.workspace.archive import copy_results_to_archive, delete_expired_archives
from medspark.workspace.change_log import delete_expired_changes
from medspark.workspace.integrity import find_table_corruption
from medspark.workspace.models import (
    ModelRecord,
    get_fit_path,
    list_models,
    load_model_by_role,
    open_occurrences_table,
    open_scores_table,
)
from medspark.workspace.runs import RUN_ID_PATTERN
from medspark.workspace.safetensors_io import load_intact_state
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace

_MODEL_ID_PATTERN = r"[0-9a-f]{16}"


def drop_models(workspace: Workspace, keep_count: int, cutoff: datetime, dropped_at: datetime) -> list[str]:
    """Delete all models except the current, the served and the `keep_count` newest. Return the deleted ids.

    Their results are archived for `export --since`, with the timestamp `dropped_at`. Fits and front ends that belong to
    no model are deleted if they are older than `cutoff`. No other run may be active, because it could be about to reuse
    a fit.
    """
    current = load_model_by_role(workspace, "current")
    if current is None:
        return []
    models, served = list_models(workspace), load_model_by_role(workspace, "served") or current
    newest_models = sorted(models, key=lambda model: model.id == current.id)[-keep_count:]
    kept_models = {model.id: model for model in (*newest_models, current, served)}
    dropped_models = [model for model in models if model.id not in kept_models]
    for model in dropped_models:
        tables = (open_scores_table(workspace, model), open_occurrences_table(workspace, model))
        intact_tables = [table for table in tables if not find_table_corruption(workspace, model, table)]
        copy_results_to_archive(workspace, model, intact_tables, dropped_at)
    remove_models(workspace, dropped_models)
    # State that was fitted after the current model may belong to the first stages of the next one.
    trained_at = (workspace.get_directory("models") / "current.json").get_file_info().mtime
    for location in _iter_unused_state_files(workspace, kept_models.values(), dropped_models, min(cutoff, trained_at)):
        location.delete_recursively()
    return [model.id for model in dropped_models]


def remove_models(workspace: Workspace, models: Collection[ModelRecord]) -> None:
    """Delete the records, labels and tables of `models`. Their fits are kept."""
    for model in models:
        (workspace.get_directory("models") / f"{model.id}.json").delete_recursively()
    # Orphans are derived from the remaining models, so the next call completes an interrupted one.
    for location in _iter_orphaned_model_files(workspace, {model.id for model in list_models(workspace)}):
        location.delete_recursively()


def _iter_orphaned_model_files(workspace: Workspace, kept_ids: Collection[str]) -> Iterator[Location]:
    for name, suffix_pattern in (
        ("scores", ""),
        ("occurrences", ""),
        ("models", r"\.(labelled\.json|labels\.parquet)"),
    ):
        directory = workspace.get_directory(name)
        for child in directory.list_directory():
            if (
                re.fullmatch(_MODEL_ID_PATTERN + suffix_pattern, child.base_name)
                and child.base_name[:16] not in kept_ids
            ):
                if not child.is_file:  # Delete the log first, so that a partly deleted table is empty and not corrupt.
                    yield directory / child.base_name / "_delta_log"
                yield directory / child.base_name


def _iter_unused_state_files(
    workspace: Workspace,
    kept_models: Collection[ModelRecord],
    dropped_models: Collection[ModelRecord],
    cutoff: datetime,
) -> Iterator[Location]:
    """Yield the fit and front-end files that no kept model uses. Files of no model must be older than `cutoff`."""
    used_fit_ids, released_fit_ids = (
        {fit_id for model in models for fit_id in model.fits.values()} for models in (kept_models, dropped_models)
    )
    for name, is_old in sorted(_iter_states(workspace.get_directory("fits"), cutoff), key=lambda state: len(state[0])):
        # Delete a fit before its folds: training assumes that if the fit exists, so do the folds.
        fit_id = name.removesuffix(".folds")
        if fit_id not in used_fit_ids and (is_old or fit_id in released_fit_ids):
            yield get_fit_path(workspace, name)

    # A fit contains a copy of each front-end step, whose digest identifies the step's own file.
    step_digests: set[str] = set()
    for fit_id in used_fit_ids:
        if (state := load_intact_state(get_fit_path(workspace, fit_id))) is None:
            return  # The steps of a damaged fit are unknown, and `train` needs them to restore it.
        front_end = select_by_prefix("base", state[0])
        step_digests.update(
            compute_arrays_digest(select_by_prefix(step, front_end)) for step in _get_key_prefixes(front_end)
        )
    directory = workspace.get_directory("bases")
    states = list(_iter_states(directory, cutoff))
    required_names = [
        name
        for name, is_old in states
        if not is_old
        or (
            (state := load_intact_state(directory / f"{name}.safetensors"))
            and compute_arrays_digest(state[0]) in step_digests
        )
    ]
    # A step that was refitted without some test videos is located through the original, whose name is its prefix.
    yield from (
        directory / f"{name}.safetensors"
        for name, _ in states
        if not any(required.startswith(name) for required in required_names)
    )


def _get_key_prefixes(names: Collection[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _iter_states(directory: Location, cutoff: datetime) -> Iterator[tuple[str, bool]]:
    """Yield the name of each state file in `directory`, and whether it was modified before `cutoff`."""
    for child in directory.list_directory():
        if child.base_name.endswith(".safetensors"):
            yield child.base_name.removesuffix(".safetensors"), child.mtime < cutoff


def delete_expired_records(workspace: Workspace, tables: Collection[Table], cutoff: datetime) -> int:
    """Delete and count the run summaries, reports, archives and change logs of `tables` older than `cutoff`.

    The `latest` summaries and the `latest` report are kept.
    """
    expired_files = [
        directory / child.base_name
        for directory in (workspace.get_directory("runs"), workspace.get_directory("metrics"))
        for child in directory.list_directory()
        if re.fullmatch(rf"{RUN_ID_PATTERN}\.(json|html)", child.base_name) and child.mtime < cutoff
    ]
    for file in expired_files:
        file.delete_recursively()
    return (
        len(expired_files)
        + delete_expired_archives(workspace, cutoff)
        + sum(delete_expired_changes(table, cutoff) for table in tables if table.keeps_history)
    )
