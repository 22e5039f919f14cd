"""Build query vectors and fingerprints from the clips of `like`, which are files or spans of indexed videos."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil, inf
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow.compute as pc

from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.formatting import format_timestamp
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.decoding.client import describe_clip_in_worker
from medspark.features.context.projection import is_audible
from medspark.features.fingerprint import STEPS_PER_S, QueryFingerprint, select_loudest_excerpt
from medspark.features.moments.vectors import ClipFeatures
from medspark.indexing.encoder_setup import load_encoder_reference
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.lookup_keys import get_file_stem, get_video_path
from medspark.inputs.labels.matching import match_labels_to_videos
from medspark.inputs.labels.value_parsing import parse_event_name
from medspark.inputs.settings import IndexSettings
from medspark.inputs.sources.directory_listing import stat_file
from medspark.retrieval.moment_index import MomentIndex, Row, decode_unit_vectors, map_files_in_threads
from medspark.workspace.table import DataFile
from medspark.workspace.workspace import Workspace

MIN_CLIP_DURATION_S = 0.25

_TENFOLD_WEIGHT_DB = 20
_MAX_CACHED_QUERIES = 64
_MAX_NAME_LENGTH = 16_384
_COLUMNS = ("duration_s", "vectors", "levels", "fingerprint")

_query_cache: dict[tuple[object, ...], ClipQuery] = {}
"""The queries of decoded files, so that reranking after a verdict does not decode again."""


@dataclass(frozen=True, kw_only=True)
class Clip:
    """A query example: the audio of `source` from `start_s` to `end_s`, by default all of it."""

    source: str
    """A file's path or URI, or the id or file name of an indexed video."""
    start_s: float | None = None
    end_s: float | None = None
    is_indexed: bool = False
    """Whether `source` must equal a video id. If so, it is never opened as a file."""

    def __post_init__(self) -> None:
        if "\0" in self.source or re.match(r"(?i)file://(?!/|localhost/)", self.source):
            raise UserError(f"{format_option('like')}: {self.source!r} is not a valid path, URI or id.")
        if not 0 <= self.span[0] < self.span[1]:
            start_option, end_option = format_option("start_s"), format_option("end_s")
            raise UserError(
                f"Invalid span from {self.span[0]:g} to {self.span[1]:g} s: "
                f"{start_option} must be at least 0, and {end_option} must come after {start_option}."
            )

    @property
    def span(self) -> tuple[float, float]:
        return self.start_s or 0.0, inf if self.end_s is None else self.end_s

    @property
    def name(self) -> str:
        """The default event name: the file name without its extension."""
        path = get_video_path({"uri": self.source}) if "://" in self.source else self.source
        return parse_event_name(get_file_stem(path.encode(errors="replace").decode())) or "clip"


Like = PathLike | Clip | Sequence[PathLike | Clip]


def as_clips(like: Like, start_s: float | None, end_s: float | None) -> list[Clip]:
    """Return `like` as a list of clips. `start_s` and `end_s` apply to a single source that is not yet a `Clip`."""
    sources = [like] if isinstance(like, str | os.PathLike | Clip) else list(like)
    if len(sources) > 1 and (start_s is not None or end_s is not None):
        raise UserError(
            f"{format_option('start_s')} and {format_option('end_s')} go with a single {format_option('like')}, "
            f"but there are {len(sources)} clips. Trim the files before searching."
        )
    return [
        clip if isinstance(clip, Clip) else Clip(source=os.fspath(clip), start_s=start_s, end_s=end_s)
        for clip in sources
    ]


def is_local_file(clip: Clip) -> bool:
    return not clip.is_indexed and (location := Location.parse(clip.source)).is_local and os.path.isfile(location.path)


def _is_file(clip: Clip) -> bool:
    """Return whether `clip.source` is a local file or an object in a store.

    Local paths do not go through pyarrow, which raises on names that are too long or not UTF-8.
    """
    if clip.is_indexed or (location := Location.parse(clip.source)).is_local:
        return is_local_file(clip)
    return location.is_file()


class ClipQuery(NamedTuple):
    vector: Array
    """The unit vector (64,) of the amplitude-weighted mean of the clip's windows."""
    excerpt: QueryFingerprint
    """The fingerprint of the clip's loudest part, for copy detection."""


def build_clip_query(
    clip: Clip, workspace: Workspace, moments: MomentIndex, index_settings: IndexSettings
) -> ClipQuery:
    """Return the query of `clip`, from its row in `moments` if it is indexed, and otherwise by decoding its file.

    `workspace` provides the feature settings and the encoder, and `index_settings` limits the decoding. Raise
    `UserError` if the source is not found, or if the span is out of range, too short or silent.
    """
    # An existing file never matches an indexed video by file name, but its URI may equal an id.
    row = _find_indexed_row(replace(clip, is_indexed=True) if is_local_file(clip) else clip, moments)
    if row is not None:
        _validate_span(clip, row["duration_s"])
        vectors, levels = decode_unit_vectors(row["vectors"]), np.frombuffer(row["levels"], np.int8)
        window_indices = find_windows_in_span(clip.span, len(levels), row["duration_s"])
        start_step, stop_step = (round(min(time_s, row["duration_s"] + 1) * STEPS_PER_S) for time_s in clip.span)
        level_slice = slice(min(int(clip.span[0]), len(levels) - 1), ceil(stop_step / STEPS_PER_S))
        fingerprint = np.frombuffer(row["fingerprint"], np.uint8)[start_step:stop_step]
        return ClipQuery(
            _compute_weighted_mean(clip, vectors[window_indices], levels[window_indices]),
            select_loudest_excerpt([fingerprint], levels[level_slice]),
        )
    if not _is_file(clip):
        raise UserError(f"{format_option('like')}: {clip.source!r} is neither a file nor an indexed video with audio.")
    location = Location.parse(clip.source)
    cache_key = (clip, stat_file(location).revision, moments.table)
    if cache_key not in _query_cache:
        if len(_query_cache) >= _MAX_CACHED_QUERIES:
            _query_cache.clear()
        (quantised_vectors, levels), fingerprints = _decode_clip(clip, location, workspace, moments, index_settings)
        _query_cache[cache_key] = ClipQuery(
            _compute_weighted_mean(clip, decode_unit_vectors(quantised_vectors), levels),
            select_loudest_excerpt(fingerprints, levels),
        )
    return _query_cache[cache_key]


def find_windows_in_span(span: tuple[float, float], window_count: int, duration_s: float) -> Array:
    """Return the indices of the windows within `span`, or else the index of the window nearest to its midpoint.

    `span` is (start, end) in seconds, with a tolerance of 0.5 s. `window_count` and `duration_s` describe the video.
    Window i covers the seconds from i - 1 to i + 2.
    """
    indices, (start_s, end_s) = np.arange(window_count), span
    starts_s, ends_s = np.maximum(indices - 1, 0), np.minimum(indices + 2, duration_s)
    contained_indices = np.flatnonzero((starts_s > start_s - 0.5) & (ends_s < end_s + 0.5))
    return (
        contained_indices
        if len(contained_indices)
        else indices[[min(int((start_s + min(end_s, duration_s)) / 2), window_count - 1)]]
    )


def _decode_clip(
    clip: Clip, location: Location, workspace: Workspace, moments: MomentIndex, index_settings: IndexSettings
) -> ClipFeatures:
    encoder = load_encoder_reference(workspace, moments.encoder) if moments.encoder else None
    decode_result = describe_clip_in_worker(
        location, clip.span, workspace.features, encoder, moments.projection, index_settings
    )
    if decode_result.result is None or decode_result.duration_s is None:
        raise UserError(f"{location} has no sound to search by: {decode_result.reason or 'it is silent'}.")
    _validate_span(clip, decode_result.duration_s)
    return decode_result.result


def _validate_span(clip: Clip, duration_s: float) -> None:
    start_s, end_s = clip.span
    if start_s >= round(duration_s, 2):
        raise UserError(f"{format_option('start_s')} is {start_s:g}, but the audio duration is {duration_s:.1f} s.")
    if (span_duration_s := min(end_s, duration_s) - start_s) < MIN_CLIP_DURATION_S:
        raise UserError(
            f"{clip.source} gives {span_duration_s:.2f} s to search by, which is too short: "
            f"the minimum is {MIN_CLIP_DURATION_S} s."
        )


def _compute_weighted_mean(clip: Clip, vectors: Array, levels: Array) -> Array:
    """Return the unit vector (64,) of the mean of `vectors` (windows, 64), weighted by `levels` (windows,) in dB."""
    if not is_audible(levels).any():
        raise UserError(f"{clip.source} has no sound to search by: it is silent from {format_timestamp(clip.span[0])}.")
    weighted_sum = 10 ** ((levels.astype(float) - levels.max()) / _TENFOLD_WEIGHT_DB) @ vectors
    return weighted_sum / (np.linalg.norm(weighted_sum) or 1)


def _find_indexed_row(clip: Clip, moments: MomentIndex) -> Row | None:
    """Return the row of the video whose id or name is `clip.source`, if any. Names match as they do in labels."""
    if len(clip.source) > _MAX_NAME_LENGTH or re.search(r"[\ud800-\udfff]", clip.source):
        return None  # Ids and URIs are UTF-8, and RE2 limits the size of a pattern.
    file_name = clip.source.replace("\\", "/").rpartition("/")[2]

    def find_candidates(file: DataFile) -> list[Row]:
        rows = moments.table.read_columns(file, ["id", "uri"])
        name_mask = pc.match_substring_regex(
            rows["uri"], rf"/(\Q{file_name}\E|\Q{quote(file_name)}\E)[^/]*$", ignore_case=True
        )
        return [{**row, "file": file} for row in rows.filter(name_mask).to_pylist()]

    if exact_match := next(moments.iter_rows([clip.source], _COLUMNS), None):
        return exact_match
    if clip.is_indexed or not file_name:
        return None
    videos = list(chain.from_iterable(map_files_in_threads(moments.table, moments.files, find_candidates)))
    video = match_labels_to_videos([Label(format_option("like"), clip.source)], videos)[0] if videos else None
    return video and next(moments.iter_rows([video["id"]], _COLUMNS, [video["file"]]))
