"""Handle Ctrl-C for a whole command, so that it ends without a traceback."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

_EXIT_CODE = 130
_DUPLICATE_WINDOW_S = 1.0  # A launcher such as `uv run` forwards the SIGINT that the terminal has already delivered.
_REDELIVERY_DELAY_S = 0.05


class _InterruptHandler:
    """The first SIGINT raises KeyboardInterrupt, so that cleanup runs. A later one exits immediately."""

    def __init__(self) -> None:
        self.interrupted_at: float | None = None

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self.interrupted_at is None:
            self.interrupted_at = time.monotonic()
            # py4j logs a traceback for an interrupted call, and background threads fail as their resources close.
            logging.disable()
            threading.excepthook = lambda arguments: None
            sys.unraisablehook = self._retry_interrupt
            raise KeyboardInterrupt
        if time.monotonic() - self.interrupted_at > _DUPLICATE_WINDOW_S:
            os._exit(_EXIT_CODE)

    def _retry_interrupt(self, unraisable: sys.UnraisableHookArgs) -> None:
        """Python discards an exception that is raised in a finalizer or a callback, and the command would continue."""
        if unraisable.exc_type is KeyboardInterrupt:
            self.interrupted_at = None
            threading.Timer(_REDELIVERY_DELAY_S, os.kill, [os.getpid(), signal.SIGINT]).start()


@contextmanager
def handle_interrupts(*, owns_process: bool) -> Iterator[None]:
    """After a SIGINT, raise any error from the block as KeyboardInterrupt.

    Libraries convert the interrupt into their own errors, such as Py4JError, or ImportError in an extension module.
    With `owns_process`, a SIGINT after the block terminates the process. Otherwise the previous handler is restored.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = _InterruptHandler()
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        yield
    except Exception as error:
        if handler.interrupted_at is None:
            raise
        raise KeyboardInterrupt from error
    finally:
        if handler.interrupted_at is None:
            signal.signal(signal.SIGINT, signal.SIG_DFL if owns_process else previous_handler)


def exit_after_interrupt() -> NoReturn:
    """Print the final message, without logging, which the handler has disabled."""
    print("Error: Interrupted. What was committed is kept, and the same command goes on from there.", file=sys.stderr)
    sys.exit(_EXIT_CODE)
