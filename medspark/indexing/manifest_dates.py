"""Order manifests whose paths differ only in a date."""

import re
from datetime import UTC, datetime

from medspark.core.location import Location

_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NUMBERS = {
    "sept": 9,
    **{spelling: number for number, name in enumerate(_MONTH_NAMES, start=1) for spelling in (name, name[:3])},
}
_MONTH_NAME = f"({'|'.join(sorted(_MONTH_NUMBERS, key=len, reverse=True))})"
_YEAR, _MONTH, _DAY = r"20\d\d", rf"(0?[1-9]|1[0-2]|{_MONTH_NAME})", r"([0-2]?\d|3[01])"
_TIME = r"([T_ -]?\d\d[-_:.]?\d\d([-_:.]?\d\d)?Z?)?"
_PACKED_MONTH_DAY = r"(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"  # MMDD
_SEPARATOR = r"[-_., ]{0,2}"  # May be empty beside a month name.
_ORDINAL_DAY = rf"{_DAY}(st|nd|rd|th)?"
_DATE = re.compile(
    r"(?ai)(?<!\d)("
    rf"year={_YEAR}/month=\d\d?(/day=\d\d?)?"
    rf"|{_YEAR}([-_./]{_MONTH}[-_./]{_DAY}|{_PACKED_MONTH_DAY}| ?{_MONTH_NAME} ?{_DAY}){_TIME}"
    rf"|({_ORDINAL_DAY}{_SEPARATOR}{_MONTH_NAME}|{_MONTH_NAME}{_SEPARATOR}{_ORDINAL_DAY}){_SEPARATOR}{_YEAR}"
    rf"|({_DAY}[-_.]{_MONTH}|{_MONTH}[-_.]{_DAY})[-_.]{_YEAR}"
    rf"|{_YEAR}[-_.](W\d\d|{_MONTH})"
    rf"|(?<![a-z]){_MONTH_NAME}{_SEPARATOR}{_YEAR}"
    rf"|1[6-9]\d{{8}}|[23]\d{_PACKED_MONTH_DAY}"  # Unix time, or YYMMDD.
    r")(?!\d)"
)
_AMBIGUOUS_DATE = re.compile(r"(\d\d?)[-_.](\d\d?)[-_.](\d{4})")


def is_older_manifest_version(other: Location, manifest: Location) -> bool:
    """Return whether the two paths differ only in their dates, and the date of `other` is earlier.

    A numeric date with the year last, such as 01-02-2027, can be day-first or month-first. `other` must then be
    earlier in every order in which both dates are valid, since a wrong guess would prune the newer videos.
    Dates with dots are day-first whenever that is valid.
    """
    if _DATE.sub("*", str(other)) != _DATE.sub("*", str(manifest)):
        return False
    other_dates, dates = ([match[0].lower() for match in _DATE.finditer(str(path))] for path in (other, manifest))
    comparisons = []
    for is_day_first in (True, False):
        other_fields = [_parse_date(text, is_day_first=is_day_first) for text in other_dates]
        fields = [_parse_date(text, is_day_first=is_day_first) for text in dates]
        if all(other_fields) and all(fields):
            comparisons.append(other_fields < fields)
            if all("." in text for text in dates if _AMBIGUOUS_DATE.fullmatch(text)):
                break
    return bool(comparisons) and all(comparisons)


def _parse_date(text: str, *, is_day_first: bool) -> tuple[int, ...]:
    """Return the year, month, day and time fields of a `_DATE` match, or () if it is invalid in that order."""
    if match := _AMBIGUOUS_DATE.fullmatch(text):
        first, second, year = map(int, match.groups())
        month, day = (second, first) if is_day_first else (first, second)
        return (year, month, day) if month <= 12 else ()
    if text.isdecimal() and text.startswith("1"):
        return datetime.fromtimestamp(int(text), UTC).timetuple()[:6]
    if text.isdecimal() and len(text) == 6:
        text = f"20{text}"
    # The year is the first four digits, unless the date starts with its day or month.
    year_match = re.match(r"(?:year=)?(20\d\d)", text) or re.search(r"(20\d\d)$", text)
    assert year_match is not None
    remainder = text[: year_match.start()] + text[year_match.end() :]
    months = [_MONTH_NUMBERS[name] for name in re.findall(_MONTH_NAME, remainder)]
    return int(year_match[1]), *months, *map(int, re.findall(r"\d\d?", remainder))
