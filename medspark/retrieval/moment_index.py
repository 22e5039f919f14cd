"""Read the moment index in a single process, one row group at a time."""

import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from medspark.core.arrays import Array
from medspark.core.errors import DamagedFileError, UserError
from medspark.features.context.projection import Projection
from medspark.features.moments.vectors import QUANTISATION_SCALE, VECTOR_DIM
from medspark.workspace.moments_table import load_projection, load_record, open_record_table
from medspark.workspace.statistics import compute_index_totals
from medspark.workspace.table import REBUILD_HINT, DataFile, Table
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

Row = dict[str, Any]

_MAX_THREADS = 8


@dataclass(frozen=True, kw_only=True)
class MomentIndex:
    """A snapshot of the moment index, with the encoder and the projection that it was built with."""

    table: Table
    files: tuple[DataFile, ...]
    encoder: str | None
    projection: Projection

    def iter_rows(
        self, ids: Collection[str], columns: Sequence[str], files: Collection[DataFile] | None = None
    ) -> Iterator[Row]:
        """Yield `id` and `columns` for each video in `ids`. Only `files` are read, by default all data files."""
        files = self.files if files is None else list(files)
        row_masks = (
            map_files_in_threads(self.table, files, partial(self.table.build_id_mask, ids=list(ids))) if ids else ()
        )
        for file, row_mask in zip(files, row_masks, strict=False):
            if row_mask.true_count:
                for rows in self.table.read(file, ["id", *columns], row_mask):
                    yield from (rows.slice(row_index, 1).to_pylist()[0] for row_index in range(len(rows)))

    @property
    def sample(self) -> Array:
        """The unit vectors (windows, 64) of a random sample of the collection."""
        return _load_sample(self.table, self.files)


def map_files_in_threads[T](table: Table, files: Sequence[DataFile], read_file: Callable[[DataFile], T]) -> Iterator[T]:
    """Yield `read_file(file)` for each of `files` in order, from a thread pool sized for the storage of `table`."""
    with ThreadPoolExecutor(
        min(os.cpu_count() or 1, _MAX_THREADS) if table.location.is_local else _MAX_THREADS
    ) as pool:
        yield from pool.map(read_file, files)


def flatten_binary_column(column: pa.Array, value_type: type) -> tuple[Array, Array]:
    """Return a zero-copy view of all bytes of `column` as `value_type`, and the byte offset of each row (rows,)."""
    _, offsets, values = column.buffers()
    boundaries = np.frombuffer(offsets, np.int32)[column.offset : column.offset + len(column) + 1]
    return np.frombuffer(values or b"", value_type)[boundaries[0] : boundaries[-1]], boundaries[:-1] - boundaries[0]


def decode_unit_vectors(quantised_vectors: bytes | Array) -> Array:
    """Dequantise int8 vectors to float32 (windows, 64)."""
    return np.frombuffer(quantised_vectors, np.int8).reshape(-1, VECTOR_DIM) / np.float32(QUANTISATION_SCALE)


@lru_cache(maxsize=1)
def _load_sample(table: Table, files: tuple[DataFile, ...]) -> Array:
    chunks = chain.from_iterable(
        map_files_in_threads(table, files, lambda file: table.read_columns(file, ["sample"])[0].chunks)
    )
    return decode_unit_vectors(b"".join(flatten_binary_column(chunk, np.int8)[0].data for chunk in chunks))


def open_moments(workspace: Workspace) -> MomentIndex:
    """Return the current moment index. Raise `UserError` if it is missing or outdated.

    Raise `DamagedFileError` if it has fewer rows than its record declares.
    """
    # A concurrent run removes rows from the index first, so the index is read last.
    record = load_record(workspace, "current")
    moments_snapshot = open_record_table(workspace, record).load_snapshot() if record else None
    index_snapshot = workspace.index.load_snapshot()
    remedy = f"`medspark index SOURCE -w {workspace.root}` stores them, and decodes nothing again"
    if record is not None and moments_snapshot is not None:
        if not record.has_current_features:
            raise UserError(f"The moments were computed with features of version {record.features_version}: {remedy}.")
        table = open_record_table(workspace, record)
        expected_row_count = 1 if record.row_count is None else record.row_count
        if moments_snapshot.row_count < (
            expected_row_count if index_snapshot.version == record.index_version else min(1, expected_row_count)
        ):
            raise DamagedFileError(
                f"{table.location} has lost rows: it has {moments_snapshot.row_count:,}. {REBUILD_HINT}"
            )
        if index_snapshot.last_insert_version > record.index_version:
            log.warning("Some new or changed videos have no moments yet: %s.", remedy)
        files = tuple(moments_snapshot.files)
        return MomentIndex(table=table, files=files, encoder=record.encoder, projection=load_projection(table))
    if compute_index_totals(workspace, index_snapshot)["hours"]:
        raise UserError(
            f"{workspace.root} has no moment index. Run `medspark index SOURCE -w {workspace.root}` once: "
            "it builds the moment index from the stored features, and decodes nothing again."
        )
    raise UserError(f"{workspace.root} has no videos with sound yet: `medspark index SOURCE -w WORKSPACE` adds some.")
