"""The workspace's `reviews/`: the searches made in `serve`, and their verdicts.

Each search has a CSV file and an entry in `searches.json`. Verdicts with the same event name form one set, regardless
of their file. Nothing is cached: every change reads the files and replaces them under a lock, so concurrent tabs and
servers cannot overwrite each other's verdicts.
"""

import fcntl
import hashlib
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, NotRequired, TypedDict

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.label import VideoReference, normalise_name
from medspark.inputs.labels.value_parsing import parse_event_name
from medspark.workspace.review_file import ReviewFile, Verdict, read_review_file, write_review_file
from medspark.workspace.video_references import IndexedAudio, TimeSpan, get_resolver
from medspark.workspace.workspace import Workspace

_THREAD_LOCK = threading.Lock()
_NO_VERDICTS = ReviewFile()


class _SourceRecord(TypedDict):
    """A stored `VideoReference`."""

    id: str
    uri: str
    revision: str
    signature: str


class _SearchRecord(TypedDict):
    """An entry of `searches.json`."""

    name: str
    query: Mapping[str, Any] | None
    source: NotRequired[_SourceRecord]


@dataclass(frozen=True, kw_only=True)
class Review:
    key: str
    """The stem of the review's file name."""
    name: str
    """The event name of new verdicts."""
    query: Mapping[str, Any] | None = None
    """The page's query. It is None if `searches.json` was lost, or the query's video was deleted."""
    source: VideoReference | None = None
    """The video of a moment query."""
    file: ReviewFile = _NO_VERDICTS
    error: str = ""
    """The read error's message, or empty. An unreadable file is never overwritten."""

    def has_event(self, event: str) -> bool:
        return normalise_name(event) in map(
            normalise_name, {self.name, *(verdict.event for verdict in self.file.verdicts)}
        )

    def replace_verdicts(self, verdicts: Iterable[Verdict]) -> Review:
        return replace(self, file=replace(self.file, verdicts=tuple(verdicts)))

    def rename_event(self, old_name: str, new_name: str) -> Review:
        def map_name(name: str) -> str:
            return new_name if normalise_name(name) == normalise_name(old_name) else name

        verdicts = (replace(verdict, event=map_name(verdict.event)) for verdict in self.file.verdicts)
        return replace(self.replace_verdicts(verdicts), name=map_name(self.name))

    def check_readable(self) -> None:
        if self.error:
            raise UserError(self.error)


class ResolvedVerdict(NamedTuple):
    review_key: str
    row_index: int
    verdict: Verdict
    video: IndexedAudio | None
    """The indexed video with the verdict's audio. If None, the verdict is inactive: neither shown nor trained on."""

    @property
    def span(self) -> TimeSpan:
        """The verdict's (start_s, end_s). Empty times default to the start and the end of the video."""
        duration_s = self.video.duration_s if self.video else None
        return self.verdict.start_s or 0.0, self.verdict.end_s or duration_s or 0.0


class ReviewStore:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.directory = workspace.get_directory("reviews")
        self.clips_directory = self.directory / "clips"
        self._searches_file = self.directory / "searches.json"

    def get_file(self, key: str) -> Location:
        return self.directory / f"{key}.csv"

    def load_reviews(self) -> dict[str, Review]:
        """Return the reviews by key, oldest first. A CSV file that `searches.json` does not list is a review too."""
        try:
            records = self._searches_file.read_json() or {}
        except ValueError:  # The CSV files contain the verdicts and event names, so only the queries are lost.
            records = {}
        names = (info.base_name for info in self.directory.list_directory() if info.is_file)
        file_keys = sorted(name.removesuffix(".csv") for name in names if name.endswith(".csv") and name[0] != ".")
        return {key: self._load_review(key, records.get(key, {})) for key in dict.fromkeys([*records, *file_keys])}

    def _load_review(self, key: str, record: Mapping[str, Any]) -> Review:
        source = _parse_source(record["source"]) if "source" in record else None
        if source is None and (moment := (record.get("query") or {}).get("moment")):  # Format 2.
            source = VideoReference(id=moment["id"], uri="")
        review = Review(key=key, name=record.get("name", key), query=record.get("query"), source=source)
        try:
            review = replace(review, file=read_review_file(self.get_file(key)))
        except UserError as error:
            return replace(review, error=str(error))
        events = [verdict.event for verdict in review.file.verdicts if verdict.event]
        if events and (not record or normalise_name(review.name) not in map(normalise_name, events)):
            review = replace(review, name=events[0])
        return review.replace_verdicts(replace(row, event=row.event or review.name) for row in review.file.verdicts)

    @contextmanager
    def update_reviews(self) -> Iterator[dict[str, Review]]:
        """Yield the reviews by key under the lock. On exit, write the changes made to that dictionary."""
        with self._lock_directory():
            before = self.load_reviews()
            after = dict(before)
            yield after
            if after != before:
                self.workspace.record_format()
            for key, review in after.items():
                if review.file != (before[key].file if key in before else _NO_VERDICTS):
                    review.check_readable()
                    write_review_file(self.get_file(key), review.file)
            if (records := _create_records(after)) != _create_records(before):
                self._searches_file.write_json(records)
            for key in before.keys() - after.keys():
                self.get_file(key).delete_recursively()

    def resolve_rows(self, reviews: Iterable[Review]) -> list[ResolvedVerdict]:
        """Return every row of the reviews with its video, oldest first."""
        rows = [(review.key, *row) for review in reviews for row in enumerate(review.file.verdicts)]
        if not rows:
            return []
        videos = get_resolver(self.workspace.index).resolve_references(verdict.reference for _, _, verdict in rows)
        resolved = (ResolvedVerdict(key, index, verdict, videos[verdict.reference]) for key, index, verdict in rows)
        return sorted(resolved, key=lambda row: row.verdict.recorded_at)

    def resolve_verdicts(self, reviews: Iterable[Review]) -> list[ResolvedVerdict]:
        """Return the latest verdict on each event, video and span, oldest first. The page and training both use this.

        A verdict whose video has no features, because its last decoding failed, is inactive.
        """
        latest: dict[tuple[object, ...], ResolvedVerdict] = {}
        for row in self.resolve_rows(reviews):
            if row.verdict.answer:
                verdict_key = (
                    normalise_name(row.verdict.event),
                    row.video.id if row.video else row.verdict.reference,
                    row.span,
                )
                latest.pop(verdict_key, None)
                latest[verdict_key] = row if row.video and row.video.summary else row._replace(video=None)
        return list(latest.values())

    def list_active_verdicts(self, event: str) -> list[ResolvedVerdict]:
        """Return the event's verdicts whose audio is in the index, oldest first."""
        rows = self.resolve_verdicts(select_reviews(self.load_reviews(), event))
        return [row for row in rows if row.video and normalise_name(row.verdict.event) == normalise_name(event)]

    def save_verdict(self, key: str, video_id: str, span: TimeSpan, answer: str | None) -> None:
        """Replace the event's verdicts on one interval of a video.

        Args:
            key: The review that receives the verdict, and whose `name` is the event.
            video_id: The video's id in the index.
            span: The interval, as (start_s, end_s).
            answer: `yes` or `no`; None retracts the existing verdicts.
        """
        with self.update_reviews() as reviews:
            event = get_review(reviews, key).name
            rows = self.resolve_rows(select_reviews(reviews, event))
            same_span_rows = [
                row for row in rows if row.span == span and normalise_name(row.verdict.event) == normalise_name(event)
            ]
            replaced_rows = [row for row in same_span_rows if row.video and row.video.id == video_id]
            if not answer and not replaced_rows:  # The tab was loaded before the video was pruned or moved.
                replaced_rows = [row for row in same_span_rows if row.verdict.reference.id == video_id]
            remove_rows(reviews, replaced_rows)
            if not answer:
                return
            resolver = get_resolver(self.workspace.index)
            videos = resolver.find_videos("id", [video_id])
            if not videos:
                raise UserError(f"The video {video_id!r} is not in the index.")
            earlier_times = (row.verdict.recorded_at + timedelta(microseconds=1) for row in rows)
            verdict = Verdict(
                reference=resolver.create_reference(videos[0], span),
                event=event,
                start_s=span[0],
                end_s=span[1],
                answer=answer,
                recorded_at=max([datetime.now(UTC), *earlier_times]),  # Preserves the order despite clock skew.
                user_cells=next((row.verdict.user_cells for row in replaced_rows if row.review_key == key), {}),
            )
            reviews[key] = reviews[key].replace_verdicts([*reviews[key].file.verdicts, verdict])

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        """Exclude other threads and, on a local file system, other processes. An object store has no locks."""
        with _THREAD_LOCK:
            if not self.directory.is_local:
                yield
                return
            os.makedirs(self.directory.path, exist_ok=True)
            with open((self.directory / ".lock").path, "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield


def get_clip_name(content: bytes) -> str:
    """Return the name of an uploaded clip. It is a digest, so that the user's file name is never part of a path."""
    return hashlib.sha256(content).hexdigest()[:16]


def validate_event_name(text: str) -> str:
    """Return the parsed event name. Raises `UserError` if it denotes background or is not printable."""
    if not (name := parse_event_name(text)) or not name.isprintable():
        raise UserError(f"{text!r} cannot be an event's name: labels take it for background, or it is not printable.")
    return name


def get_review(reviews: Mapping[str, Review], key: str) -> Review:
    if key not in reviews:
        raise UserError(f"This workspace has no such search: {key!r}. Start it again from the search box.")
    return reviews[key]


def select_reviews(reviews: Mapping[str, Review], event: str) -> list[Review]:
    """Return the reviews that are named `event` or have verdicts on it. Raises UserError if one is unreadable."""
    selected = [review for review in reviews.values() if review.has_event(event)]
    for review in selected:
        review.check_readable()
    return selected


def remove_rows(reviews: dict[str, Review], rows: Iterable[ResolvedVerdict]) -> None:
    removed = {(row.review_key, row.row_index) for row in rows}
    for key in {key for key, _ in removed}:
        verdicts = enumerate(reviews[key].file.verdicts)
        reviews[key] = reviews[key].replace_verdicts(row for index, row in verdicts if (key, index) not in removed)


def _dump_source(source: VideoReference) -> _SourceRecord:
    return {"id": source.id, "uri": source.uri, "revision": source.revision, "signature": source.signature}


def _parse_source(record: _SourceRecord) -> VideoReference:
    return VideoReference(record["id"], record["uri"], record["revision"], record["signature"])


def _create_record(review: Review) -> _SearchRecord:
    record = _SearchRecord(name=review.name, query=review.query)
    if review.source:
        record["source"] = _dump_source(review.source)
    return record


def _create_records(reviews: Mapping[str, Review]) -> dict[str, _SearchRecord]:
    return {key: _create_record(review) for key, review in reviews.items()}
