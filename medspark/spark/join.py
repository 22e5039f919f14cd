"""Join large, narrow tables on their `id` column, by hash partitioning."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from medspark.spark.cluster import Cluster
from medspark.spark.task_errors import translate_spark_errors, wrap_partition_task

Reader = Callable[[], Iterable[pa.Table]]

_MAX_BUCKETS = 64
_SHUFFLE_BATCH_ROWS = 100_000


def join_by_id[T](
    cluster: Cluster,
    sides: Sequence[tuple[pa.Schema, Sequence[Reader]]],
    compare: Callable[[list[pa.Table], int], T],
) -> list[T]:
    """Partition each side's rows into buckets by `id`, and return the result of `compare` for each bucket.

    Each of `sides` is a schema and the functions that read its rows. `compare` runs on the executors, and receives one
    table per side and the bucket count. Rows are shuffled as Arrow tables, so the JVM handles one record per many
    thousand rows.
    """
    bucket_count = min(cluster.slot_count, _MAX_BUCKETS)
    schemas = [schema for schema, _ in sides]
    readers = [(side, reader) for side, (_, side_readers) in enumerate(sides) for reader in side_readers]

    def split_partition(task_readers: Iterable[tuple[int, Reader]]) -> Iterator[tuple[int, tuple[int, pa.Table]]]:
        buffers: list[list[pa.Table]] = [[] for _ in schemas]
        buffered_row_count = 0
        for side, reader in task_readers:
            for table in reader():
                buffers[side].append(table)
                buffered_row_count += table.num_rows + 100  # An empty table also uses memory.
                if buffered_row_count >= _SHUFFLE_BATCH_ROWS:
                    yield from _split_into_buckets(buffers, bucket_count)
                    buffers, buffered_row_count = [[] for _ in schemas], 0
        yield from _split_into_buckets(buffers, bucket_count)

    def process_bucket(chunks: Iterable[tuple[int, tuple[int, pa.Table]]]) -> Iterator[T]:
        tables = [[schema.empty_table()] for schema in schemas]
        for _, (side, table) in chunks:
            tables[side].append(table)
        yield compare([pa.concat_tables(side).combine_chunks() for side in tables], bucket_count)

    with translate_spark_errors():
        chunks = cluster.parallelize_items(readers).mapPartitions(wrap_partition_task(split_partition))
        return (
            chunks.partitionBy(bucket_count, lambda bucket: bucket)
            .mapPartitions(wrap_partition_task(process_bucket))
            .collect()
        )


def hash_ids(table: pa.Table) -> np.ndarray:
    """Return the CRC-32 of each row's `id`, as int64 of shape (rows,)."""
    return np.fromiter(map(zlib.crc32, table["id"].cast(pa.binary()).to_pylist()), np.int64, table.num_rows)


def _split_into_buckets(buffers: list[list[pa.Table]], bucket_count: int) -> Iterator[tuple[int, tuple[int, pa.Table]]]:
    """Yield (bucket index, (side index, rows)) for each side's buffered tables."""
    for side, tables in enumerate(buffers):
        if tables:
            table = pa.concat_tables(tables).combine_chunks()
            bucket_indices = hash_ids(table) % bucket_count
            for bucket in np.unique(bucket_indices):
                yield int(bucket), (side, table.take(np.flatnonzero(bucket_indices == bucket)))
