"""A persistent child process that isolates calls that can crash or hang, so that a failure affects only one call."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from medspark.core.credentials import redact_errors
from medspark.core.errors import UserError
from medspark.core.startup import ALLOCATOR_VARIABLES

_SINGLE_THREAD_VARIABLES = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), "1"
)


class ExitKind(Enum):
    """The reason why the child process terminated during a call."""

    TIMEOUT = auto()
    """The function's `signal.alarm` expired."""
    KILLED = auto()
    """Another process sent SIGKILL or SIGTERM, for example the out-of-memory killer."""
    CRASHED = auto()
    """Any other signal or exit code."""


_EXIT_KINDS = {-signal.SIGALRM: ExitKind.TIMEOUT, -signal.SIGKILL: ExitKind.KILLED, -signal.SIGTERM: ExitKind.KILLED}


class WorkerDiedError(Exception):
    """The child terminated during a call. `code` is its exit code, or the negated signal number."""

    def __init__(self, code: int) -> None:
        super().__init__(signal.strsignal(-code) if code < 0 else f"exit code {code}")
        self.kind = _EXIT_KINDS.get(code, ExitKind.CRASHED)


class WorkerProcess:
    """Runs module-level functions in one child process, which is restarted after it terminates.

    Each new process runs `initializer` first. Functions are pickled by reference, and their arguments by value.
    """

    def __init__(self, initializer: Callable[[], object]) -> None:
        self._initializer = initializer
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()  # Serialises calls from different threads.

    def call_function[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return `function(*args, **kwargs)`, computed in the child. `signal.alarm` sets or resets its timeout.

        Raises:
            UserError: `function` raised it.
            ChildDiedError: The child terminated, or `function` raised any other exception.
        """
        with self._lock:
            self._ensure_started()
            return self._send_request(partial(function, *args, **kwargs))

    def start_async(self) -> None:
        """Start and initialise the child process in a background thread."""

        def start_process() -> None:
            with self._lock, suppress(RuntimeError):  # The next call retries the start, and raises the error.
                self._ensure_started()

        threading.Thread(target=start_process, daemon=True).start()

    def _ensure_started(self) -> None:
        if self._process is None or self._process.poll() is not None:
            environment = {
                **os.environ,
                **_SINGLE_THREAD_VARIABLES,
                **ALLOCATOR_VARIABLES,
                "PYTHONPATH": os.pathsep.join(sys.path),
            }
            command = [sys.executable, "-m", __name__]
            # The child inherits the mask, so Ctrl-C cannot raise KeyboardInterrupt while its interpreter starts.
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            try:
                self._send_request(self._initializer)
            except WorkerDiedError as error:
                raise RuntimeError(f"the decoding process could not start ({error})") from None

    def _send_request[T](self, request: Callable[[], T]) -> T:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        try:
            pickle.dump(request, process.stdin, protocol=5)
            process.stdin.flush()
            response: T | UserError = pickle.load(process.stdout)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            code = process.wait()
            self.close()
            raise WorkerDiedError(code) from None
        except BaseException:  # A pending response would be read as that of the next call.
            self.close()
            raise
        if isinstance(response, UserError):
            raise response
        return response

    def close(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.kill()
                with suppress(BrokenPipeError), self._process:
                    self._process = None


def _serve_requests() -> None:
    """Read pickled calls from stdin and write their pickled results to stdout, until the parent exits."""
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect stdout to stderr, so that library output cannot corrupt the responses.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    # These errors mean that the parent has exited. Closing `responses` then raises BrokenPipeError too.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError), responses:
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                with redact_errors():
                    result = request()
            except UserError as error:
                result = error
            signal.alarm(0)
            pickle.dump(result, responses, protocol=5)
            responses.flush()
            del result


if __name__ == "__main__":
    _serve_requests()
