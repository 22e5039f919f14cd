"""Match YouTube segments to files, which contain the segment or the full video and follow several naming schemes."""

import re
from dataclasses import replace

from medspark.core.errors import UserError
from medspark.inputs.labels.label import Label

_TRAILING_TIME = re.compile(r"(.+)[_-](\d+(?:\.\d+)?)")
_ID_IN_BRACKETS = re.compile(r"\[([\w-]{11})\]$")


def format_segment_key(youtube_id: str, start_s: float | None) -> str:
    return youtube_id if start_s is None else f"{youtube_id} {start_s:.3f}"


def infer_segment_keys(stem: str) -> set[str]:
    """Return the `format_segment_key` keys of the segments that a file with this stem could contain.

    Download scripts prefix the id with Y, and append the start and optionally the end, in seconds or milliseconds.
    yt-dlp appends the id in brackets to the title.
    """
    bracket_match = _ID_IN_BRACKETS.search(stem)
    candidates: list[tuple[str, float | None]] = [(bracket_match[1] if bracket_match else stem, None)]
    for _ in range(2):
        if time_match := _TRAILING_TIME.fullmatch(stem):
            stem = time_match[1]
            candidates += [(stem, float(time_match[2])), (stem, float(time_match[2]) / 1000)]
    return {
        format_segment_key(name, start_s) for text, start_s in candidates for name in (text, text.removeprefix("Y"))
    }


def convert_to_file_times(labels: list[Label], duration_s: float | None) -> list[Label]:
    """Return one file's labels, with a segment's times removed if the file contains only that segment."""
    clips = [label for label in labels if label.is_youtube_segment and _is_clip(label, duration_s or 0)]
    if not clips:
        return labels
    for label in clips:
        if label.start_s != clips[0].start_s:
            raise UserError(
                f"{label.source_position}: the file is one clip, "
                f"and {clips[0].source_position} assigns it another segment. "
                "Put each clip's start in its name, as in YTID_30.000_40.000.wav."
            )
    return [replace(label, start_s=None, end_s=None) if label in clips else label for label in labels]


def _is_clip(label: Label, duration_s: float) -> bool:
    """Return whether `duration_s` is closer to the segment's length than to its end time. A clip may be too long."""
    if label.start_s is None or label.end_s is None:
        return False
    segment_duration_s = label.end_s - label.start_s
    if not label.start_s:
        return duration_s < segment_duration_s + 0.5
    return duration_s < segment_duration_s + min(label.start_s, segment_duration_s) / 2
