"""Read user tables: CSV and other delimited text, Excel, Parquet and DataFrames."""

import csv
import io
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.dataframes import BATCH_ROWS, TableSource
from medspark.inputs.tables.excel import iter_sheet_rows

_SEPARATORS = ",;\t|"
_MAX_HEADER_LINES = 50
_FORMULA = r"'*(?:\s*[=+\-@]|[\t\r])"
_END_SENTINEL = "\uffff"  # Appended as a last line. If it is parsed into a cell, a quote was not closed.

Line = tuple[int, Sequence[str]]


def is_table(location: Location) -> bool:
    return location.name.lower().endswith((".csv", ".tsv", ".txt", ".xlsx", ".parquet"))


def read_table(
    location: Location,
    columns: Sequence[str],
    required_columns: Sequence[Collection[str]],
    row_groups: range | None = None,
) -> Iterator[pa.Table]:
    """Yield batches of `columns` as stripped strings, plus each row's 1-based `line`. Empty lines are omitted.

    Args:
        columns: Normalised column names. A missing value or column gives "".
        required_columns: Sets of alternative names. The header is the first line that has a name from every set, in any
            letter case.
        row_groups: The row groups to read from a Parquet file. The default is all.
    """
    with _translate_read_errors(location):
        if isinstance(location, TableSource):
            batches = _read_source_batches(location, columns, required_columns)
        elif _is_parquet(location):
            batches = _read_parquet_batches(location, columns, required_columns, row_groups)
        else:
            batches = _read_line_batches(location, _iter_lines(location, required_columns), columns, required_columns)
        for batch in batches:
            empty_column = pa.repeat("", len(batch["line"]))
            arrays = {column: _cast_to_text(batch.get(column, empty_column)) for column in columns}
            yield pa.table({**arrays, "line": batch["line"]})


def read_rows(
    location: Location, required: Sequence[str], optional: Sequence[str] = ()
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each row's position, for error messages, and its `required` and `optional` columns.

    Rows in which all `required` columns are empty are omitted.
    """
    for rows in read_table(location, (*required, *optional), [(name,) for name in required]):
        yield from ((f"{location}, line {row['line']}", row) for row in rows.to_pylist() if any(map(row.get, required)))


def read_header(location: Location, keys: Collection[str]) -> set[str]:
    """Return the normalised names of the header, or an empty set if none is found.

    In a text or Excel file, the header is the line with the most `keys` among the first `_MAX_HEADER_LINES` lines.
    """
    with _translate_read_errors(location):
        if isinstance(location, TableSource):
            return set(_normalise_header(location.header))
        if _is_parquet(location):
            return set(_normalise_header(pq.read_schema(location.path, filesystem=location.filesystem).names))
        lines = (
            cells for _, cells in islice(_iter_lines(location, [keys]), _MAX_HEADER_LINES) if _is_header(cells, [keys])
        )
        header = max(lines, key=lambda cells: (_count_keys(cells, [keys]), _count_columns(cells)), default=[])
        return set(_normalise_header(header)) - {""}


def escape_formula(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    return pc.replace_substring_regex(texts, f"^({_FORMULA})", r"'\1")


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` added."""
    return re.sub(f"^'(?={_FORMULA})", "", text)


@contextmanager
def _translate_read_errors(location: Location) -> Iterator[None]:
    if not location.is_file():
        raise UserError(f"{location}: no such file.")
    if location.name.lower().endswith((".xls", ".ods", ".numbers")):
        raise UserError(f"{location}: save it as .xlsx, or as CSV UTF-8.")
    try:
        yield
    except UnicodeDecodeError:
        raise UserError(f"{location} is not UTF-8 text: save it as CSV UTF-8, .xlsx or .parquet.") from None
    except (csv.Error, pa.ArrowInvalid, pa.ArrowNotImplementedError, zipfile.BadZipFile, OSError) as error:
        raise UserError(f"{location} cannot be read as a table: {error}") from None


def _is_parquet(location: Location) -> bool:
    return location.name.lower().endswith(".parquet")


def _is_workbook(location: Location) -> bool:
    return location.name.lower().endswith(".xlsx")


def _cast_to_text(values: pa.Array) -> pa.Array:
    if pa.types.is_duration(values.type):  # A cast would give the count in the type's unit, which is rarely seconds.
        values = pc.divide(values, pa.scalar(1, pa.duration("s")))
    return pc.utf8_trim_whitespace(pc.cast(values, pa.string())).fill_null("")


def _iter_lines(location: Location, required_columns: Sequence[Collection[str]]) -> Iterator[Line]:
    return iter_sheet_rows(location) if _is_workbook(location) else _iter_text_lines(location, required_columns)


def _normalise_header(header: Iterable[str]) -> list[str]:
    """Normalise a header for comparison: `Start (s)` becomes `start_s`."""
    return [re.sub(r"[\s(\[-]+", "_", cell.strip().rstrip(")]").lower()) for cell in header]


def _count_keys(cells: Iterable[str], required_columns: Sequence[Collection[str]]) -> int:
    return sum(any(name in alternatives for alternatives in required_columns) for name in set(_normalise_header(cells)))


def _count_columns(cells: Sequence[str]) -> int:
    return max((column_number for column_number, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _is_header(cells: Iterable[str], required_columns: Sequence[Collection[str]]) -> bool:
    names = set(_normalise_header(cells))
    return all(names.intersection(alternatives) for alternatives in required_columns)


def _find_column_indices(
    location: Location, header: Sequence[str], columns: Sequence[str], required_columns: Sequence[Collection[str]]
) -> dict[str, int]:
    if not _is_header(header, required_columns):
        expected_columns = ", and ".join(
            "a column " + " or ".join(f"'{name}'" for name in alternatives) for alternatives in required_columns
        )
        raise UserError(
            f"{location} needs a header with {expected_columns}; it starts with {', '.join(header)[:120]!r}."
        )
    names = _normalise_header(header)
    for column in columns:
        if names.count(column) > 1:
            raise UserError(f"{location} has two columns named '{column}': remove one.")
    return {column: names.index(column) for column in columns if column in names}


def resolve_column_names(
    location: Location, header: Sequence[str], columns: Sequence[str], required_columns: Sequence[Collection[str]]
) -> dict[str, str]:
    """Map each of the normalised `columns` that `header` has to its spelling in `header`.

    Raise `UserError`, naming `location`, if `header` does not satisfy `required_columns` (see `read_table`).
    """
    return {
        column: header[column_index]
        for column, column_index in _find_column_indices(location, header, columns, required_columns).items()
    }


def _read_source_batches(
    table: TableSource, columns: Sequence[str], required_columns: Sequence[Collection[str]]
) -> Iterator[dict[str, pa.Array]]:
    source_names, line = resolve_column_names(table, table.header, columns, required_columns), 1
    for batch in table.read_columns(list(source_names.values())):
        yield {
            **{column: batch[name] for column, name in source_names.items()},
            "line": pa.arange(line, line + len(batch)),
        }
        line += len(batch)


def _read_parquet_batches(
    location: Location, columns: Sequence[str], required_columns: Sequence[Collection[str]], row_groups: range | None
) -> Iterator[dict[str, pa.Array]]:
    with pq.ParquetFile(location.path, filesystem=location.filesystem) as file:
        source_names = resolve_column_names(location, file.schema_arrow.names, columns, required_columns)
        groups = row_groups or range(file.num_row_groups)
        line = 1 + sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
        for group in groups:
            for batch in file.iter_batches(BATCH_ROWS, [group], list(source_names.values()), use_threads=False):
                arrays = {column: batch[name] for column, name in source_names.items()}
                yield {**arrays, "line": pa.arange(line, line + len(batch))}
                line += len(batch)


def _iter_text_lines(location: Location, required_columns: Sequence[Collection[str]]) -> Iterator[Line]:
    with io.TextIOWrapper(location.open(), encoding="utf-8-sig", newline="") as text:
        first_lines = list(islice(iter(lambda: text.readline(1 << 20), ""), _MAX_HEADER_LINES))
        # Choose the separator that yields a header with the most known columns.
        candidates = [
            (_count_keys(cells, required_columns), -line_index, len(cells), -separator_index)
            for line_index, line in enumerate(first_lines)
            for separator_index, separator in enumerate(_SEPARATORS)
            if _is_header(
                cells := next(csv.reader([line], delimiter=separator, skipinitialspace=True)), required_columns
            )
        ]
        separator = _SEPARATORS[-max(candidates)[-1]] if candidates else ","
        reader = csv.reader(chain(first_lines, text, [_END_SENTINEL]), delimiter=separator, skipinitialspace=True)
        line = 1
        for cells in reader:
            if cells and cells[-1].endswith(_END_SENTINEL):
                if cells != [_END_SENTINEL]:
                    raise UserError(f"{location}, line {line}: a quote is opened and not closed.")
                return
            yield line, cells
            line = reader.line_num + 1


def _read_line_batches(
    location: Location, lines: Iterator[Line], columns: Sequence[str], required_columns: Sequence[Collection[str]]
) -> Iterator[dict[str, pa.Array]]:
    first_lines = list(islice(lines, _MAX_HEADER_LINES))
    if not first_lines:
        raise UserError(f"{location} is empty.")
    header_index = next(
        (index for index, (_, cells) in enumerate(first_lines) if _is_header(cells, required_columns)), 0
    )
    header = first_lines[header_index][1]
    column_indices = _find_column_indices(location, header, columns, required_columns)
    rows: Iterator[Line] = chain(first_lines[header_index + 1 :], lines)
    if _is_workbook(location):  # Extra cells are notes in a workbook, but unquoted separators in text.
        rows = ((line_number, cells[: len(header)]) for line_number, cells in rows)
    for raw_batch in batched(rows, BATCH_ROWS, strict=False):
        batch = [(line_number, cells) for line_number, cells in raw_batch if cells != header and "".join(cells).strip()]
        for line_number, cells in batch:
            if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
                raise UserError(
                    f"{location}, line {line_number}: more cells than the header has. "
                    "Quote any cell that contains a separator."
                )
        arrays = {
            column: pa.array(
                [cells[column_index] if column_index < len(cells) else "" for _, cells in batch], pa.string()
            )
            for column, column_index in column_indices.items()
        }
        yield {**arrays, "line": pa.array([line_number for line_number, _ in batch], pa.int64())}
