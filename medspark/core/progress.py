"""Report the progress of long stages: a progress bar on a terminal, and log lines otherwise."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

log = logging.getLogger("medspark")

_LOG_INTERVAL_S = 10
_display_lock = threading.Lock()

ProgressCallback = Callable[[int], None]


def track_progress(description: str, total: int, unit: str) -> AbstractContextManager[ProgressCallback]:
    """Return a context manager that yields a callback, which takes the completed count out of `total`.

    `description` names the stage, and `unit` the counted items. Nothing is shown unless INFO logging is enabled.
    """
    should_show_bar = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    return (_show_progress_bar if should_show_bar else _log_progress)(description, total, unit)


@cache
def _get_progress_display() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[unit]}", TimeRemainingColumn())
    return Progress(*columns, console=Console(stderr=True), transient=True)


@contextmanager
def _show_progress_bar(description: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    """Add one row to the progress display, which all threads share."""
    with _display_lock:
        display = _get_progress_display()
        task = display.add_task(description, total=total, unit=unit)
        display.start()
    try:
        yield lambda completed_count: display.update(task, completed=min(completed_count, total))
    finally:
        with _display_lock:
            display.remove_task(task)
            if not display.tasks:
                display.stop()
                _get_progress_display.cache_clear()


@contextmanager
def _log_progress(description: str, total: int, unit: str) -> Iterator[ProgressCallback]:
    start_time = last_log_time = time.monotonic()

    def report_progress(completed_count: int) -> None:
        nonlocal last_log_time
        if 0 < completed_count < total and time.monotonic() - last_log_time >= _LOG_INTERVAL_S:
            last_log_time = time.monotonic()
            remaining_time = timedelta(
                seconds=round((last_log_time - start_time) * (total - completed_count) / completed_count)
            )
            log.info(
                "%s: %s of %s %s, about %s left",
                description,
                f"{completed_count:,}",
                f"{total:,}",
                unit,
                remaining_time,
            )

    yield report_progress
