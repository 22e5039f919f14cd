"""Edits that apply to both the reviews and the models' stored labels. Each is safe to retry after an interruption."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from medspark.core.errors import MedsparkError
from medspark.core.hashing import compute_digest
from medspark.core.location import Location
from medspark.core.records import dump_record
from medspark.inputs.labels.label import VideoReference, normalise_name
from medspark.inputs.labels.lookup_keys import get_file_stem
from medspark.workspace.label_binding import refresh_label_bindings
from medspark.workspace.model_labels import StoredLabel, get_labels_file, read_stored_labels, write_stored_labels
from medspark.workspace.models import ModelRecord, list_models, load_labelled, load_model_by_role
from medspark.workspace.reviews import (
    Review,
    ReviewStore,
    get_clip_name,
    remove_rows,
    select_reviews,
    validate_event_name,
)
from medspark.workspace.video_references import UNKNOWN_SIGNATURE, ReferenceResolver, get_resolver, is_name_only
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LabelChanges:
    """The numbers of records that a deletion or a rename changed."""

    verdict_count: int
    stored_label_count: int
    """Summed over all models."""
    query_count: int = 0
    clip_count: int = 0
    renamed_events: Mapping[str, str] = field(default_factory=dict)
    """Events that were named after a deleted video, and their new names. The caller must rename them in the models."""


def refresh_references(workspace: Workspace) -> None:
    """Update the references of verdicts and of the current model's labels. Call this before the index changes.

    It migrates rows of format 2, which have no signature, and rows added in a spreadsheet. It also keeps a reference
    valid across successive changes, such as a new decoder version and then a new mtime.
    """
    store = ReviewStore(workspace)
    if store.directory.is_directory() and workspace.index.load_snapshot().row_count:
        with store.update_reviews() as reviews:
            resolver = get_resolver(workspace.index)
            resolver.resolve_references(_list_references(reviews.values()))  # Fills the cache in one scan.
            for key, review in reviews.items():
                if review.error:
                    log.warning("%s", review.error)
                reviews[key] = _refresh_review(resolver, review)
    try:
        if (model := load_model_by_role(workspace, "current")) and get_labels_file(workspace, model).is_file():
            before, is_migrated = read_stored_labels(workspace, model)
            if (after := _refresh_labels(workspace, before)) != before or is_migrated:
                write_stored_labels(workspace, model, after)
    except (MedsparkError, ValueError) as error:  # A corrupt model must not abort indexing.
        log.warning("The current model's labels in %s cannot be read: %s", workspace.get_directory("models"), error)


def delete_video_labels(workspace: Workspace, video_ids: Collection[str]) -> LabelChanges:
    """Remove the videos' verdicts, queries, uploaded copies and stored labels, and their `LabelledVideoIds` entries.

    Call this while the videos are still in the index, so that records that predate a move are found too. An id that is
    no longer indexed removes the records that have it as their id or URI. Raises `UserError`, before any change, if a
    review file is unreadable.
    """
    store, resolver = ReviewStore(workspace), get_resolver(workspace.index)
    videos = resolver.find_videos("id", video_ids)
    names = {*video_ids, *(video.uri for video in videos)} - {""}

    def select_deleted(references: Iterable[VideoReference]) -> set[VideoReference]:
        return {
            reference
            for reference, video in resolver.resolve_references(references).items()
            if not names.isdisjoint((reference.id, reference.uri, video and video.id))
        }

    with store.update_reviews() as reviews:
        for key, review in reviews.items():
            review.check_readable()
            reviews[key] = _refresh_review(resolver, review)
        deleted = select_deleted(_list_references(reviews.values()))
        rows = [row for row in store.resolve_rows(reviews.values()) if row.verdict.reference in deleted]
        remove_rows(reviews, rows)
        clips = _find_uploaded_copies(store, reviews.values(), names)
        queries = [
            review for review in reviews.values() if review.source in deleted or _get_query_clip(review) in clips
        ]
        new_keys, new_names = _remove_queries(workspace, reviews, queries)

        stored_label_count = 0
        for model in list_models(workspace):
            before = _refresh_labels(workspace, _load_labels(workspace, model))
            deleted = select_deleted(label.reference for label, _ in before if label.reference)
            removed_ids = {trained_id for label, trained_id in before if label.reference in deleted}
            _remove_labelled_ids(workspace, model, names | removed_ids)
            retained = [stored for stored in before if stored.label.reference not in deleted]
            stored_label_count += len(before) - len(retained)
            if before:
                write_stored_labels(
                    workspace, model, [_rename_label(stored, new_names, new_keys) for stored in retained]
                )
        for clip in clips:
            (store.clips_directory / clip).delete_recursively()
    return LabelChanges(
        verdict_count=len(rows),
        stored_label_count=stored_label_count,
        query_count=len(queries),
        clip_count=len(clips),
        renamed_events=new_names,
    )


def delete_event_labels(workspace: Workspace, event: str) -> LabelChanges:
    """Remove the event's verdicts, its searches with their clips, and its stored labels in every model.

    `event` is compared case-insensitively. The event's videos do not become background.
    """
    store, normalised_event, verdict_count = ReviewStore(workspace), normalise_name(event), 0
    with store.update_reviews() as reviews:
        clips = set(map(_get_query_clip, reviews.values()))
        query_count = len(reviews)
        for review in select_reviews(reviews, event):
            retained = [
                verdict for verdict in review.file.verdicts if normalise_name(verdict.event) != normalised_event
            ]
            verdict_count += len(review.file.verdicts) - len(retained)
            if retained:
                reviews[review.key] = review.replace_verdicts(retained).rename_event(event, retained[0].event)
            else:
                del reviews[review.key]
        query_count -= len(reviews)
        clips -= {"", *map(_get_query_clip, reviews.values())}
        for clip in clips:
            (store.clips_directory / clip).delete_recursively()
        stored_label_count = 0
        for model in list_models(workspace):
            before = _load_labels(workspace, model)
            after = [stored for stored in before if normalise_name(stored.label.event) != normalised_event]
            if len(after) < len(before):
                stored_label_count += len(before) - len(after)
                write_stored_labels(workspace, model, after)
    return LabelChanges(
        verdict_count=verdict_count,
        stored_label_count=stored_label_count,
        query_count=query_count,
        clip_count=len(clips),
    )


def rename_event_labels(workspace: Workspace, old_name: str, new_name: str) -> LabelChanges:
    """Rename the event in the reviews and in every model's stored labels. If `new_name` exists, the two are merged."""
    new_name, normalised_name, verdict_count = validate_event_name(new_name), normalise_name(old_name), 0
    with ReviewStore(workspace).update_reviews() as reviews:
        for review in select_reviews(reviews, old_name):
            verdict_count += sum(normalise_name(verdict.event) == normalised_name for verdict in review.file.verdicts)
            reviews[review.key] = review.rename_event(old_name, new_name)
        stored_label_count = 0
        for model in list_models(workspace):
            before = _load_labels(workspace, model)
            if label_count := sum(normalise_name(label.event) == normalised_name for label, _ in before):
                stored_label_count += label_count
                write_stored_labels(workspace, model, [_rename_label(row, {old_name: new_name}, {}) for row in before])
    return LabelChanges(verdict_count=verdict_count, stored_label_count=stored_label_count)


def _list_references(reviews: Iterable[Review]) -> Iterator[VideoReference]:
    for review in reviews:
        yield from filter(None, [review.source, *(verdict.reference for verdict in review.file.verdicts)])


def _refresh_review(resolver: ReferenceResolver, review: Review) -> Review:
    videos = resolver.resolve_references(_list_references([review]))

    def refresh_reference(reference: VideoReference, start_s: float | None, end_s: float | None) -> VideoReference:
        if video := videos[reference]:
            return resolver.update_reference(reference, video, (start_s or 0.0, end_s or video.duration_s or 0.0))
        # The audio was removed before its signature was stored, so a later file with its name is unverifiable.
        return reference._replace(signature=UNKNOWN_SIGNATURE) if is_name_only(reference) else reference

    refreshed = review.replace_verdicts(
        replace(verdict, reference=refresh_reference(verdict.reference, verdict.start_s, verdict.end_s))
        for verdict in review.file.verdicts
    )
    return replace(refreshed, source=review.source and refresh_reference(review.source, None, None))


def _load_labels(workspace: Workspace, model: ModelRecord) -> list[StoredLabel]:
    return read_stored_labels(workspace, model)[0] if get_labels_file(workspace, model).is_file() else []


def _refresh_labels(workspace: Workspace, stored_labels: Sequence[StoredLabel]) -> list[StoredLabel]:
    labels = refresh_label_bindings(workspace, [stored.label for stored in stored_labels])
    return [
        stored._replace(label=replace(stored.label, reference=label.reference))
        for stored, label in zip(stored_labels, labels, strict=True)
    ]


def _rename_label(stored: StoredLabel, new_names: Mapping[str, str], new_keys: Mapping[str, str]) -> StoredLabel:
    label = stored.label
    for old_name, new_name in new_names.items():
        if normalise_name(label.event) == normalise_name(old_name):
            label = replace(label, event=new_name)
    if new_key := new_keys.get(label.review_key):
        label = replace(
            label, review_key=new_key, source_position=label.source_position.replace(label.review_key, new_key)
        )
    return stored._replace(label=label)


def _remove_labelled_ids(workspace: Workspace, model: ModelRecord, video_ids: Collection[str]) -> None:
    def remove_ids(ids: Iterable[str]) -> list[str]:
        return [video_id for video_id in ids if video_id not in video_ids]

    before = load_labelled(workspace, model)
    after = replace(
        before,
        for_all=remove_ids(before.for_all),
        by_event={event: remove_ids(ids) for event, ids in before.by_event.items()},
        intervals={
            event: {video_id: intervals[video_id] for video_id in remove_ids(intervals)}
            for event, intervals in before.intervals.items()
        },
    )
    if after != before:
        (workspace.get_directory("models") / f"{model.id}.labelled.json").write_json(dump_record(after))


def _get_query_clip(review: Review) -> str:
    return (review.query or {}).get("clip") or ""


def _find_uploaded_copies(store: ReviewStore, reviews: Iterable[Review], names: Collection[str]) -> set[str]:
    """Return the uploaded clips with the same file name or content as a video whose id or URI is in `names`."""
    titles = {
        _get_query_clip(review): review.query["title"] for review in reviews if review.query and _get_query_clip(review)
    }
    files = {Location.parse(name) for name in names if "://" in name} if titles else set()
    file_names = {file.name for file in files}
    clips = {clip for clip, title in titles.items() if title in file_names}
    sizes = {(store.clips_directory / clip).get_file_info().size for clip in titles}
    for file in files:
        if (info := file.get_file_info()).is_file and info.size in sizes:
            clips |= {get_clip_name(file.read())}.intersection(titles)
    return clips


def _remove_queries(
    workspace: Workspace, reviews: dict[str, Review], affected_reviews: Sequence[Review]
) -> tuple[dict[str, str], dict[str, str]]:
    """Remove the queries of `affected_reviews` from `reviews`, and keep their verdicts.

    Return the new review keys and the new event names, each by its old value. A review's key contains its query's file
    name, and so does its event's name until the user changes it.
    """
    new_keys, new_names = {}, {}
    used_names = {normalise_name(review.name) for review in reviews.values()}
    used_names.update(normalise_name(event) for model in list_models(workspace) for event in model.events)
    unused_names = (name for number in count(1) if (name := f"event {number}") not in used_names)
    for review in affected_reviews:
        stem = normalise_name(get_file_stem((review.query or {}).get("title", "")))
        if re.fullmatch(rf"{re.escape(stem)}( at [\d:.]+)?( \(\d+\))?", normalise_name(review.name)):
            new_names[review.name] = next(unused_names)
        new_key = new_keys[review.key] = f"search-{compute_digest(review.key)[:8]}"
        if reviews.pop(review.key).file.verdicts:
            reviews[new_key] = replace(review, key=new_key, query=None, source=None)
    for old_name, new_name in new_names.items():
        reviews.update({key: review.rename_event(old_name, new_name) for key, review in reviews.items()})
    return new_keys, new_names
