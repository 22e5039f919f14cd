"""Open and rename the page's searches, and resolve their queries. `workspace.reviews` stores them."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count
from typing import TypedDict

import pyarrow as pa

from medspark.core.errors import UserError
from medspark.core.hashing import compute_digest
from medspark.core.location import Location
from medspark.inputs.labels.label import VideoReference, normalise_name
from medspark.inputs.labels.value_parsing import parse_event_name
from medspark.retrieval.clips import MIN_CLIP_DURATION_S
from medspark.web.query import SearchRequest, VideoSpan
from medspark.workspace.model_labels import get_labels_file, load_labels
from medspark.workspace.models import load_model_by_role
from medspark.workspace.reviews import Review, ReviewStore, get_review, validate_event_name
from medspark.workspace.video_references import get_resolver
from medspark.workspace.workspace import Workspace

_VERDICT_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "uri", "event"), pa.string()),
        **dict.fromkeys(("start_s", "end_s"), pa.float64()),
        "verdict": pa.string(),
    }
)


class ReviewSummary(TypedDict):
    key: str
    name: str
    kind: str
    verdicts: int
    """The number of active verdicts."""


class ReviewService:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.store = ReviewStore(workspace)

    def load_review(self, key: str) -> Review:
        return get_review(self.store.load_reviews(), key)

    def list_summaries(self) -> list[ReviewSummary]:
        """Return a summary of each review that has active verdicts or an unreadable file, newest first."""
        reviews = self.store.load_reviews().values()
        verdict_counts = Counter(row.review_key for row in self.store.resolve_verdicts(reviews) if row.video)
        return [
            {
                "key": review.key,
                "name": review.name,
                "kind": review.query["kind"] if review.query else "moment",
                "verdicts": verdict_counts[review.key],
            }
            for review in reversed(reviews)
            if verdict_counts[review.key] or review.error
        ]

    def get_verdict_table(self, event: str) -> pa.Table:
        """Return the event's active verdicts under their videos' current ids, oldest first."""
        rows = [
            dict(
                zip(
                    _VERDICT_SCHEMA.names,
                    (row.video.id, row.video.uri, event, *row.span, row.verdict.answer),
                    strict=True,
                )
            )
            for row in self.store.list_active_verdicts(event)
            if row.video
        ]
        return pa.Table.from_pylist(rows, _VERDICT_SCHEMA)

    def open_review(self, query: SearchRequest, events: Collection[str]) -> Review:
        """Return the review of `query`, creating it if necessary.

        A new search by a clip or a moment gets a name that differs from `events` and from every other review's name.
        """
        with self.store.update_reviews() as reviews:
            for review in reviews.values():
                if review.query and review.query["kind"] == query.kind and self._resolve_stored_query(review) == query:
                    return review
            key = next(key for key in _iter_keys(query) if key not in reviews or not reviews[key].query)
            # If `searches.json` was lost, the key is that of a review that has verdicts and no query.
            review = reviews.get(key) or Review(key=key, name=_choose_name(query, events, reviews))
            source = self._create_source_reference(query.moment) if query.moment else None
            reviews[key] = replace(review, query=query.model_dump(exclude_none=True), source=source)
            return reviews[key]

    def rename_review(self, key: str, text: str) -> None:
        """Rename the search and its verdicts. Raise `UserError` for an event search, or if they trained the model."""
        name = validate_event_name(text)
        with self.store.update_reviews() as reviews:
            review = get_review(reviews, key)
            review.check_readable()
            is_event_search = review.query is not None and review.query["kind"] == "event"
            if is_event_search or (
                normalise_name(name) != normalise_name(review.name) and self._is_trained_from(review)
            ):
                command = shlex.join(["medspark", "rename-event", review.name, name, "-w", str(self._workspace.root)])
                raise UserError(f"A trained event keeps its name here. To rename it in the model too, run: {command}")
            reviews[key] = review.rename_event(review.name, name)

    def resolve_query(self, review: Review) -> SearchRequest | None:
        """Return the stored query or, if it is unavailable, a query by the event's first yes verdict, if any."""
        if query := self._resolve_stored_query(review):
            return query
        for row in self.store.list_active_verdicts(review.name):
            start_s, end_s = row.span
            if row.video and row.verdict.answer == "yes" and end_s - start_s >= MIN_CLIP_DURATION_S:
                moment = VideoSpan(id=row.video.id, start_s=start_s, end_s=end_s)
                return SearchRequest(kind="moment", title=Location.parse(row.video.uri).name, moment=moment)
        return None

    def _resolve_stored_query(self, review: Review) -> SearchRequest | None:
        """Return the stored query, with the current id of a moment's audio and the current name of an event."""
        if review.query is None:
            return None
        query = SearchRequest.model_validate(review.query)
        if query.moment and review.source:
            video = get_resolver(self._workspace.index).resolve_references([review.source])[review.source]
            if video is None or video.summary is None:
                return None
            moment = VideoSpan(id=video.id, start_s=query.moment.start_s, end_s=query.moment.end_s)
            return SearchRequest(kind="moment", title=Location.parse(video.uri).name, moment=moment)
        if query.clip and not (self.store.clips_directory / query.clip).is_file():
            return None
        return SearchRequest(kind="event", title=review.name) if query.kind == "event" else query

    def _create_source_reference(self, moment: VideoSpan) -> VideoReference:
        resolver = get_resolver(self._workspace.index)
        for video in resolver.find_videos("id", [moment.id]):
            return resolver.create_reference(video, (moment.start_s, moment.end_s))
        raise UserError(f"The video {moment.id!r} is not in the index.")

    def _is_trained_from(self, review: Review) -> bool:
        model = load_model_by_role(self._workspace, "current")
        if model is None or not get_labels_file(self._workspace, model).is_file():
            return False
        events = {label.event for label in load_labels(self._workspace, model) if label.review_key == review.key}
        return normalise_name(review.name) in map(normalise_name, events)


def _iter_keys(query: SearchRequest) -> Iterator[str]:
    """Yield the key of `query`, and then the same key with the suffixes -2, -3 and so on.

    A key can belong to another review, if that review's video was replaced or its event was renamed.
    """
    slug = "-".join(re.findall(r"[a-z0-9]+", query.title.lower()))[:30] or query.kind
    key = f"{slug}-{compute_digest(query.model_dump())[:8]}"
    return chain([key], (f"{key}-{suffix}" for suffix in count(2)))


def _choose_name(query: SearchRequest, events: Collection[str], reviews: Mapping[str, Review]) -> str:
    name = parse_event_name(query.default_name) or query.kind
    if query.kind not in ("clip", "moment"):
        return name
    used_names = set(map(normalise_name, chain(events, (review.name for review in reviews.values()))))
    candidate_names = chain([name], (f"{name} ({suffix})" for suffix in count(2)))
    return next(name for name in candidate_names if normalise_name(name) not in used_names)
