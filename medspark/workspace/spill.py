"""Spill files: rows that a task writes to the scratch directory for other tasks, bypassing the driver."""

import uuid

import pyarrow as pa
import pyarrow.parquet as pq

from medspark.core.location import Location


def write_spill_file(directory: Location, rows: pa.Table) -> Location:
    file = directory / f"{uuid.uuid4().hex}.parquet"
    with file.open_writer() as output:
        pq.write_table(rows, output)
    return file


def read_spill_files(*files: Location) -> pa.Table:
    return pa.concat_tables(pq.ParquetFile(pa.BufferReader(file.read())).read(use_threads=False) for file in files)
