"""Look up indexed videos for the page. This is the server's only mapping from a video id to a file."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypedDict
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from medspark.audio.types import ExcerptRange, Preview
from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.decoding.client import build_preview_in_worker
from medspark.inputs.settings import IndexSettings
from medspark.web.query import VideoSpan
from medspark.workspace.index_table import STATUSES_WITH_FEATURES
from medspark.workspace.workspace import Workspace

MAX_PREVIEW_DURATION_S = 60

_COLUMNS = ["id", "uri", "revision", "duration_s"]
_MAX_CACHED_VIDEOS = 20_000
_MAX_CACHED_PREVIEWS = 32


class VideoJson(TypedDict):
    id: str
    path: str
    duration_s: float


class IndexedVideo(NamedTuple):
    id: str
    uri: str
    revision: str
    duration_s: float

    def to_json(self) -> VideoJson:
        return {"id": self.id, "path": str(Location.parse(self.uri)), "duration_s": self.duration_s}


class VideoCatalog:
    def __init__(self, workspace: Workspace, index_settings: IndexSettings) -> None:
        self._index, self._index_settings = workspace.index, index_settings
        self._cache: tuple[int, dict[str, IndexedVideo]] = (-1, {})

    def get_videos(self, ids: Iterable[str]) -> dict[str, IndexedVideo]:
        """Return the videos in `ids` that are indexed and have audio, by id. Results are cached per index version."""
        snapshot, requested_ids = self._index.load_snapshot(), set(ids)
        cached_version, cached_videos = self._cache
        if cached_version != snapshot.version or len(cached_videos) > _MAX_CACHED_VIDEOS:
            self._cache = _, cached_videos = snapshot.version, {}
        if uncached_ids := [video_id for video_id in requested_ids if video_id not in cached_videos]:
            condition = _build_has_features_filter() & pc.field("id").isin(pa.array(uncached_ids, pa.string()))
            rows = self._index.to_dataset(snapshot).to_table(columns=_COLUMNS, filter=condition)
            cached_videos.update({row["id"]: IndexedVideo(**row) for row in rows.to_pylist()})
        return {video_id: cached_videos[video_id] for video_id in requested_ids if video_id in cached_videos}

    def get_video(self, video_id: str) -> IndexedVideo:
        if video := self.get_videos([video_id]).get(video_id):
            return video
        raise UserError("This video is not in the index, or has no sound.")

    def get_video_for_span(self, span: VideoSpan) -> IndexedVideo:
        """Return the video of `span`. Raise `UserError` unless it has audio at `span.start_s`."""
        video = self.get_video(span.id)
        if span.start_s >= video.duration_s:
            raise UserError(f"This recording ends at {video.duration_s:.1f} s.")
        return video

    def find_videos_by_name(self, text: str, max_count: int) -> list[IndexedVideo]:
        """Return the first `max_count` videos whose id or file name contains `text`, ignoring case."""
        file_name = pc.replace_substring_regex(pc.field("uri"), "^.*/", "")
        searchable_id = pc.if_else(pc.field("id") == pc.field("uri"), file_name, pc.field("id"))
        has_text = pc.match_substring(file_name, quote(text), ignore_case=True)  # Local URIs are percent-encoded.
        has_text |= pc.match_substring(searchable_id, text, ignore_case=True)
        rows = self._index.to_dataset().head(
            max_count, columns=_COLUMNS, filter=_build_has_features_filter() & has_text
        )
        return [IndexedVideo(**row) for row in rows.to_pylist()]

    def render_preview(self, span: VideoSpan) -> Preview:
        """Decode `span`, and return it as WAV audio and a PNG spectrogram."""
        if span.end_s - span.start_s > MAX_PREVIEW_DURATION_S + 0.01:
            raise UserError(f"At most {MAX_PREVIEW_DURATION_S} seconds can be played at once.")
        video = self.get_video_for_span(span)
        if not (file := Location.parse(video.uri)).is_file():
            raise UserError(
                f"{file} has gone. If it was moved, run `medspark index` with --moved-from; if deleted, with --prune."
            )
        return _render_cached_preview(video, span, self._index_settings)


def _build_has_features_filter() -> pc.Expression:
    return pc.field("status").isin(STATUSES_WITH_FEATURES)


@lru_cache(_MAX_CACHED_PREVIEWS)  # The page requests the spectrogram immediately after the audio.
def _render_cached_preview(video: IndexedVideo, span: VideoSpan, index_settings: IndexSettings) -> Preview:
    file = Location.parse(video.uri)
    decode_result = build_preview_in_worker(
        file, ExcerptRange(start_s=span.start_s, end_s=span.end_s, duration_s=video.duration_s), index_settings
    )
    if decode_result.result is None:
        raise UserError(f"{file} cannot be played: {decode_result.reason}.")
    return decode_result.result
