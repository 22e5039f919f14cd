"""Storage of the moment index: one table per projection in `moments/`, and a record of the one that searches use."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from medspark.core.errors import DamagedFileError
from medspark.core.hashing import compute_arrays_digest
from medspark.core.location import Location
from medspark.core.records import dump_record, parse_record
from medspark.features import context
from medspark.features.context.projection import Projection
from medspark.workspace.safetensors_io import load_state, save_state
from medspark.workspace.table import REBUILD_HINT, Table
from medspark.workspace.workspace import Workspace

SCHEMA = pa.schema(
    {
        **dict.fromkeys(("id", "uri", "revision"), pa.string()),
        "duration_s": pa.float64(),
        **dict.fromkeys(("vectors", "levels", "fingerprint", "sample", "class_peaks", "class_timelines"), pa.binary()),
    }
)
"""`sample` contains the vectors that belong to a random sample of the collection. The classes are the encoder's."""

Role = Literal["current", "next"]
"""`current` is the table that searches use. `next` is still being written, and an interrupted run resumes it."""
ROLES: tuple[Role, ...] = ("current", "next")

_PROJECTION_FILE = "_projection.safetensors"
# Decompressing these columns would take longer than the search.
_UNCOMPRESSED_COLUMNS = ("vectors", "fingerprint", "class_peaks", "class_timelines")


@dataclass(frozen=True, kw_only=True)
class MomentsRecord:
    id: Annotated[str, Field(alias="id")]
    """The digest of the projection, and the name of its table's directory."""
    encoder: Annotated[str | None, Field(alias="encoder")]
    seconds: Annotated[float, Field(alias="seconds")]
    """The total audio duration of the collection when the projection was fitted."""
    index_version: Annotated[int, Field(alias="index_version")] = -1
    """The index version of the table's last completed update."""
    current_since: Annotated[str, Field(alias="current_since")] = ""
    row_count: Annotated[int | None, Field(alias="row_count")] = None
    """The row count at `index_version`, to detect a log that has lost commits. Earlier releases recorded none."""
    features_version: Annotated[int, Field(alias="features_version")] = 1
    """The version of the context features in the table. Earlier releases recorded none, and used version 1."""

    @property
    def has_current_features(self) -> bool:
        return self.features_version == context.VERSION


def open_moments_table(directory: Location) -> Table:
    return Table(directory, SCHEMA, uncompressed_columns=_UNCOMPRESSED_COLUMNS, rebuilt_by="index")


def open_record_table(workspace: Workspace, record: MomentsRecord) -> Table:
    return open_moments_table(workspace.get_directory("moments") / record.id)


def list_moments_tables(workspace: Workspace) -> list[Table]:
    """Return the `current` and `next` tables that exist."""
    records = filter(None, (load_record(workspace, role) for role in ROLES))
    return list(dict.fromkeys(open_record_table(workspace, record) for record in records))


def list_replaced_directories(workspace: Workspace, before: datetime) -> list[Location]:
    """Return the directories of the tables that the current one replaced before `before`."""
    directory, current = workspace.get_directory("moments"), load_record(workspace, "current")
    if current is None or datetime.fromisoformat(current.current_since) >= before:
        return []
    unused_names = {child.base_name for child in directory.list_directory() if not child.is_file}
    unused_names -= {table.location.name for table in list_moments_tables(workspace)}
    # A directory with a newer projection belongs to an active run.
    return [
        directory / name
        for name in sorted(unused_names)
        if ((directory / name / _PROJECTION_FILE).get_file_info().mtime or before) <= before
    ]


def load_record(workspace: Workspace, role: Role) -> MomentsRecord | None:
    """Return the record with `role`, or None. Raises `DamagedFileError` if it is malformed."""
    file = get_record_file(workspace, role)
    try:
        fields = file.read_json()
        return None if fields is None else parse_record(MomentsRecord, fields)
    except ValueError as error:
        raise DamagedFileError(f"{file} is damaged ({str(error).partition('\n')[0]}). {REBUILD_HINT}") from None


def get_record_file(workspace: Workspace, role: Role) -> Location:
    return workspace.get_directory("moments") / f"{role}.json"


def start_table(workspace: Workspace, projection: Projection, encoder: str | None, seconds: float) -> MomentsRecord:
    """Save `projection` in a new table directory, and write and return the `next` record.

    Args:
        workspace: The workspace to write to.
        projection: The fitted projection, whose digest names the table.
        encoder: The encoder whose embeddings it projects, or None.
        seconds: The total audio duration of the collection.
    """
    arrays = projection.to_arrays()
    if context.VERSION > 1:  # The digest names the table, and an equal projection must not reuse outdated rows.
        arrays["features_version"] = np.array(context.VERSION, np.int64)
    record = MomentsRecord(
        id=compute_arrays_digest(arrays), encoder=encoder, seconds=seconds, features_version=context.VERSION
    )
    save_state(open_record_table(workspace, record).location / _PROJECTION_FILE, arrays)
    get_record_file(workspace, "next").write_json(dump_record(record))
    return record


def set_current_record(workspace: Workspace, record: MomentsRecord, index_version: int) -> None:
    """Make `record` the current one, as of `index_version`, and delete the `next` record."""
    current_since = record.current_since or datetime.now(UTC).isoformat()
    row_count = open_record_table(workspace, record).load_snapshot().row_count
    get_record_file(workspace, "current").write_json(
        dump_record(replace(record, index_version=index_version, current_since=current_since, row_count=row_count))
    )
    get_record_file(workspace, "next").delete_recursively()


def read_projection(table: Table) -> Projection:
    """Read the table's projection, and verify it against its digest, which is the name of the table's directory."""
    file = table.location / _PROJECTION_FILE
    try:
        arrays, _ = load_state(file)
    except FileNotFoundError:
        raise DamagedFileError(f"{file} is missing. {REBUILD_HINT}") from None
    except DamagedFileError as error:
        raise DamagedFileError(f"{error} {REBUILD_HINT}") from None
    if compute_arrays_digest(arrays) != table.location.name:
        raise DamagedFileError(f"{file} is damaged: its content does not match its digest. {REBUILD_HINT}")
    return Projection.from_arrays(arrays)


load_projection = lru_cache(maxsize=2)(read_projection)
