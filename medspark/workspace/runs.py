"""Run records, which schedulers and concurrent runs read."""

import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, TypedDict

from medspark.core.credentials import redact_credentials
from medspark.core.errors import UserError
from medspark.workspace.workspace import Workspace

HEARTBEAT_INTERVAL_S = 60
"""An active run rewrites its record at this interval, so an older record with status `running` is of a killed run."""

RUN_ID_PATTERN = r"\d{8}T\d{6}Z-[0-9a-f]{6}"

_MESSAGE_KEYS = ("error", "reason", "notes")


class RunRecord(TypedDict):
    """The keys that every file in `runs/` starts with. The keys of the command's result follow them."""

    command: str
    status: str
    """`running`, `ok` or `failed`."""
    error: str | None
    started: str
    updated: str
    """ISO 8601, as is `started`."""
    seconds: float


def _redact_messages(value: Any, *, is_message: bool = False) -> Any:
    """Return a copy of a JSON value without credentials in its messages. Ids, URIs and event names are unchanged."""
    if isinstance(value, dict):
        return {key: _redact_messages(item, is_message=key in _MESSAGE_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_messages(item, is_message=is_message) for item in value]
    return redact_credentials(value) if is_message and isinstance(value, str) else value


def redact_stored_runs(workspace: Workspace) -> None:
    """Rewrite the records that hold credentials. Releases up to 0.2.0 stored error messages verbatim."""
    directory = workspace.get_directory("runs")
    for info in directory.list_directory():
        if re.fullmatch(rf"({RUN_ID_PATTERN}|latest-.+)\.json", info.base_name):
            record = (directory / info.base_name).read_json()
            if (redacted_record := _redact_messages(record)) != record:
                (directory / info.base_name).write_json(redacted_record)


def save_run(workspace: Workspace, record: dict[str, Any]) -> None:
    """Write the redacted `record` to `runs/<id>.json` and `runs/latest-<command>.json`."""
    for name in (record["run"], f"latest-{record['command']}"):
        (workspace.get_directory("runs") / f"{name}.json").write_json(_redact_messages(record))


def load_run(workspace: Workspace, run_id: str) -> dict[str, Any]:
    record: dict[str, Any] | None = (
        (workspace.get_directory("runs") / f"{run_id}.json").read_json()
        if re.fullmatch(RUN_ID_PATTERN, run_id)
        else None
    )
    if record is None:
        raise UserError(
            f"Run {run_id!r} does not exist. Run ids are the file names in {workspace.get_directory('runs')}."
        )
    return _redact_messages(record)


def iter_runs(workspace: Workspace, *, since: datetime | None = None) -> Iterator[dict[str, Any]]:
    """Yield the run records, or with `since` those that were last written after that time."""
    for info in workspace.get_directory("runs").list_directory():
        if (match := re.fullmatch(rf"({RUN_ID_PATTERN})\.json", info.base_name)) and (
            since is None or info.mtime > since
        ):
            yield load_run(workspace, match[1])


def list_latest_start_times(workspace: Workspace, commands: Collection[str], run_count: int) -> list[datetime]:
    """Return the start times of the last `run_count` runs of `commands`, newest first."""
    names = (info.base_name.removesuffix(".json") for info in workspace.get_directory("runs").list_directory())
    run_ids = sorted((name for name in names if re.fullmatch(RUN_ID_PATTERN, name)), reverse=True)
    records = (load_run(workspace, run_id) for run_id in run_ids)
    start_times = (datetime.fromisoformat(record["started"]) for record in records if record["command"] in commands)
    return list(islice(start_times, run_count))


def list_active_runs(workspace: Workspace) -> dict[str, datetime]:
    """Return the start time of each active run, by id. A run without a heartbeat for 30 minutes is not active."""
    records = iter_runs(workspace, since=datetime.now(UTC) - timedelta(seconds=30 * HEARTBEAT_INTERVAL_S))
    return {run["run"]: datetime.fromisoformat(run["started"]) for run in records if run["status"] == "running"}
