"""Map the headers of a labels table to canonical column names."""

import logging
import re
from collections.abc import Set
from dataclasses import dataclass

from medspark.core.errors import UserError
from medspark.core.location import Location

log = logging.getLogger(__name__)

YOUTUBE_ID_COLUMNS = ("#_ytid", "#ytid", "ytid", "youtube_id")


def _build_time_aliases(*words: str) -> tuple[str, ...]:
    units = ("_s", "", "_sec", "_secs", "_seconds")
    templates = ("{}", "{}_time", "{}time", "time_{}", "time{}")
    return tuple(template.format(word) + unit for word in words for template in templates for unit in units)


def _build_path_aliases(*words: str) -> tuple[str, ...]:
    suffixes = ("file", "filename", "file_name", "path", "filepath", "file_path")
    return tuple(f"{word}{separator}{suffix}" for word in words for separator in ("_", "") for suffix in suffixes)


COLUMN_ALIASES: dict[str, tuple[str, ...]] = {
    "path": (
        *("path", "file", "filename", "file_name", "filepath", "file_path", "fname", "slice_file_name"),
        *("video", "video_name", "clip", "clip_name", "audio", *_build_path_aliases("video", "audio")),
    ),
    "uri": ("uri",),
    "id": ("id", "video_id", "clip_id", *YOUTUBE_ID_COLUMNS),
    "event": (
        *("event", "events", "event_s", "event_name", "event_label", "event_labels", "positive_labels"),
        *("label", "labels", "label_s", "label_name", "class", "classes", "class_name", "classname", "class_label"),
        *("category", "categories", "category_name"),
    ),
    "split": ("split", "set", "subset", "partition", "data_split", "dataset_split"),
    "fold": ("fold",),
    "group": ("group",),
    "start_s": _build_time_aliases("start", "onset", "begin"),
    "end_s": _build_time_aliases("end", "offset", "stop"),
    "duration_s": ("duration_s", "duration", "duration_sec", "duration_seconds"),
    "verdict": ("verdict",),
}
"""The accepted headers for each canonical column name. The first is the canonical name itself."""

_TIME_COLUMNS = ("start_s", "end_s", "duration_s")
_TIME_LIKE_HEADER = re.compile(r"(^|_)(time)?(start|begin|end|stop|onset|offset)(time)?(_|$)")


@dataclass(frozen=True)
class ColumnMapping:
    selected: dict[str, str]
    """The table's header for each canonical column that it has."""
    ignored: dict[str, list[str]]
    """For a column whose header is the canonical name, the other aliases that the table also has."""


def choose_columns(location: Location, header: Set[str], *, needs_event: bool) -> ColumnMapping:
    """Select a header from the normalised `header` for each canonical column.

    The canonical name takes precedence. Without it, two aliases of one column raise `UserError`. If `needs_event` is
    false, the table only identifies videos, so aliases of the event, split and time columns are not recognised.
    """
    candidates = {
        canonical_name: [name for name in names if name in header] for canonical_name, names in COLUMN_ALIASES.items()
    }
    _filter_candidates(candidates, needs_event)
    selected, ignored = {}, {}
    for canonical_name, names in candidates.items():
        if len(names) > 1 and names[0] != canonical_name:
            raise UserError(
                f"{location}: the columns '{names[0]}' and '{names[1]}' could both be the {canonical_name}. "
                f"Rename the correct one to '{canonical_name}'."
            )
        if names:
            selected[canonical_name] = names[0]
        if names[1:]:
            ignored[canonical_name] = names[1:]
            log.warning(
                "%s: the column '%s' is used, and not '%s'.", location, canonical_name, "' or '".join(names[1:])
            )
    if (
        needs_event
        and "verdict" not in selected
        and not ("start_s" in selected and selected.keys() & {"end_s", "duration_s"})
    ):
        for name in sorted(
            filter(_TIME_LIKE_HEADER.search, header - {*selected.values(), *ignored.get("start_s", ())})
        ):
            log.warning("%s: the column '%s' is ignored. Name times in seconds 'start_s' and 'end_s'.", location, name)
    if header >= {"annotation_id", "annotator", "lead_time"}:  # Label Studio's CSV export
        selected["annotation_id"] = "annotation_id"
    return ColumnMapping(selected=selected, ignored=ignored)


def _filter_candidates(candidates: dict[str, list[str]], needs_event: bool) -> None:
    """Remove from `candidates` the aliases that are unneeded, or that have another meaning given the other headers."""

    def keep_canonical_only(*canonical_names: str) -> None:
        for canonical_name in canonical_names:
            candidates[canonical_name] = [name for name in candidates[canonical_name] if name == canonical_name]

    if candidates["uri"]:  # `search` also writes a `file` column, for opening the video manually.
        keep_canonical_only("path")
    if candidates["path"] or candidates["uri"]:  # A `video_id` then often identifies a clip's source video.
        keep_canonical_only("id")
    if not needs_event:
        keep_canonical_only("event", "split", *_TIME_COLUMNS)
    if candidates["verdict"]:
        keep_canonical_only("split", *_TIME_COLUMNS)
    if candidates["end_s"] == ["offset"] and not candidates["start_s"]:  # `offset` is an end only with an onset.
        candidates["start_s"], candidates["end_s"] = ["offset"] if candidates["duration_s"] else [], []
    if candidates["end_s"] or not candidates["start_s"]:
        candidates["duration_s"] = []
