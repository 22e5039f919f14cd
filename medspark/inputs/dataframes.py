"""Tables that are not a single file: Spark DataFrames, pandas and Arrow tables, and directories of Parquet files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any, Protocol, TypeGuard
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.sources.directory_listing import NOT_MEDIA, walk_files

BATCH_ROWS = 65_536


class SparkDataFrame(Protocol):
    """Structural type of a PySpark DataFrame, since only `medspark.spark` imports PySpark."""

    @property
    def sparkSession(self) -> Any: ...  # noqa: N802


class ArrowStream(Protocol):
    """A table of pyarrow, pandas, Polars, or any other library that exports Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


TableLike = SparkDataFrame | ArrowStream


@dataclass(frozen=True, eq=False, kw_only=True)
class TableSource(Location):
    """A table that `tables.reader` accepts wherever it accepts the `Location` of a file."""

    display_name: str
    base_directory: Location
    """The directory against which the table's relative paths are resolved."""
    header: Sequence[str]
    read_columns: Callable[[list[str]], Iterable[pa.RecordBatch]]

    @property
    def parent(self) -> Location:
        return self.base_directory

    def __str__(self) -> str:
        return self.display_name

    def is_file(self) -> bool:
        return True

    def is_directory(self) -> bool:
        return False


def is_spark_dataframe(value: object) -> TypeGuard[SparkDataFrame]:
    return hasattr(type(value), "sparkSession")


def is_table_like(value: object) -> TypeGuard[TableLike]:
    return any(hasattr(type(value), name) for name in ("sparkSession", "iloc", "__arrow_c_stream__"))


def wrap_table(table: Any, display_name: str) -> TableSource:
    """Wrap a `TableLike` as a `TableSource`, which error messages call `display_name`.

    Only the requested columns are converted to Arrow, so the other columns may have any type.
    """
    if is_spark_dataframe(table):
        header, read_batches = table.columns, _read_spark_batches  # type: ignore[attr-defined]
    elif hasattr(table, "to_spark"):
        raise UserError(f"{display_name} is a pandas-on-Spark DataFrame: pass the result of its `to_spark()`.")
    elif hasattr(table, "iloc"):
        table = table.to_frame() if table.ndim == 1 else table
        index_names = [name for name in table.index.names if name is not None and name not in table.columns]
        table = (table.reset_index(index_names) if index_names else table).rename(columns=str)
        header, read_batches = list(table.columns), _read_pandas_batches
    else:
        table = pa.table(table)
        header, read_batches = table.column_names, _read_arrow_batches
    return TableSource(
        "memory",
        "table",
        display_name=display_name,
        base_directory=Location.parse("."),
        header=header,
        read_columns=partial(read_batches, table),
    )


def _read_arrow_batches(table: pa.Table, column_names: list[str]) -> Iterable[pa.RecordBatch]:
    return table.select(column_names).to_batches(BATCH_ROWS)


def _read_pandas_batches(table: Any, column_names: list[str]) -> Iterable[pa.RecordBatch]:
    # A column of dtype object may contain `Path` objects, or a mix of strings and numbers.
    string_dtypes = {name: "string" for name in column_names if table[name].dtype == object}
    return pa.Table.from_pandas(table[column_names].astype(string_dtypes), preserve_index=False).to_batches(BATCH_ROWS)


def _read_spark_batches(table: Any, column_names: list[str]) -> Iterable[pa.RecordBatch]:
    return iter_record_batches(
        select_spark_columns(table, column_names).toLocalIterator(prefetchPartitions=True), column_names
    )


def select_spark_columns(frame: Any, column_names: Sequence[str]) -> Any:
    """Select `column_names`, casting timestamps to epoch seconds so that they do not depend on the time zone."""
    types = dict(frame.dtypes)
    columns = {name: frame["`" + name.replace("`", "``") + "`"] for name in column_names}
    return frame.select(
        [column.cast("long") if types[name] == "timestamp" else column for name, column in columns.items()]
    )


def iter_record_batches(rows: Iterable[Sequence[Any]], column_names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Convert rows to Arrow record batches of at most `BATCH_ROWS` rows."""
    for batch in batched(rows, BATCH_ROWS, strict=False):
        yield pa.record_batch([pa.array(column) for column in zip(*batch, strict=True)], list(column_names))


def list_parquet_files(directory: Location, excluded_directory: Location | None = None) -> list[Location]:
    """Return the sorted data files of a Parquet dataset in Spark's layout, or [] for any other directory.

    Raise `UserError` for an incomplete dataset or a Delta table. `excluded_directory` is not listed.
    """
    # Without paginated listing, detecting a non-dataset must not require listing a million videos.
    if not (
        directory.has_paginated_listing or directory.name.endswith(".parquet") or (directory / "_SUCCESS").is_file()
    ):
        return []
    files, hidden_roots = [], set()
    for entry in walk_files(directory, excluded_directory):
        relative_path = entry.location.path[len(directory.path) :]
        if not re.search(
            rf"{NOT_MEDIA}|/_(started|committed)_\w+$|/_(common_)?metadata$|/_last_checkpoint$", relative_path
        ):
            return []
        if hidden_names := re.findall(r"/([_.][^/=]*)(?=/|$)", relative_path):
            hidden_roots.add(hidden_names[0])
        elif relative_path.lower().endswith(".parquet"):
            files.append(entry.location)
    if "_temporary" in hidden_roots:
        raise UserError(f"{directory} is still being written, or its job failed: it has a _temporary directory.")
    if "_delta_log" in hidden_roots:
        raise UserError(f"{directory} is a Delta table, whose files include deleted rows: pass it as a DataFrame.")
    return sorted(files)


def wrap_parquet_directory(directory: Location, files: Sequence[Location]) -> TableSource:
    """Wrap Parquet `files` as one table. A Hive partition directory such as `split=test` adds a column."""

    def read_batches(column_names: list[str]) -> Iterator[pa.RecordBatch]:
        for file in files:
            partition_values = _parse_partition_values(directory, file)
            with pq.ParquetFile(file.path, filesystem=file.filesystem) as parquet_file:
                for batch in parquet_file.iter_batches(BATCH_ROWS, columns=column_names, use_threads=False):
                    columns = dict(zip(batch.column_names, batch.columns, strict=True))
                    yield pa.record_batch(
                        {
                            name: columns.get(name) or pa.repeat(partition_values.get(name, ""), len(batch))
                            for name in column_names
                        }
                    )

    header = [
        *pq.read_schema(files[0].path, filesystem=directory.filesystem).names,
        *_parse_partition_values(directory, files[0]),
    ]
    return TableSource(
        directory.scheme,
        directory.path,
        directory.host,
        display_name=str(directory),
        base_directory=directory.parent,
        header=list(dict.fromkeys(header)),
        read_columns=read_batches,
    )


def _parse_partition_values(directory: Location, file: Location) -> dict[str, str]:
    pairs = re.findall(r"/([^/=]+)=([^/]*)", os.path.dirname(file.path[len(directory.path) :]))
    return {name: unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}
