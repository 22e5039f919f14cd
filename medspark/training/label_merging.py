"""`train --add`: merge new labels with those that the current model was trained on."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.inputs.labels.label import Label, normalise_name
from medspark.inputs.labels.reading import Labels
from medspark.workspace.label_binding import (
    assign_layers,
    bind_labels,
    create_label,
    refresh_label_bindings,
    resolve_review_labels,
)
from medspark.workspace.model_labels import get_labels_file, load_labels
from medspark.workspace.models import load_model_by_role
from medspark.workspace.reviews import ReviewStore, select_reviews
from medspark.workspace.workspace import Workspace


def merge_with_model_labels(workspace: Workspace, labels: Sequence[Label], label_sources: Labels) -> list[Label]:
    """Return the current model's labels followed by `labels`, which override them, all bound to the current index.

    Verdicts are reloaded from the workspace's reviews, so they match the review page. Nothing is written, so the call
    can be repeated with the same arguments after another run has published a model.

    Args:
        labels: The rows that `read_labels(label_sources)` returned.
        label_sources: The caller's `labels` argument. The rows of each of its files replace that file's stored rows.
    """
    model = load_model_by_role(workspace, "current")
    if model is None:
        return bind_labels(workspace, labels)
    if not get_labels_file(workspace, model).is_file():
        raise UserError(
            f"Model {model.id} was trained before medspark stored labels, so there are none to add to. "
            f"Train once with every labels file, and without {format_option('add', True)}."
        )
    sources = label_sources if isinstance(label_sources, list | tuple) else [label_sources]
    prefixes = tuple(
        f"{Location.parse(source)}{separator}"
        for source in sources
        if isinstance(source, str | os.PathLike)
        for separator in ",/"
    )
    stored_labels = refresh_label_bindings(workspace, load_labels(workspace, model))
    new_labels = _keep_references(resolve_review_labels(workspace, labels), stored_labels)
    retained_labels = [
        label for label in stored_labels if label.review_key or not label.source_position.startswith(prefixes)
    ]
    retained_labels = _refresh_verdicts(workspace, retained_labels, {label.review_key for label in new_labels})
    first_layer = 1 + max((label.source_index for label in retained_labels), default=-1)
    event_spellings = {
        normalise_name(label.event): label.event for label in reversed([*stored_labels, *retained_labels, *new_labels])
    }
    merged = [
        *retained_labels,
        *(replace(label, source_index=first_layer + label.source_index) for label in new_labels),
    ]
    merged = [replace(label, event=event_spellings[normalise_name(label.event)]) for label in merged]
    return bind_labels(workspace, assign_layers(merged))


def _keep_references(labels: Sequence[Label], stored_labels: Sequence[Label]) -> list[Label]:
    """Return `labels` with the stored reference restored to each known verdict whose video was moved or removed.

    Matching such a verdict by name again could bind it to the wrong video.
    """

    def get_key(label: Label) -> tuple[object, ...]:
        return label.id, label.path, label.span, None if label.id else label.base_directory

    changed_verdicts = {
        get_key(label): label
        for label in stored_labels
        if label.is_verdict and label.reference and label.reference.signature
        if label.binding == "inactive" or label.reference.id != label.id
    }
    return [
        replace(label, binding=previous.binding, reference=previous.reference)
        if label.is_verdict and not label.binding and (previous := changed_verdicts.get(get_key(label)))
        else label
        for label in labels
    ]


def _refresh_verdicts(
    workspace: Workspace, stored_labels: Sequence[Label], excluded_review_keys: Collection[str]
) -> list[Label]:
    """Replace each event's stored verdicts with its current ones, except for those of `excluded_review_keys`.

    Stored verdicts are kept if their review's file was deleted, or now has another event name, so the event is not
    lost.
    """
    store = ReviewStore(workspace)
    reviews = store.load_reviews()
    existing_reviews = {key: review for key, review in reviews.items() if store.get_file(key).is_file()}
    origins = {(label.review_key, label.event) for label in stored_labels if label.review_key in existing_reviews}
    reloaded = {
        (key, event)
        for key, event in origins
        if existing_reviews[key].has_event(event) or not existing_reviews[key].file.verdicts
    }
    for key, _ in origins:
        existing_reviews[key].check_readable()
    retained_labels = [label for label in stored_labels if (label.review_key, label.event) not in reloaded]
    for event, layer in {
        normalise_name(label.event): label.source_index for label in stored_labels if label.review_key
    }.items():
        retained_labels += [
            replace(create_label(store, row), source_index=layer)
            for row in store.resolve_verdicts(select_reviews(reviews, event))
            if normalise_name(row.verdict.event) == event and row.review_key not in excluded_review_keys
        ]
    return retained_labels
