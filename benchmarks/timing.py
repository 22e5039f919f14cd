"""Shared benchmark helpers: argument parsing, timing of calls and commands, and waveform loading."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from medspark.audio.decode import decode_audio
from medspark.audio.resample import resample_blocks
from medspark.core.arrays import Array
from medspark.core.location import Location

ROOT = Path(__file__).resolve().parent.parent
MEDSPARK_COMMAND = (sys.executable, "-m", "medspark")


class PeerComparison(NamedTuple):
    """The run times of one stage in medspark and in a peer implementation."""

    stage: str
    peer: str
    peer_s: float
    medspark_s: float
    agreement: str = ""


class CommandMeasurement(NamedTuple):
    output: bytes
    seconds: float
    driver_mb: float
    """The peak resident memory of the first process."""
    total_mb: float
    """The peak of the sum over that process, the JVM and the workers."""

    @property
    def result(self) -> Any:
        return json.loads(self.output)


def build_parser(usage: str | None, *path_names: str) -> argparse.ArgumentParser:
    """Return a parser with a positional argument for each of `path_names`.

    `videos` must be a non-empty directory, and any other path must exist.
    """

    def parse_path(name: str, text: str) -> Path:
        if not (os.path.isdir(text) and os.listdir(text) if name == "videos" else os.path.exists(text)):
            raise argparse.ArgumentTypeError(f"no {name} found at {text}")
        return Path(text)

    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawTextHelpFormatter)
    for name in path_names:
        parser.add_argument(name, type=partial(parse_path, name))
    return parser


def time_call[T](function: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    """Return the wall-clock seconds and the result of the call."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def measure_medspark(*arguments: object) -> CommandMeasurement:
    """Run and measure a medspark command with `--json`."""
    return measure_command(*MEDSPARK_COMMAND, *arguments, "--json")


def measure_command(*command: object) -> CommandMeasurement:
    """Run `command`, and return its stdout, wall-clock time and peak memory. Exit if it fails."""
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    start, driver_bytes, total_bytes = time.perf_counter(), 0, 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, env=environment)
        root = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                sizes = [member.memory_info().rss for member in (root, *root.children(recursive=True))]
                driver_bytes, total_bytes = max(driver_bytes, sizes[0]), max(total_bytes, sum(sizes))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise SystemExit(process.returncode)
        output.seek(0)
        return CommandMeasurement(
            output=output.read(), seconds=seconds, driver_mb=driver_bytes / 1e6, total_mb=total_bytes / 1e6
        )


def load_waveform(path: Path, rate: int) -> Array:
    """Return the file's mono samples at `rate` Hz, or an empty array if it has no usable audio."""
    chunks = decode_audio(Location.parse(path), lambda blocks: list(resample_blocks(blocks, rate)), max_hours=1).result
    return np.concatenate(chunks or [np.empty(0, np.float32)])
