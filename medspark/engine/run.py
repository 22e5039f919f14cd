"""The context of one invocation of a writing command: its settings, workspace, Spark cluster and run record."""

import logging
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import cast

from medspark.config import Options, Settings, load_settings
from medspark.core.credentials import redact_credentials, redact_errors
from medspark.core.errors import MedsparkError
from medspark.core.location import PathLike
from medspark.core.results import RunResult
from medspark.spark.cluster import Cluster
from medspark.spark.session import start_in_cluster_mode
from medspark.workspace.runs import HEARTBEAT_INTERVAL_S, RunRecord, list_active_runs, save_run
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)


class RunContext:
    def __init__(self, command: str, workspace: Workspace, settings: Settings) -> None:
        self._command, self._started = command, datetime.now(UTC)
        self.id = f"{self._started:%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"
        self.workspace, self.settings = workspace, settings
        self.cluster = Cluster(f"medspark {command}", workspace.get_directory("scratch") / self.id, settings.training)
        self.encoder = workspace.override_features(settings.features).encoder
        """The requested encoder, or the workspace's if none was requested."""
        self.notes: list[str] = []
        self._stage_seconds = dict.fromkeys(("index", "train", "score"), 0.0)
        self._result: Mapping[str, object] = {}

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        """Add the block's elapsed time to the total of `stage`: `index`, `train` or `score`."""
        start = time.monotonic()
        yield
        self._stage_seconds[stage] = round(self._stage_seconds[stage] + time.monotonic() - start, 2)

    def add_warnings(self, warnings: Iterable[str]) -> None:
        """Log each new warning immediately, with credentials redacted, and add it to the result's `notes`."""
        for warning in map(redact_credentials, warnings):
            if warning not in self.notes:
                self.notes.append(warning)
                log.warning("%s", warning)

    def check_exclusive(self) -> None:
        """Raise `MedsparkError` if another run is active in the workspace."""
        if other_ids := sorted(set(list_active_runs(self.workspace)) - {self.id}):
            raise MedsparkError(
                f"Run {other_ids[0]} is still active in this workspace, and `{self._command}` requires "
                "exclusive access. Retry when it has finished. A killed run is considered inactive after 30 minutes."
            )

    def record_result(self, result: Mapping[str, object]) -> RunResult:
        """Put `result` into the run's record, and return it with the run's id, times and notes.

        The return type cannot include `result`'s keys, so a caller with its own writes `{**record_result(x), **x}`.
        """
        self._result = result
        return self._build_result()

    def _build_result(self) -> RunResult:
        notes = {"notes": list(self.notes)} if self.notes else {}
        return cast(RunResult, {"run": self.id, **self._result, "stage_seconds": dict(self._stage_seconds), **notes})

    def save_record(self, status: str, error: str | None = None) -> None:
        now = datetime.now(UTC)
        record: RunRecord = {
            "command": self._command,
            "status": status,
            "error": error,
            "started": self._started.isoformat(),
            "updated": now.isoformat(),
            "seconds": round((now - self._started).total_seconds(), 1),
        }
        save_run(self.workspace, {**record, **self._build_result()})


@contextmanager
def start_run(command: str, workspace: PathLike, options: Options, *, create: bool = False) -> Iterator[RunContext]:
    """Yield a run context. Its records have the status `running` until the block exits.

    Args:
        command: The command's name. The records are `runs/<id>.json` and `runs/latest-<command>.json`.
        workspace: The workspace's path or URI.
        options: The caller's keyword options, from which the settings are loaded.
        create: Whether to create the workspace if it does not exist.
    """
    settings = load_settings(options)
    start_in_cluster_mode(f"medspark {command}")
    run = RunContext(command, Workspace.open(workspace, settings.features, create=create), settings)
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_S):
            with suppress(OSError):
                run.save_record("running")

    run.save_record("running")
    heartbeat = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat.start()
    try:
        try:
            with redact_errors():
                yield run
        finally:
            stop_event.set()
            heartbeat.join()
            run.cluster.close()
    except BaseException as error:
        reason = str(error) if isinstance(error, MedsparkError | OSError) else type(error).__name__
        with suppress(OSError):  # The storage itself may have failed.
            run.save_record("failed", reason)
        raise
    run.save_record("ok")
