"""Read the first sheet of an Excel workbook as its displayed text."""

import re
from collections.abc import Iterator
from datetime import time, timedelta
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

from medspark.core.errors import UserError
from medspark.core.location import Location

_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


class _MergedRange(NamedTuple):
    """A vertical range of merged cells. `column` is 0-based, and `last_row` is 1-based."""

    column: int
    last_row: int


def iter_sheet_rows(location: Location) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the cells of each non-empty row. A merged cell's text is repeated in each row."""
    import openpyxl

    with location.open() as file:
        try:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            yield from _iter_rows(sheet)
        except KeyError, IndexError, ParseError:
            raise UserError(f"{location} is not an Excel workbook, or is damaged: save it again as .xlsx.") from None


def _iter_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    # The declared dimensions may be too small, which truncates rows, or huge, which pads every row.
    sheet.reset_dimensions()
    ranges_by_first_row = _read_merged_ranges(sheet)
    active_ranges: dict[_MergedRange, str] = {}
    for row_number, row in enumerate(sheet.iter_rows(), start=1):
        if not row and row_number not in ranges_by_first_row:
            continue
        cells = [_format_cell(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        active_ranges = {
            merged_range: text for merged_range, text in active_ranges.items() if merged_range.last_row >= row_number
        }
        active_ranges.update(
            (merged_range, "".join(cells[merged_range.column : merged_range.column + 1]))
            for merged_range in ranges_by_first_row.get(row_number, ())
        )
        if cells:
            for merged_range, text in active_ranges.items():
                cells += [""] * (merged_range.column + 1 - len(cells))
                cells[merged_range.column] = text
            yield row_number, cells


def _read_merged_ranges(sheet: Any) -> dict[int, list[_MergedRange]]:
    """Return the merged ranges by first row, from the sheet's XML: openpyxl omits them in read-only mode."""
    from openpyxl.worksheet.cell_range import CellRange

    ranges_by_first_row: dict[int, list[_MergedRange]] = {}
    with sheet._get_source() as xml:
        for reference in _MERGED_RANGE.findall(xml.read()):
            cell_range = CellRange(reference.decode())
            ranges_by_first_row.setdefault(cell_range.min_row, []).append(
                _MergedRange(column=cell_range.min_col - 1, last_row=cell_range.max_row)
            )
    return ranges_by_first_row


def _format_cell(cell: Any) -> str:
    """Return the cell's displayed text. An integer keeps the leading zeros of its number format."""
    value = cell.value
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, time):
        value = timedelta(hours=value.hour, minutes=value.minute, seconds=value.second, microseconds=value.microsecond)
    if isinstance(value, timedelta):
        return _format_duration(value, shows_seconds="s" in cell.number_format.lower())
    return "" if value is None else str(value)


def _format_duration(value: timedelta, *, shows_seconds: bool) -> str:
    """Format a duration as Excel displays it: a typed `1:23` is stored as 83 minutes, but must parse as in a CSV."""
    minutes, seconds = divmod(value.total_seconds(), 60)
    text = f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
    return f"{text}:{seconds:06.3f}".removesuffix(".000") if shows_seconds or seconds else text
