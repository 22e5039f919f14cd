"""`DerivedTable`: the extension point for tables that have one row per indexed video with audio.

`status` imports the subclasses, so their modules import pyspark and the decoder only inside methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import pyarrow as pa

from medspark.core.location import Location
from medspark.workspace.table import DataFile, Snapshot, Table
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    from medspark.engine.incremental import CompletedUpdate
    from medspark.engine.run import RunContext
    from medspark.spark.cluster import Cluster

KEY_COLUMNS = ("id", "uri", "revision")
"""A derived row belongs to the index row that has the same values in these columns."""

_VERSION_FILE = "_version.json"
"""The `DerivedTable.version` of a table's rows. A table without this file has version 1."""


class RowFailure(NamedTuple):
    """A video whose row could not be computed. The next update retries it."""

    message: str


@dataclass(frozen=True, kw_only=True)
class TableUpdate:
    index_snapshot: Snapshot
    """The snapshot of the index that the table now matches."""
    written_count: int
    """The number of rows that were written."""


@dataclass(frozen=True, kw_only=True)
class DerivedTable(ABC):
    """The class describes a table type. An instance computes the rows of one table, and is sent to executors."""

    name: ClassVar[str]
    """The workspace directory that contains the tables of this type, one per subdirectory."""
    version: ClassVar[int] = 1
    """Increment it when `compute_rows` gives different rows. The next update then recomputes every row."""
    progress_title: ClassVar[str]
    count_key: ClassVar[str | None] = None
    """The key under which `index` reports the rows written, and `status` the rows of `get_current_table`."""

    workspace: Workspace

    @property
    @abstractmethod
    def tables(self) -> Sequence[Table]:
        """The stored tables that one pass of `compute_rows` fills, in commit order. Usually there is one."""

    @property
    def schema(self) -> pa.Schema:
        """The columns of all `tables`. They include `KEY_COLUMNS`."""
        return pa.unify_schemas([table.schema for table in self.tables])

    @abstractmethod
    def compute_rows(self, file: DataFile, mask: pa.Array, started: datetime) -> Iterator[pa.Table | RowFailure]:
        """Yield batches with `schema` for some videos of the index. Runs on an executor.

        Args:
            file: A data file of the index.
            mask: bool (file.row_count,), true for the videos to compute.
            started: The start of this batch of tasks, by the driver's clock.
        """

    def prepare_executors(self, cluster: Cluster) -> None:  # noqa: B027
        """Run before the first task of an update that has rows to compute, for example to check a model."""

    def update_rows(
        self, cluster: Cluster, indexed: Snapshot | None, *, task_videos: int, wave_tasks: int
    ) -> CompletedUpdate:
        """Remove stale rows and compute missing ones. See `update_derived_table`."""
        from medspark.engine.incremental import update_derived_table

        return update_derived_table(cluster, self, indexed, task_videos=task_videos, wave_tasks=wave_tasks)

    @classmethod
    def has_current_version(cls, table: Table) -> bool:
        """Return whether the rows of `table` were computed by `version`. A malformed version file gives False."""
        try:
            return bool(((table.location / _VERSION_FILE).read_json() or {"version": 1}) == {"version": cls.version})
        except ValueError:
            return False

    @classmethod
    def record_version(cls, table: Table) -> None:
        """Record that `table` has no rows of another `version`."""
        (table.location / _VERSION_FILE).write_json({"version": cls.version})

    @classmethod
    @abstractmethod
    def list_tables(cls, workspace: Workspace) -> list[Table]:
        """Return the stored tables of this type. Prune, move, `delete-videos` and `compact` apply to them."""

    @classmethod
    def list_directories(cls, workspace: Workspace) -> list[Location]:
        """Return the parent directories of the tables of this type."""
        return [workspace.root / cls.name]

    @classmethod
    def get_current_table(cls, workspace: Workspace) -> Table | None:
        """Return the table whose rows `status` counts, or None if the workspace's settings need none."""
        return next(iter(cls.list_tables(workspace)), None)

    @classmethod
    def repair_before_index(cls, run: RunContext) -> None:
        """Remove corrupt data, so that `update_after_index` computes it again."""
        from medspark.engine.repair import repair_table

        for table in cls.list_tables(run.workspace):
            repair_table(run.cluster, table)

    @classmethod
    @abstractmethod
    def update_after_index(cls, run: RunContext, upstream: Mapping[str, TableUpdate]) -> TableUpdate | None:
        """Update the table at the end of `index`, or return None if there is nothing to do.

        `upstream` has, by `name`, the updates of the table types that precede this one in the registry.
        """

    @classmethod
    def find_damaged_tables(cls, workspace: Workspace) -> dict[Table, str]:
        """Return the tables that `compact` must skip, each with a message that describes its corruption."""
        return {}

    @classmethod
    def list_replaced_tables(cls, workspace: Workspace, cutoff: datetime) -> list[Location]:
        """Return the directories of the tables that were replaced before `cutoff`, for `compact` to delete."""
        return []
