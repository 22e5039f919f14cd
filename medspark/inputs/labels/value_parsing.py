"""Parse the values of a labels table: event names, enumerations, folds and times."""

import re
from collections.abc import Mapping
from typing import Literal

from medspark.core.errors import UserError
from medspark.inputs.labels.label import Relation, normalise_name

SPLITS: dict[str, Literal["", "train", "test"]] = {
    "train": "train",
    "test": "test",
    "": "",
    "training": "train",
    "testing": "test",
}
VERDICTS: dict[str, Relation] = {
    "yes": "is",
    "no": "is not",
    **dict.fromkeys(("y", "true", "1"), "is"),
    **dict.fromkeys(("n", "false", "0"), "is not"),
}
RELATIONS: dict[str, Relation] = {"positive": "is", "negative": "is not", "near_miss": "near", "related": "near"}

# `NA` is excluded, since it may be a name.
_PLACEHOLDERS = {"none", "(none)", "n/a", "#n/a", "n.a.", "null", "nan", "-", "--", "---", "\u2013", "\u2014"}
_BACKGROUND = {*_PLACEHOLDERS, "background", "no event", "no_event"}
_MAX_TIME_LENGTH = 64  # Longer digit strings can overflow a float.
_SECONDS = re.compile(r"\+?(\d+\.?\d*|\.\d+|\d+,(\d\d?|\d{4,})|0,\d+)([eE][+-]?\d\d?)?")
_TIMESTAMP = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")


def parse_event_name(text: str) -> str:
    """Return the event name with its whitespace normalised, or "" for background."""
    return "" if normalise_name(text) in _BACKGROUND else " ".join(text.split())


def strip_placeholder(text: str) -> str:
    """Return `text`, or "" if it is a placeholder for a missing value, such as `N/A`."""
    return "" if text.lower() in _PLACEHOLDERS else text


def parse_enum[T](text: str, choices: Mapping[str, T], error_context: str) -> T:
    """Return `choices[text]`, ignoring letter case and treating spaces and hyphens as underscores.

    An unknown value raises `UserError`, whose message starts with `error_context`.
    """
    key = text if text in choices else re.sub(r"[\s-]+", "_", text.lower())
    if key not in choices:
        primary_names = {value: name for name, value in reversed(list(choices.items()))}.values()
        expected = " or ".join(name or "empty" for name in choices if name in primary_names)
        raise UserError(f"{error_context} is {text!r}; it must be {expected}.")
    return choices[key]


def parse_fold_name(text: str) -> str:
    """Return the normalised fold name: `01` and `1.0` both become `1`."""
    return text and re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", strip_placeholder(text).lower())


def parse_seconds(text: str, error_context: str) -> float | None:
    """Parse `seconds`, `minutes:seconds` or `hours:minutes:seconds` to seconds. A placeholder gives None.

    An invalid or ambiguous time raises `UserError`, whose message starts with `error_context`.
    """
    if not strip_placeholder(text):
        return None
    if len(text) > _MAX_TIME_LENGTH:
        raise UserError(f"{error_context} has {len(text):,} characters; write seconds as a plain number, such as 12.5.")
    if _SECONDS.fullmatch(text):  # "1,500" does not match: it could be 1.5 s or 1500 s.
        return float(text.replace(",", "."))
    match = _TIMESTAMP.fullmatch(text)
    if not match:
        raise UserError(
            f"{error_context} is {text!r}; write seconds as a plain number, such as 12.5, or a time such as 1:23."
        )
    hours, minutes, seconds = int(match[1] or 0), int(match[2]), float(match[3].replace(",", "."))
    total_s = round(3600 * hours + 60 * minutes + seconds, 6)
    if hours >= 24 and not seconds:
        raise UserError(
            f"{error_context} is {text!r}, which is also a spreadsheet's format "
            f"for {hours} minutes and {minutes} seconds. "
            f"Write it in seconds: {60 * hours + minutes} or {total_s:.0f}."
        )
    return total_s
