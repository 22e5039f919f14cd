"""Convert labels to the (examples, events) target matrix that detectors and metrics use."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.hashing import hash_to_uint64
from medspark.inputs.datasets.youtube import convert_to_file_times
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.matching import Row
from medspark.inputs.labels.overrides import resolve_label_overrides

POSITIVE, IGNORED, NEGATIVE = 1, 0, -1

_FULL_INTERVAL, _TOLERANCE_S = (0.0, np.inf), 0.5


class Example(NamedTuple):
    """A video, or an interval of one."""

    id: str
    revision: str
    start_s: float = 0.0
    end_s: float | None = None
    group: str = ""
    """The examples of a group are never split between training and testing. The default group is the video."""
    fold: str = ""
    is_test: bool = False
    is_reviewed: bool = False
    """The example was selected by its score, so testing on it would bias the metrics."""
    marks_occurrence: bool = False
    """The times come from a labels table, which probably lists the video's other occurrences too."""

    @property
    def key(self) -> int:
        return hash_to_uint64(self.id, self.start_s, self.end_s)


@dataclass(frozen=True)
class Targets:
    events: tuple[str, ...]
    examples: tuple[Example, ...]
    label_matrix: Array
    """(examples, events) int8 array of POSITIVE, NEGATIVE or IGNORED."""

    @property
    def background(self) -> Array:
        """(examples,) mask of the examples that are negative for some event and positive for none."""
        return (self.label_matrix == NEGATIVE).any(axis=1) & ~(self.label_matrix == POSITIVE).any(axis=1)

    @property
    def keys(self) -> Array:
        return np.array([example.key for example in self.examples], np.uint64)

    def select_examples(self, example_mask: Array) -> Targets:
        """Return the targets of the examples where the (examples,) `example_mask` is true."""
        examples = tuple(example for example, keep in zip(self.examples, example_mask, strict=True) if keep)
        return Targets(events=self.events, examples=examples, label_matrix=self.label_matrix[example_mask])

    def mask_examples(self, example_mask: Array) -> Targets:
        """Return a copy in which the examples where `example_mask` is true are IGNORED for every event."""
        return replace(self, label_matrix=np.where(example_mask[:, None], IGNORED, self.label_matrix).astype(np.int8))

    def keep_background_negatives(self) -> Targets:
        """Return a copy in which only background examples are NEGATIVE. The other negatives become IGNORED."""
        is_other_event = (self.label_matrix == NEGATIVE) & ~self.background[:, None]
        return replace(self, label_matrix=np.where(is_other_event, IGNORED, self.label_matrix).astype(np.int8))

    def select_trainable_events(self) -> tuple[Array, Targets]:
        """Return the indices and the targets of the events that have both a positive and a negative example."""
        event_indices = np.flatnonzero(
            (self.label_matrix == POSITIVE).any(axis=0) & (self.label_matrix == NEGATIVE).any(axis=0)
        )
        return event_indices, Targets(
            events=tuple(self.events[event_index] for event_index in event_indices),
            examples=self.examples,
            label_matrix=self.label_matrix[:, event_indices],
        )

    def with_background(self, examples: Sequence[Example]) -> Targets:
        """Return a copy with `examples` appended as negatives for every event."""
        return self.with_inserted(len(self.examples), examples, np.full((len(examples), len(self.events)), NEGATIVE))

    def with_inserted(self, index: int, examples: Sequence[Example], label_matrix: Array) -> Targets:
        """Return a copy with `examples` and their (examples, events) `label_matrix` inserted before `index`."""
        return Targets(
            events=self.events,
            examples=(*self.examples[:index], *examples, *self.examples[index:]),
            label_matrix=np.insert(self.label_matrix, index, label_matrix, axis=0),
        )


def build_targets(labels: Sequence[Label], videos: Sequence[Row | None]) -> Targets:
    """Build the targets from `labels` and each label's video, which is None for an unmatched label.

    The examples are sorted by video id and interval, so their order does not depend on the order of the labels.
    """
    events = tuple(sorted({label.event for label in labels} - {""}))
    event_indices = {event: event_index for event_index, event in enumerate(events)}
    labels_by_video: dict[str, list[Label]] = defaultdict(list)
    videos_by_id = {}
    for label, video in zip(labels, videos, strict=True):
        if video is not None:
            labels_by_video[video["id"]].append(label)
            videos_by_id[video["id"]] = video

    examples, label_matrix = [], []
    first_label_by_group: dict[str, Label] = {}
    for video_id in sorted(labels_by_video):
        video = videos_by_id[video_id]
        effective_labels = convert_to_file_times(
            resolve_label_overrides(
                [_round_to_full_duration(label, video["duration_s"]) for label in labels_by_video[video_id]]
            ),
            video["duration_s"],
        )
        groups = {label.group for label in effective_labels} - {""}
        if len(groups) > 1:
            raise UserError(
                f"{effective_labels[-1].source_position}: this video is in two groups, "
                f"{' and '.join(sorted(groups)[:2])}."
            )
        group = f"group {groups.pop()}" if groups else video_id
        for label in effective_labels:
            _check_label(label, first_label_by_group.setdefault(group, label), video["duration_s"])
        for span in sorted({label.span for label in effective_labels}):
            interval_labels = [label for label in effective_labels if label.span == span]
            is_exhaustive = any(label.relation != "is not" for label in interval_labels)
            row = np.full(len(events), NEGATIVE if is_exhaustive else IGNORED, np.int8)
            for event in {label.event for label in effective_labels} - {""}:
                event_labels = [label for label in effective_labels if label.event == event]
                row[event_indices[event]] = _compute_target(event_labels, span, default=row[event_indices[event]])
            is_reviewed = any(label.is_verdict for label in interval_labels)
            is_timed = span != _FULL_INTERVAL
            example = Example(
                id=video_id,
                revision=video["revision"],
                start_s=span[0],
                end_s=span[1] if span[1] < np.inf else None,
                group=group,
                fold=effective_labels[0].fold,
                is_test=effective_labels[0].split == "test",
                is_reviewed=is_reviewed,
                marks_occurrence=is_timed and not is_reviewed and not interval_labels[0].is_youtube_segment,
            )
            examples.append(example)
            label_matrix.append(row)
    return Targets(
        events=events,
        examples=tuple(examples),
        label_matrix=np.array(label_matrix, np.int8).reshape(len(examples), len(events)),
    )


def _round_to_full_duration(label: Label, duration_s: float | None) -> Label:
    """Remove the times of a verdict that covers the full duration, so that it applies to the video."""
    start, end = label.span
    is_full_duration = label.is_verdict and start <= _TOLERANCE_S and end >= (duration_s or 0) - _TOLERANCE_S
    return replace(label, start_s=None, end_s=None) if is_full_duration else label


def _compute_target(labels: Sequence[Label], span: tuple[float, float], default: int) -> int:
    """Return the target for the interval `span`, given one event's `labels` of the video, or else `default`."""
    start, end = span
    overlapping = [label for label in labels if label.span[0] < end and start < label.span[1]]
    affirmative_labels = [label for label in overlapping if label.relation != "is not"]
    if any(label.relation == "is" and label.span == span for label in affirmative_labels):
        return POSITIVE
    is_negated = any(
        label.relation == "is not" and label.span[0] <= start and end <= label.span[1] for label in overlapping
    )
    if is_negated and not any(start <= label.span[0] and label.span[1] <= end for label in affirmative_labels):
        return NEGATIVE
    return IGNORED if affirmative_labels else default


def _check_label(label: Label, first_label: Label, duration_s: float | None) -> None:
    if (label.split == "test", label.fold) != (first_label.split == "test", first_label.fold):
        raise UserError(
            f"{label.source_position}: the same video or group has another split or fold "
            f"at {first_label.source_position}. It would be in both the training data and the test data."
        )
    if label.start_s and duration_s and label.start_s >= duration_s:
        raise UserError(
            f"{label.source_position}: start_s is {label.start_s:g}, but the duration is {duration_s:.1f} s."
        )
