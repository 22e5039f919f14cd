"""`delete-event` and `rename-event`. Neither trains nor scores anything again."""

from collections.abc import Callable
from typing import Unpack

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.results import EventChange, EventChangeResult
from medspark.engine.run import RunContext, start_run
from medspark.inputs.labels.label import normalise_name
from medspark.maintenance.model_edits import has_any_event, replace_model, verify_results
from medspark.scoring.model_selection import get_event_index
from medspark.workspace.label_edits import LabelChanges, delete_event_labels, rename_event_labels
from medspark.workspace.models import ModelRecord, load_model_by_role
from medspark.workspace.reviews import ReviewStore, select_reviews, validate_event_name
from medspark.workspace.workspace import Workspace


def delete_event(event: str, workspace: PathLike, **options: Unpack[Options]) -> EventChangeResult:
    """Remove the event from the current and the served model, with its verdicts, searches and stored labels.

    The other events keep their scores and thresholds. Returns the `event`, the new current `model` (None if no event
    is left), and the numbers of `verdicts` and stored `labels` that were removed.
    """
    with start_run("delete-event", workspace, options) as run:
        event = _resolve_event(run.workspace, event)
        return _apply_event_change(run, event, None, lambda: delete_event_labels(run.workspace, event))


def rename_event(old_name: str, new_name: str, workspace: PathLike, **options: Unpack[Options]) -> EventChangeResult:
    """Rename the event in the current and the served model, and in its verdicts, searches and stored labels.

    Returns the `event`, its `new_name`, the new current `model`, and the numbers of renamed `verdicts` and `labels`.
    """
    new_name = validate_event_name(new_name)
    with start_run("rename-event", workspace, options) as run:
        event = _resolve_event(run.workspace, old_name)
        is_name_used = any(has_any_event(model, {new_name: None}) for model in _list_active_models(run.workspace))
        if is_name_used and normalise_name(new_name) != normalise_name(event):
            raise UserError(f"The model already has an event {new_name!r}. Choose another name, or delete that event.")
        return _apply_event_change(run, event, new_name, lambda: rename_event_labels(run.workspace, event, new_name))


def _list_active_models(workspace: Workspace) -> list[ModelRecord]:
    """Return the current model, and the served model if it differs."""
    models_by_role = (load_model_by_role(workspace, "current"), load_model_by_role(workspace, "served"))
    return list({model.id: model for model in models_by_role if model}.values())


def _resolve_event(workspace: Workspace, name: str) -> str:
    """Return the event's stored spelling. It may be in a model, or only in the reviews."""
    models = _list_active_models(workspace)
    for model in models:
        if has_any_event(model, {name: None}):
            return model.events[get_event_index(model, name)]
    if select_reviews(ReviewStore(workspace).load_reviews(), name):
        return name
    if not models:
        raise UserError(f"{workspace.root} has no model and no search with the event {name!r}.")
    return models[0].events[get_event_index(models[0], name)]


def _apply_event_change(
    run: RunContext, event: str, new_name: str | None, edit_labels: Callable[[], LabelChanges]
) -> EventChangeResult:
    """Apply the change to the labels and then to the models, so that a repeated call finishes an interrupted one."""
    run.check_exclusive()
    changes = {event: new_name}
    models = [model for model in _list_active_models(run.workspace) if has_any_event(model, changes)]
    for model in models:
        verify_results(run.workspace, model)
    run.workspace.prepare_index_update()
    label_changes = edit_labels()
    for model in models if new_name != event else ():
        replace_model(run, model, changes)
    current = load_model_by_role(run.workspace, "current")
    change: EventChange = {
        "event": event,
        "model": current.id if current else None,
        "verdicts": label_changes.verdict_count,
        "labels": label_changes.stored_label_count,
    }
    if new_name:
        change["new_name"] = new_name
    return {**run.record_result(change), **change}
