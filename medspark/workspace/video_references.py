"""References from labels to the audio that they describe, and their resolution against the index.

A reference is resolved whenever it is read, so it follows a move, is inactive while its audio is pruned or replaced,
and is active again when that audio returns. File names are never compared to guess a move.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.features.video_descriptor import SUMMARY_TYPE, compute_summary
from medspark.inputs.labels.label import VideoReference
from medspark.workspace.index_table import read_videos
from medspark.workspace.table import DataFile, Snapshot, Table

UNKNOWN_SIGNATURE = "unknown"
"""The signature of audio that was removed from the index before signatures were recorded. It matches no video."""

_COLUMNS = ["id", "uri", "revision", "duration_s", "summary", "__filename"]
_DECODER_SEPARATOR = " decoder="
_DURATION_TOLERANCE_S = 0.01
_SUMMARY_TOLERANCE = 0.004  # Four float16 ulps, since rounding differs between CPUs.
_SPAN_SUMMARY_WIDTH = 20  # The band levels and their variances.
_MAX_CACHED_REFERENCES = 20_000

TimeSpan = tuple[float, float]


class IndexedAudio(NamedTuple):
    """A row of the index. A video without audio has no `summary`."""

    id: str
    uri: str
    revision: str
    duration_s: float | None
    summary: bytes | None
    file_name: str


class _Signature(NamedTuple):
    """Identifies audio by its duration and summary.

    A summary is invariant to the order of the segments, so a reference to a time span also has that span's summary.
    """

    duration_s: float
    summary: bytes
    span: TimeSpan | None = None
    span_summary: bytes = b""

    def encode(self) -> str:
        fields = [str(self.duration_s), urlsafe_b64encode(self.summary).decode()]
        if self.span:
            fields += [*map(str, self.span), urlsafe_b64encode(self.span_summary).decode()]
        return "~".join(fields)


def _parse_signature(text: str) -> _Signature | None:
    """Return None for an empty, unknown or malformed signature."""
    try:
        match text.split("~"):
            case [duration_s, summary]:
                return _Signature(float(duration_s), urlsafe_b64decode(summary))
            case [duration_s, summary, start_s, end_s, span_summary]:
                span = float(start_s), float(end_s)
                return _Signature(float(duration_s), urlsafe_b64decode(summary), span, urlsafe_b64decode(span_summary))
    except ValueError:
        pass
    return None


def create_signature(video: IndexedAudio) -> str:
    """Return the signature of the whole video, which is empty if it has no audio."""
    return _Signature(video.duration_s or 0, video.summary).encode() if video.summary else ""


def is_name_only(reference: VideoReference) -> bool:
    """Return whether `reference` has only an id or URI, with no revision or signature to verify the audio."""
    return not reference.revision and not reference.signature


def get_resolver(index: Table) -> ReferenceResolver:
    """Return the resolver of the index's current snapshot."""
    return _get_snapshot_resolver(index, tuple(index.load_snapshot().files))


@lru_cache(maxsize=1)  # The page resolves the same verdicts in every request.
def _get_snapshot_resolver(index: Table, files: tuple[DataFile, ...]) -> ReferenceResolver:
    return ReferenceResolver(index, files)


class ReferenceResolver:
    """Creates and resolves references in one snapshot of the index. It holds only the rows that are referenced."""

    def __init__(self, index: Table, files: Iterable[DataFile]) -> None:
        self._index, self._files = index, {file.name: file for file in files}
        self._cache: dict[VideoReference, IndexedAudio | None] = {}

    def find_videos(self, column: str, values: Collection[str | bytes]) -> list[IndexedAudio]:
        """Return the rows whose `column` has one of the `values`."""
        if not values or not self._files:
            return []
        condition = pc.field(column).isin(pa.array(values, self._index.schema.field(column).type))
        dataset = self._index.to_dataset(Snapshot(handle=None, files=list(self._files.values())))
        rows = dataset.to_table(columns=_COLUMNS, filter=condition).to_pylist()
        return [IndexedAudio(file_name=row.pop("__filename").rpartition("/")[2], **row) for row in rows]

    def create_reference(self, video: IndexedAudio, span: TimeSpan | None = None) -> VideoReference:
        """Return a reference to the video's current audio. With a `span`, the video's features may be read."""
        signature = create_signature(video)
        if span and video.summary and video.duration_s and span[1] - span[0] < video.duration_s:
            signature = _Signature(video.duration_s, video.summary, span, self._summarise_span(video, span)).encode()
        return VideoReference(video.id, video.uri, video.revision, signature)

    def update_reference(
        self, reference: VideoReference, video: IndexedAudio, span: TimeSpan | None = None
    ) -> VideoReference:
        """Return `reference` with the current id, URI, revision and signature of `video`, which it resolved to."""
        if video.summary is None and reference.signature:  # A decode failure does not imply that the audio changed.
            return reference._replace(id=video.id, uri=video.uri, revision=video.revision)
        signature = _parse_signature(reference.signature)
        if signature and (reference.revision, signature.summary) == (video.revision, video.summary):
            return reference._replace(id=video.id, uri=video.uri)
        return self.create_reference(video, signature.span if signature else span)

    def resolve_references(self, references: Iterable[VideoReference]) -> dict[VideoReference, IndexedAudio | None]:
        """Return the video that has each reference's audio: the one with its id, or else a moved one, or else None."""
        requested, cache = set(references), self._cache
        resolved = self._resolve_uncached([reference for reference in requested if reference not in cache])
        self._cache = cache | resolved if len(cache) + len(resolved) <= _MAX_CACHED_REFERENCES else {}
        return {reference: resolved.get(reference) or cache.get(reference) for reference in requested}

    def _resolve_uncached(self, references: list[VideoReference]) -> dict[VideoReference, IndexedAudio | None]:
        by_id = {video.id: video for video in self.find_videos("id", {reference.id for reference in references})}
        resolved: dict[VideoReference, IndexedAudio | None] = {}
        for reference in references:
            video = by_id.get(reference.id)
            resolved[reference] = video if video and self._has_same_audio(reference, video) else None

        unresolved = [reference for reference, video in resolved.items() if video is None]
        name_only_references = [reference for reference in unresolved if is_name_only(reference)]
        by_uri = {
            video.uri: video for video in self.find_videos("uri", {reference.uri for reference in name_only_references})
        }
        resolved.update({reference: by_uri.get(reference.uri) for reference in name_only_references})

        signatures = {
            reference: signature for reference in unresolved if (signature := _parse_signature(reference.signature))
        }
        by_summary = defaultdict(list)
        for video in self.find_videos("summary", {signature.summary for signature in signatures.values()}):
            by_summary[video.summary].append(video)
        for reference, signature in signatures.items():
            copies = sorted(by_summary[signature.summary], key=lambda video: _rank_copy(reference, video))
            resolved[reference] = next((video for video in copies if self._has_signature(video, signature)), None)
        return resolved

    def _has_same_audio(self, reference: VideoReference, video: IndexedAudio) -> bool:
        """Return whether `video`, the row with the reference's id, still has the referenced audio."""
        if is_name_only(reference):
            return True
        signature = _parse_signature(reference.signature)
        is_same_file = _strip_decoder(reference.revision) == _strip_decoder(video.revision)
        if signature is None or video.summary is None:
            return is_same_file or (not reference.signature and video.summary is None)
        if is_same_file and (reference.revision != video.revision or signature.summary == video.summary):
            return True  # The row is unchanged, or another decoder version has decoded the same file.
        return self._has_signature(video, signature)

    def _has_signature(self, video: IndexedAudio, signature: _Signature) -> bool:
        return (
            abs((video.duration_s or 0) - signature.duration_s) <= _DURATION_TOLERANCE_S
            and _is_summary_close(video.summary or b"", signature.summary)
            and (
                not signature.span
                or _is_summary_close(self._summarise_span(video, signature.span), signature.span_summary)
            )
        )

    def _summarise_span(self, video: IndexedAudio, span: TimeSpan) -> bytes:
        file = self._files[video.file_name]
        (features,) = read_videos(self._index, file, ["segments"], self._index.build_id_mask(file, [video.id]))
        return compute_summary(features.slice_time(*span).arrays["segments"])[:_SPAN_SUMMARY_WIDTH].tobytes()


def _strip_decoder(revision: str) -> str:
    return revision.partition(_DECODER_SEPARATOR)[0]


def _is_summary_close(left: bytes, right: bytes) -> bool:
    if len(left) != len(right):
        return False
    left_values, right_values = (np.frombuffer(values, SUMMARY_TYPE).astype(np.float32) for values in (left, right))
    return np.allclose(left_values, right_values, _SUMMARY_TOLERANCE, _SUMMARY_TOLERANCE, equal_nan=True)


def _rank_copy(reference: VideoReference, video: IndexedAudio) -> tuple[int, str]:
    """Among videos with identical audio, prefer the one whose URI shares the longest suffix with the reference's."""
    is_equal = map(str.__eq__, reversed(reference.uri), reversed(video.uri), strict=False)
    return -sum(takewhile(bool, is_equal)), video.id
