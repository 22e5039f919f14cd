"""The hit table that `search`, `detect` and `export` return: one row per video and event, or per occurrence."""

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from medspark.inputs.tables.reader import escape_formula

HIT_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "uri", "event"), pa.string()),
        **dict.fromkeys(("score", "start_s", "end_s"), pa.float64()),
        "detected": pa.bool_(),
        "model": pa.string(),
    }
)
DESCENDING_SCORE_ORDER = [("score", "descending"), ("id", "ascending"), ("start_s", "ascending")]

_MAX_BUFFERED_ROWS = 100_000
_CSV_CHUNK_ROWS = 10_000


def select_top_k(
    tables: Iterable[pa.Table], top: int, order: Sequence[tuple[str, str]] = DESCENDING_SCORE_ORDER
) -> pa.Table:
    """Return the first `top` rows by the sort keys `order`, in bounded memory. `tables` must not be empty."""
    buffered_tables: list[pa.Table] = []
    row_count = 0

    def reduce_buffer() -> pa.Table:
        hits = pa.concat_tables(buffered_tables)
        return hits.take(pc.select_k_unstable(hits, min(top, len(hits)), order)) if len(hits) else hits

    for table in tables:
        buffered_tables.append(table)
        row_count += len(table)
        if row_count > top + _MAX_BUFFERED_ROWS:
            buffered_tables, row_count = [reduce_buffer()], top
    return reduce_buffer()


def escape_formulas(hits: pa.Table) -> pa.Table:
    """Escape the ids and events that a spreadsheet would run as formulas."""
    for name in {"id", "event"}.intersection(hits.column_names):
        hits = hits.set_column(hits.schema.get_field_index(name), name, escape_formula(hits[name]))
    return hits


def iter_csv_chunks(hits: pa.Table) -> Iterator[bytes]:
    """Yield the hits as one CSV document with a header, a bounded number of rows at a time."""
    for offset in range(0, max(len(hits), 1), _CSV_CHUNK_ROWS):
        output, options = pa.BufferOutputStream(), pyarrow.csv.WriteOptions(include_header=offset == 0)
        pyarrow.csv.write_csv(escape_formulas(hits.slice(offset, _CSV_CHUNK_ROWS)), output, options)
        yield output.getvalue().to_pybytes()


def as_csv_bytes(hits: pa.Table) -> bytes:
    return b"".join(iter_csv_chunks(hits))
