"""Read and create the caller's Spark DataFrames. Rows move between executors and files, never through the driver.

Rows are transferred as Python values, because PySpark's Arrow functions require pandas.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from medspark.core.location import Location
from medspark.inputs.dataframes import SparkDataFrame, iter_record_batches, select_spark_columns
from medspark.spark.cluster import Cluster
from medspark.spark.session import check_not_spark_connect
from medspark.spark.task_errors import translate_spark_errors, wrap_partition_task
from medspark.workspace.spill import write_spill_file

_SQL_TYPES = {pa.string(): "string", pa.float64(): "double", pa.bool_(): "boolean"}
_BATCH_ROWS = 10_000


@dataclass(frozen=True)
class SourceExecutors:
    """Implements `inputs.sources.source.Executors` on a Spark cluster."""

    cluster: Cluster

    def call_on_executor[T](self, function: Callable[[], T]) -> T:
        return self.cluster.map_items(lambda _: function(), [None])[0]

    def spill_columns(self, frame: SparkDataFrame, names: Sequence[str]) -> list[Location]:
        """Write the columns `names` of `frame` to the scratch directory from the executors, and return the files."""
        scratch_directory = self.cluster.scratch

        def write_partition(rows: Iterable[Sequence[Any]]) -> Iterator[Location]:
            return (write_spill_file(scratch_directory, pa.table(batch)) for batch in iter_record_batches(rows, names))

        with translate_spark_errors():
            return select_spark_columns(frame, names).rdd.mapPartitions(wrap_partition_task(write_partition)).collect()


def create_dataframe[T](
    spark: SparkSession, items: Sequence[T], read: Callable[[T], Iterable[pa.Table]], schema: pa.Schema
) -> DataFrame:
    """Return a lazy DataFrame with the columns of `schema`, from the tables that `read(item)` yields on executors."""

    def iter_column_lists(item: T) -> Iterator[list[list[Any]]]:
        for table in read(item):
            for batch in table.select(schema.names).to_batches(_BATCH_ROWS):
                yield [column.to_pylist() for column in batch.columns]

    check_not_spark_connect()
    context = spark.sparkContext
    task_count = max(1, min(len(items), 4 * context.defaultParallelism))
    batch_schema = ", ".join(f"`{field.name}` array<{_SQL_TYPES[field.type]}>" for field in schema)
    # Python emits one record per batch and the JVM expands it to rows, which avoids per-row work in Python.
    batches = spark.createDataFrame(
        context.parallelize(items, task_count).flatMap(iter_column_lists), batch_schema, verifySchema=False
    )
    return batches.selectExpr(f"inline(arrays_zip({', '.join(f'`{name}`' for name in schema.names)}))")
