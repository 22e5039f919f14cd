"""Optimisations of process start-up and shutdown. None changes a result; add one only if it saves 0.3 s in a command.

The command line and Spark's daemon import this module first, so it imports only the standard library.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyspark import SparkContext

JVM_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
"""For the embedded JVM, which only schedules tasks and loads no classes but Spark's own."""

ALLOCATOR_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
"""For the decoder process. glibc would return each chunk's arrays to the kernel, and fault them in again."""


class Prefetch[T]:
    """A slow call, such as the JVM's launch, that can start in a thread before its result is needed."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._future: Future[T] | None = None

    def start(self) -> None:
        self._future = ThreadPoolExecutor(1).submit(self._function)

    def take_result(self) -> T:
        """Return the started call's result or raise its error. If no call is pending, make one now."""
        future, self._future = self._future, None
        return future.result() if future else self._function()


def import_in_background(module_names: Iterable[str]) -> None:
    """Import each module in a thread, while the caller waits for Spark."""
    for module_name in module_names:
        threading.Thread(target=import_module, args=[module_name]).start()


class _PandasBlocker:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("This command does not use pandas.", name=name)


def configure_query_process() -> None:
    """Block pandas, which pyarrow imports wherever it is installed, and limit BLAS, since a scan has its own threads.

    Call it before NumPy is imported, and only in a process that runs one command.
    """
    sys.meta_path.insert(0, _PandasBlocker())
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def remove_spark_archives(import_path: list[str]) -> list[str]:
    """Return `import_path` without its zip and jar files, if pyspark.zip belongs to the installed pyspark.

    The archives hold no bytecode, so a worker would compile pyspark again. Those of another Spark installation must
    stay, since its worker protocol may differ.
    """
    directories = [entry for entry in import_path if not entry.endswith((".zip", ".jar"))]
    spec = PathFinder.find_spec("pyspark", directories)
    archive = next((Path(entry) for entry in import_path if entry.endswith("pyspark.zip")), None)
    if spec and spec.origin and archive and Path(spec.origin).resolve().parent in archive.resolve().parents:
        return directories
    return import_path


def freeze_imported_objects() -> None:
    """Exempt a worker's objects from the garbage collection that follows every task, if it has new modules."""
    _freeze_objects(len(sys.modules))


@lru_cache(maxsize=1)
def _freeze_objects(module_count: int) -> None:
    gc.freeze()


def stop_context(context: SparkContext) -> None:
    """Stop Spark without waiting for its accumulator server, which polls for shutdown once a second."""
    server, context._accumulatorServer = context._accumulatorServer, None  # type: ignore[assignment]
    context.stop()
    if server:
        threading.Thread(target=server.shutdown, daemon=True).start()
