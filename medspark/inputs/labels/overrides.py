"""Combine one video's labels from several sources, of which later ones override earlier ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from medspark.core.errors import UserError
from medspark.inputs.labels.label import Label


def resolve_label_overrides(labels: Sequence[Label]) -> list[Label]:
    """Return the effective labels of one video.

    A source's labels replace the earlier ones, but inherit the split, fold and group where theirs are empty. A verdict
    replaces only the labels of its event within its interval, and is ignored for a test video.
    """
    effective_labels: list[Label] = []
    for _, source_group in groupby(
        sorted(labels, key=lambda label: label.source_index), lambda label: label.source_index
    ):
        source_labels = list(source_group)
        if not source_labels[0].is_verdict:
            effective_labels = [_fill_inherited_fields(new_label, effective_labels) for new_label in source_labels]
        elif not any(label.split == "test" for label in effective_labels):
            for new_label in source_labels:
                effective_labels = _apply_verdict(effective_labels, _fill_inherited_fields(new_label, effective_labels))
    return effective_labels


def _fill_inherited_fields(new_label: Label, earlier_labels: Sequence[Label]) -> Label:
    """Return `new_label` with an empty split, fold or group filled in from `earlier_labels`."""
    if not earlier_labels:
        return new_label
    group = new_label.group or max(label.group for label in earlier_labels)
    return replace(
        new_label,
        split=new_label.split or earlier_labels[0].split,
        fold=new_label.fold or earlier_labels[0].fold,
        group=group,
    )


def _apply_verdict(effective_labels: Sequence[Label], verdict: Label) -> list[Label]:
    start, end = verdict.span
    covered_labels = [
        label
        for label in effective_labels
        if label.event == verdict.event and start <= label.span[0] and label.span[1] <= end
    ]
    for label in covered_labels:
        if (
            label.source_index == verdict.source_index
            and label.relation != verdict.relation
            and label.span == verdict.span
        ):
            raise UserError(
                f"{verdict.source_position}: the same video and event have the opposite verdict "
                f"at {label.source_position}."
            )
    if verdict.relation == "is" and any(label.relation == "is" for label in covered_labels):
        return list(effective_labels)  # The verdict only confirms a label, which may have more precise times.
    # A retracted label remains a negative for the other events.
    background_labels = [
        replace(label, event="", relation="is") for label in covered_labels if label.relation != "is not"
    ]
    return [*(label for label in effective_labels if label not in covered_labels), *background_labels, verdict]
