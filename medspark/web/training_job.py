"""Run `medspark train` and `medspark score` as subprocesses, so that the server itself starts no JVM."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Literal, TypedDict

from medspark.config import Options, flatten_settings
from medspark.core.errors import UserError
from medspark.inputs.labels.label import normalise_name
from medspark.workspace.workspace import Workspace

_MAX_LOG_LINES = 200
_SPARK_SUBMIT_PREFIX = "spark-submit --master spark://HOST:7077"

type TrainingStatus = Literal["idle", "running", "stopping", "stopped", "failed", "done"]


class TrainingState(TypedDict):
    status: TrainingStatus
    event: str
    step: str
    """The name of the current or last command."""
    seconds: float
    """The elapsed time of the job."""
    log: list[str]


def build_training_commands(workspace: Workspace, labels: Sequence[str], options: Options) -> list[list[str]]:
    """Return the argument lists of `train --add` with the files `labels`, and of `score`, both with `options`."""
    common_arguments = ["-w", str(workspace.root)]
    if config := options.get("config"):  # A TOML file, or else a preset name.
        common_arguments += ["--config", os.path.abspath(config) if os.path.isfile(config) else os.fspath(config)]
    for key, value in flatten_settings(options.get("settings") or {}):
        common_arguments += ["--set", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    train_arguments = ["train", *common_arguments, "--add"]
    for flag, values in (("--labels", labels), ("--detector", options.get("detectors") or ())):
        train_arguments += [argument for value in values for argument in (flag, value)]
    return [train_arguments, ["score", *common_arguments]]


def format_spark_submit_command(arguments: Sequence[str]) -> str:
    return f'{_SPARK_SUBMIT_PREFIX} "$(medspark --home)/jobs/{arguments[0]}.py" {shlex.join(arguments[1:])}'


class TrainingJob:
    """Runs one sequence of commands at a time in a background thread, and retains the tail of their output."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._log_lines: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        self._status: TrainingStatus = "idle"
        self._event = self._step = ""
        self._start_time = self._end_time = 0.0

    def get_state(self) -> TrainingState:
        with self._lock:
            elapsed_s = (self._end_time or time.monotonic()) - self._start_time
            log_lines = list(self._log_lines)
            return {
                "status": self._status,
                "event": self._event,
                "step": self._step,
                "seconds": elapsed_s,
                "log": log_lines,
            }

    def is_training(self, event: str) -> bool:
        with self._lock:
            return self._status in ("running", "stopping") and normalise_name(self._event) == normalise_name(event)

    def start(self, event: str, commands: Sequence[Sequence[str]]) -> None:
        with self._lock:
            if self._status in ("running", "stopping"):
                raise UserError(f"“{self._event}” is being trained. Wait for that to end, or stop it.")
            self._status, self._event, self._step = "running", event, commands[0][0]
            self._start_time, self._end_time = time.monotonic(), 0.0
            self._log_lines.clear()
        threading.Thread(target=self._run_commands, args=[commands], daemon=True).start()

    def stop(self) -> None:
        """Send SIGINT to the running command. The next run reuses the work that it has committed."""
        with self._lock:
            if self._status == "running":
                self._status = "stopping"
                if self._process:
                    self._process.send_signal(signal.SIGINT)

    def _run_commands(self, commands: Sequence[Sequence[str]]) -> None:
        is_done = False
        try:
            is_done = all(map(self._run_command, commands))
        finally:
            with self._lock:
                self._status = "done" if is_done else "stopped" if self._status == "stopping" else "failed"
                self._end_time = time.monotonic()

    def _run_command(self, arguments: Sequence[str]) -> bool:
        """Run `medspark` with `arguments` unless the job is stopping, and return whether it succeeded."""
        with self._lock:
            if self._status != "running":
                return False
            self._step = arguments[0]
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "medspark", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        with process:
            for line in process.stdout or ():
                with self._lock:
                    self._log_lines.append(line.rstrip())
        return process.returncode == 0
