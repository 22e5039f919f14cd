"""The worker process reports why it terminated, and restarts for the next call."""

import os
import signal
from contextlib import closing

import pytest

from medspark.decoding.worker_process import ExitKind, WorkerDiedError, WorkerProcess


@pytest.mark.parametrize(
    ("function", "argument", "expected_kind"),
    [
        (signal.raise_signal, signal.SIGALRM, ExitKind.TIMEOUT),
        (signal.raise_signal, signal.SIGKILL, ExitKind.KILLED),
        (signal.raise_signal, signal.SIGTERM, ExitKind.KILLED),
        (os._exit, int(signal.SIGALRM), ExitKind.CRASHED),
    ],
)
def test_worker_reports_exit_kind_and_restarts(function, argument, expected_kind):
    with closing(WorkerProcess(os.getpid)) as worker:
        first_pid = worker.call_function(os.getpid)
        with pytest.raises(WorkerDiedError) as error:
            worker.call_function(function, argument)
        assert error.value.kind is expected_kind
        assert worker.call_function(os.getpid) not in (first_pid, os.getpid())
