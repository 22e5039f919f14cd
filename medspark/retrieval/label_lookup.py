"""Look up existing labels and verdicts, for relevance feedback and to exclude labelled spans from a review."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import inf

import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.errors import UserError
from medspark.inputs.labels.label import Label, normalise_name
from medspark.inputs.labels.matching import match_labels_to_videos
from medspark.inputs.labels.overrides import resolve_label_overrides
from medspark.retrieval.moment_index import Row, map_files_in_threads
from medspark.workspace.model_labels import find_changed_ids
from medspark.workspace.models import ModelRecord, load_labelled
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

TimeSpan = tuple[float, float]
"""The start and the end, in seconds."""


@dataclass(frozen=True)
class LabelledSpans:
    spans: Mapping[str, Sequence[TimeSpan]]
    """The labelled spans by video id. A label on a whole video is (0, inf)."""

    def __or__(self, other: LabelledSpans) -> LabelledSpans:
        ids = {*self.spans, *other.spans}
        return LabelledSpans(
            {video_id: [*self.spans.get(video_id, ()), *other.spans.get(video_id, ())] for video_id in ids}
        )


def load_labelled_spans(workspace: Workspace, models: Iterable[ModelRecord], event: str) -> LabelledSpans:
    """Return the spans that had a label for `event` when each of `models` was trained.

    Models without the event are skipped. The keys are the current ids of the labelled audio.
    """
    spans: dict[str, list[TimeSpan]] = defaultdict(list)
    for model in {model.id: model for model in models}.values():
        for name in (name for name in model.events if normalise_name(name) == normalise_name(event)):
            labelled = load_labelled(workspace, model)
            changed_ids = find_changed_ids(workspace, model)
            full_video_spans = (
                (video_id, [(0.0, inf)]) for video_id in labelled.for_all + labelled.by_event.get(name, [])
            )
            for trained_id, video_spans in chain(full_video_spans, labelled.intervals.get(name, {}).items()):
                if video_id := changed_ids.get(trained_id, trained_id):
                    spans[video_id] += video_spans
    return LabelledSpans(spans=dict(spans))


@dataclass(frozen=True, kw_only=True)
class Verdicts:
    """The labels of one event, resolved to indexed videos."""

    labelled: LabelledSpans
    verdicts_by_video: Mapping[str, Sequence[tuple[TimeSpan, bool]]]
    """Pairs of a span and whether it contains the event, by video id. Videos of the test split are omitted."""
    files: Sequence[DataFile]
    """The data files that contain the labelled videos."""


def collect_verdicts(
    events: Iterable[str], labels: Sequence[Label], table: Table, files: Sequence[DataFile]
) -> Verdicts:
    """Match `labels` to the videos in `files` of `table`, and return their verdicts.

    `events` are treated as one event, and a label of any other event is a negative. Unmatched labels log a warning. If
    none matches, raise `UserError`, unless all are verdicts with ids.
    """
    event_names = set(map(normalise_name, events))
    labels = [label for label in labels if not label.is_verdict or normalise_name(label.event) in event_names]
    labels = [label for label in labels if label.binding != "inactive"]
    labels_by_video, matched_files, unmatched_labels = defaultdict(list), set(), []
    for label, video in zip(labels, _find_label_videos(labels, table, files), strict=True):
        if video is None:
            unmatched_labels.append(label)
        else:
            labels_by_video[video["id"]].append(label)
            matched_files.add(video["file"])
    if unmatched_labels:
        first_label = unmatched_labels[0]
        first_unmatched = f"The first is {first_label.path or first_label.id!r} ({first_label.source_position})."
        if not labels_by_video and not all(label.is_verdict and label.id for label in unmatched_labels):
            raise UserError(f"None of the {len(labels)} labels matches an indexed video with audio. {first_unmatched}")
        log.warning(
            "%d of %d labels match no indexed video with audio, and are ignored. %s",
            len(unmatched_labels),
            len(labels),
            first_unmatched,
        )
    spans, verdicts_by_video = {}, {}
    for video_id, video_labels in labels_by_video.items():
        effective_labels = resolve_label_overrides(video_labels)
        spans[video_id] = [label.span if label.is_verdict else (0, inf) for label in video_labels]
        if not any(label.split == "test" for label in effective_labels) and (
            video_verdicts := _convert_to_verdicts(effective_labels, event_names)
        ):
            verdicts_by_video[video_id] = video_verdicts
    return Verdicts(labelled=LabelledSpans(spans), verdicts_by_video=verdicts_by_video, files=sorted(matched_files))


def _convert_to_verdicts(labels: Sequence[Label], event_names: set[str]) -> list[tuple[TimeSpan, bool]]:
    """Return (span, is_positive) pairs for the `labels` of one video."""
    event_labels = [label for label in labels if normalise_name(label.event) in event_names]
    if not event_labels:
        return [(label.span, False) for label in labels[:1] if label.relation == "is"]
    return [(label.span, label.relation == "is") for label in event_labels if label.relation != "near"]


def _find_label_videos(labels: Sequence[Label], table: Table, files: Sequence[DataFile]) -> list[Row | None]:
    """Return each label's video as a row with `id`, `uri` and `file`, or None if it has no match.

    The labels of a review have exact ids and URIs, so a vectorised lookup replaces the matching of every video.
    """

    def read_video_rows(file: DataFile, ids: pa.Array | None = None) -> list[Row]:
        rows = table.read_columns(file, ["id", "uri"])
        return [
            {**row, "file": file}
            for row in (rows if ids is None else rows.filter(pc.is_in(rows["id"], ids))).to_pylist()
        ]

    ids = pa.array({label.id for label in labels}, pa.string())
    videos_by_id = {
        video["id"]: video
        for file_videos in map_files_in_threads(table, files, lambda file: read_video_rows(file, ids))
        for video in file_videos
    }
    if all(label.id in videos_by_id and label.path in ("", videos_by_id[label.id]["uri"]) for label in labels):
        return [videos_by_id[label.id] for label in labels]
    return match_labels_to_videos(labels, (video for file in files for video in read_video_rows(file)))
