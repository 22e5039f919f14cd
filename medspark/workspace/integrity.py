"""Detect corruption of a model's fits, and of its scores and occurrences tables."""

from typing import NamedTuple

from medspark.core.errors import DamagedFileError
from medspark.core.location import Location
from medspark.workspace.models import (
    ModelRecord,
    get_fit_path,
    load_model_by_role,
    open_scores_table,
    read_served_index_version,
)
from medspark.workspace.safetensors_io import load_state
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace


class TableCorruption(NamedTuple):
    message: str
    lost_files: list[DataFile] | None
    """The live data files that are missing or truncated. None if the log is corrupt, so that every row is lost."""


def verify_fits(workspace: Workspace, model: ModelRecord) -> None:
    """Raise `DamagedFileError` if one of the model's fits is missing, malformed or fails its checksum."""
    remedy = "Run `medspark train` with the same labels to fit it again, and then `medspark score`."
    for fit in model.fits.values():
        if not (file := get_fit_path(workspace, fit)).is_file():
            raise DamagedFileError(f"{file} is missing. {remedy}")
        try:
            load_state(file)
        except DamagedFileError as error:
            raise DamagedFileError(f"{error} {remedy}") from None


def verify_table(workspace: Workspace, model: ModelRecord, table: Table) -> None:
    """Raise `DamagedFileError` if the model's scores or occurrences `table` has lost rows."""
    remedy = f"Run `medspark score -w {workspace.root}`, which rebuilds the tables of the current model."
    if corruption := find_table_corruption(workspace, model, table):
        raise DamagedFileError(f"{corruption.message} {remedy}")
    if _read_scoring_state(table).get("rebuilding"):
        raise DamagedFileError(f"{table.location} was damaged, and its rebuild has not finished. {remedy}")


def find_table_corruption(workspace: Workspace, model: ModelRecord, table: Table) -> TableCorruption | None:
    """Compare the log of the model's result `table` with its directory listing, without reading a data file.

    Return None if they are consistent.
    """
    # The order of the reads matters: a concurrent `score` writes data files, then the log, then the scoring state.
    log_directory, minimum_version = table.location / "_delta_log", _get_minimum_version(workspace, model, table)
    try:
        snapshot = table.read_verified_snapshot()
    except DamagedFileError as error:
        return TableCorruption(str(error), lost_files=None)
    sizes = {file.name: file.size for file in table.list_directory_files()}
    if snapshot.version < minimum_version:
        return TableCorruption(f"{log_directory} is missing or has lost commits.", lost_files=None)
    if lost_files := [file for file in snapshot.files if sizes.get(file.name) != file.size]:
        return TableCorruption(f"{table.location / lost_files[0].name} is missing or truncated.", lost_files)
    return None


def record_rebuild_started(table: Table) -> None:
    """Mark the table as incomplete, so that readers reject it until `record_scoring_finished`."""
    _get_state_file(table).write_json({"rebuilding": True})


def record_scoring_finished(table: Table) -> None:
    """Record the table's version outside its log, so that a log that later loses commits is detected."""
    _get_state_file(table).write_json({"version": table.load_snapshot().version})


def _get_minimum_version(workspace: Workspace, model: ModelRecord, table: Table) -> int:
    """Return the version that the table is known to have reached, or -1 if it need not exist."""
    if state := _read_scoring_state(table):
        return int(state.get("version", -1))
    # No state file: an earlier release scored the table, or its directory is lost. Version 1 has the first rows.
    served_model = load_model_by_role(workspace, "served")
    if served_model is None or served_model.id != model.id:
        return -1
    # Format 1 recorded no index version, and had no occurrences table.
    return 1 if table == open_scores_table(workspace, model) or read_served_index_version(workspace) is not None else -1


def _read_scoring_state(table: Table) -> dict[str, int]:
    try:
        return dict(_get_state_file(table).read_json() or {})
    except ValueError:  # The next `score` rewrites a malformed state file.
        return {}


def _get_state_file(table: Table) -> Location:
    return table.location / "_scoring.json"
