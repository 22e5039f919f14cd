"""Build a model record from fits, save it, and make it the current model."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime

from medspark.config import Settings
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.inputs.labels.label import normalise_name
from medspark.inputs.labels.targets import IGNORED, POSITIVE
from medspark.training.cross_fit import CrossFit
from medspark.training.dataset import Dataset
from medspark.training.windowing import get_example_end
from medspark.workspace.locks import acquire_lock
from medspark.workspace.models import (
    LabelledVideoIds,
    ModelRecord,
    list_models,
    load_model_by_role,
    save_model,
    set_current_model,
)
from medspark.workspace.table import ConflictError
from medspark.workspace.workspace import Workspace


def describe_model(
    dataset: Dataset, fits: Mapping[str, CrossFit], *, settings: Settings, encoder: str | None
) -> ModelRecord:
    """Return the model's record without its calibration."""
    training_settings = settings.model_dump(mode="json", include={"seed", "prior", "window_s", "corpus"})
    if research_set := settings.corpus.research_set:
        training_settings["corpus"]["research_set"] = Location.parse(research_set).uri
    return ModelRecord(
        events=list(dataset.labelled.events),
        fits={name: fit.id for name, fit in fits.items()},
        settings={name: settings.get_detector_settings(name) for name in fits},
        encoder=encoder,
        prior=settings.prior,
        window_s=dataset.window_s,
        rankings={},
        trained_at=datetime.now(UTC).isoformat(),
        collection_size=dataset.audio_video_count,
        training_settings=training_settings,
    )


def find_calibrated_model(workspace: Workspace, model: ModelRecord) -> ModelRecord | None:
    """Return a stored model with the same fits and prior, calibrated on a collection of at least half the size.

    Reusing it keeps its scores, so a nightly training rescores the collection only when that has doubled or halved.
    """
    collection_size = model.collection_size or 0
    for stored_model in reversed(list_models(workspace)):
        has_similar_size = (
            stored_model.collection_size and collection_size / 2 < stored_model.collection_size < 2 * collection_size
        )
        if has_similar_size and replace(stored_model, collection_size=collection_size).id == model.id:
            return stored_model
    return None


def save_current_model(
    workspace: Workspace, model: ModelRecord, dataset: Dataset, base_id: str | None = None
) -> list[str]:
    """Save `model` and make it current. Returns a warning if it lacks events that the previous model had.

    Raises ConflictError if `base_id` is given and is not the current model's id, which is "" if there is no model.
    """
    labelled = _collect_labelled_ids(dataset)
    with acquire_lock(workspace.get_directory("models")):
        previous_model = load_model_by_role(workspace, "current")
        if base_id not in (None, previous_model.id if previous_model else ""):
            raise ConflictError
        save_model(workspace, model, labelled)
        set_current_model(workspace, model)
    retained_events = set(map(normalise_name, model.events))
    removed_events = (
        [repr(event) for event in previous_model.events if normalise_name(event) not in retained_events]
        if previous_model
        else []
    )
    remedy = (
        "A labels file that is passed again replaces its stored rows."
        if base_id
        else f"To keep events, train with {format_option('add', True)}."
    )
    return (
        [f"The previous model had {', '.join(removed_events)}, but these labels do not. {remedy}"]
        if removed_events
        else []
    )


def _collect_labelled_ids(dataset: Dataset) -> LabelledVideoIds:
    """Return the videos and intervals that are already labelled, and so need no review.

    A negative verdict covers only its own event, and a timed label covers only its own interval.
    """
    examples, label_matrix = dataset.labelled.examples, dataset.labelled.label_matrix
    fully_labelled_ids, events = set(), dataset.labelled.events
    ids_by_event: dict[str, list[str]] = {event: [] for event in events}
    intervals: dict[str, dict[str, list[tuple[float, float]]]] = {event: {} for event in events}
    for example, labels in zip(examples, label_matrix, strict=True):
        labelled_events = [
            event for event, label in zip(events, labels, strict=True) if label != IGNORED or not example.is_reviewed
        ]
        if example.start_s or example.end_s:
            for event in labelled_events:
                intervals[event].setdefault(example.id, []).append(
                    (example.start_s, get_example_end(example, dataset.videos))
                )
        elif len(labelled_events) == len(events):
            fully_labelled_ids.add(example.id)
        else:
            for event in labelled_events:
                ids_by_event[event].append(example.id)
    return LabelledVideoIds(
        for_all=sorted(fully_labelled_ids),
        by_event=ids_by_event,
        positive_counts=(dataset.training.label_matrix == POSITIVE).sum(axis=0).tolist(),
        background_count=int(dataset.training.background.sum()),
        intervals=intervals,
    )
