"""Raise a task's `MedsparkError` or `OSError` on the driver, with its type and its whole message.

Spark discards a failed task's result and accumulator updates, and delivers only the text of its exception. An error
that was returned as a value would neither be retried nor stop the job. So the task attaches a JSON record to the
exception as a note, and the driver reads that record and nothing else of the traceback.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException

from medspark.core.credentials import redact_credentials, redact_errors
from medspark.core.errors import DamagedFileError, MedsparkError, NoSoundError, UserError
from medspark.core.option_names import get_flag_names_enabled, use_flag_names

JOB_FAILURES = (Py4JJavaError, PySparkException)
"""The exceptions of a failed job. Spark raises the second type once the caller has created a SparkSession."""

_RECORD_PREFIX = "medspark-task-error: "
_ERROR_TYPES: dict[str, type[MedsparkError | OSError]] = {  # Subclasses precede their base classes.
    error_type.__name__: error_type
    for error_type in (NoSoundError, UserError, DamagedFileError, MedsparkError, OSError)
}


def wrap_task[T](function: Callable[..., T]) -> Callable[..., T]:
    """Return `function` for use on an executor: its errors are redacted, and recorded for `translate_spark_errors`.

    Its messages name options as the driver's do.
    """
    return partial(_run_task, function, get_flag_names_enabled())


def wrap_partition_task[T, U](function: Callable[[T], Iterable[U]]) -> Callable[[T], Iterator[U]]:
    """Like `wrap_task`, for a function that yields its results, as `mapPartitions` takes."""
    return partial(_run_partition_task, function, get_flag_names_enabled())


def _run_task[T](function: Callable[..., T], flag_names_enabled: bool, *arguments: object) -> T:
    with use_flag_names(flag_names_enabled), _record_errors():
        return function(*arguments)


def _run_partition_task[T, U](
    function: Callable[[T], Iterable[U]], flag_names_enabled: bool, partition: T
) -> Iterator[U]:
    with use_flag_names(flag_names_enabled), _record_errors():
        yield from function(partition)


@contextmanager
def _record_errors() -> Iterator[None]:
    try:
        with redact_errors():  # Spark writes a task's traceback to the executor's and the driver's logs.
            yield
    except (MedsparkError, OSError) as error:
        type_name = next(name for name, error_type in _ERROR_TYPES.items() if isinstance(error, error_type))
        error.add_note(_RECORD_PREFIX + json.dumps({"type": type_name, "message": redact_credentials(str(error))}))
        raise


def find_task_error(job_failure: Exception) -> MedsparkError | OSError | None:
    """Return the error that a wrapped task recorded, or None if the job failed for another reason."""
    # Python prints notes after the message, so the last record is not a line of a file name in the message.
    for line in reversed(str(job_failure).split("\n")):
        indentation, prefix, record_json = line.partition(_RECORD_PREFIX)
        if prefix and not indentation.strip():
            record = json.loads(record_json)
            return _ERROR_TYPES[record["type"]](redact_credentials(record["message"]))
    return None


@contextmanager
def translate_spark_errors() -> Iterator[None]:
    """If a job in the block fails with an error that a wrapped task recorded, raise that error instead."""
    try:
        yield
    except JOB_FAILURES as job_failure:
        if task_error := find_task_error(job_failure):
            raise task_error from job_failure
        raise
