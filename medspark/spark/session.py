"""Obtain the Spark context: the caller's, spark-submit's, or an embedded one on loopback."""

import atexit
import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import pyspark
from py4j.protocol import Py4JError
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway

from medspark.core.errors import UserError
from medspark.core.startup import JVM_OPTIONS, Prefetch, stop_context

_LOOPBACK = "127.0.0.1"
_MAX_TASK_ATTEMPTS = 4


@contextmanager
def override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set the environment `variables` for the block, and restore their previous values afterwards."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def open_spark_context(name: str) -> Iterator[SparkContext]:
    """Yield the active context, or create one with the application `name` and stop it after the block."""
    if SparkContext._active_spark_context is not None:
        yield SparkContext._active_spark_context
        return
    context = _create_context(name)
    try:
        with _cancel_jobs_on_interrupt(context):
            yield context
    finally:
        stop_context(context)


@contextmanager
def _override_interrupt_handler(handler: Any) -> Iterator[None]:
    """Set the SIGINT handler for the block. Python allows this only in the main thread, so elsewhere do nothing."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _cancel_jobs_on_interrupt(context: SparkContext) -> AbstractContextManager[None]:
    """On SIGINT, cancel the context's jobs and call the current handler.

    PySpark's own handler cancels them over the py4j connection that the interrupted call is reading, which fails with
    "reentrant call". Another thread has its own connection.
    """
    previous_handler = signal.getsignal(signal.SIGINT)

    def cancel_jobs() -> None:
        with suppress(Py4JError, AttributeError):  # The context may be stopping, or have stopped.
            context.cancelAllJobs()

    def handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
        threading.Thread(target=cancel_jobs, daemon=True).start()
        (previous_handler if callable(previous_handler) else signal.default_int_handler)(signal_number, frame)

    return _override_interrupt_handler(handle_interrupt)


def start_in_cluster_mode(name: str) -> None:
    """In YARN cluster mode, start Spark immediately and keep it until the program exits. Otherwise do nothing.

    YARN fails an application that creates its context late or never, and cannot allocate executors to a second context.
    """
    if "PYSPARK_GATEWAY_PORT" in os.environ and SparkContext._active_spark_context is None:
        SparkContext._ensure_initialized()
        if SparkConf().get("spark.submit.deployMode") == "cluster":
            atexit.register(stop_context, _create_context(name))


def check_not_spark_connect() -> None:
    """Raise `UserError` under Spark Connect, for which PySpark sets SPARK_CONNECT_MODE_ENABLED."""
    if "SPARK_CONNECT_MODE_ENABLED" in os.environ or os.environ.get("SPARK_REMOTE"):
        raise UserError(
            "medspark needs a SparkContext, which a Spark Connect session does not have: "
            "use spark-submit with --master, or a classic session, with neither --remote nor SPARK_REMOTE."
        )


def _create_context(name: str) -> SparkContext:
    check_not_spark_connect()
    # PySpark emits this warning whenever pandas 3 is installed. medspark uses none of its pandas functions.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    SparkContext._ensure_initialized(gateway=None if has_jvm() else _jvm_launch.take_result())
    _check_versions()
    conf = SparkConf().setIfMissing("spark.master", "local[*]").setIfMissing("spark.ui.showConsoleProgress", "false")
    if conf.get("spark.app.name", "pyspark-shell").endswith((".py", "pyspark-shell")):
        conf.setAppName(name)
    conf.setIfMissing("spark.log.level", "WARN")
    python_variables = {}
    if str(conf.get("spark.master")).startswith("local"):
        _configure_local_mode(conf)
        python_variables = {"PYSPARK_PYTHON": sys.executable}
    # SparkContext installs its own SIGINT handler, which this removes again.
    with override_environment(python_variables), _override_interrupt_handler(signal.getsignal(signal.SIGINT)):
        return SparkContext(conf=conf)


def _check_versions() -> None:
    """Raise `UserError` if Spark and pyspark differ in minor version. Task errors would not name the cause."""
    jvm: Any = SparkContext._jvm
    spark_version = jvm.org.apache.spark.package.SPARK_VERSION()
    if spark_version.split(".")[:2] != pyspark.__version__.split(".")[:2]:
        raise UserError(
            f"SPARK_HOME has Spark {spark_version}, and this Python has pyspark {pyspark.__version__}: "
            f"use that Spark's spark-submit, or install pyspark=={spark_version}, or unset SPARK_HOME."
        )


def _configure_local_mode(conf: SparkConf) -> None:
    """Enable task retries, bind to loopback and select the fast-starting daemon, unless `conf` overrides them."""
    if conf.get("spark.master") == "local[*]":
        conf.setMaster(f"local[*,{_MAX_TASK_ATTEMPTS}]")  # local[*] never retries a task.
    conf.setIfMissing("spark.driver.host", _LOOPBACK)
    conf.setIfMissing("spark.driver.bindAddress", _LOOPBACK)
    conf.setIfMissing("spark.executorEnv.SPARK_LOCAL_IP", _LOOPBACK)
    conf.setIfMissing("spark.ui.enabled", "false")
    conf.setIfMissing("spark.python.daemon.module", "medspark.spark.daemon")
    package_root = Path(__file__).parents[2]
    if package_root.name != "site-packages":
        conf.setIfMissing("spark.executorEnv.PYTHONPATH", str(package_root))


def has_jvm() -> bool:
    """Return whether the caller, spark-submit or an earlier run has started Spark's JVM."""
    return SparkContext._gateway is not None or "PYSPARK_GATEWAY_PORT" in os.environ


def start_jvm_async() -> None:
    """Start the JVM in the background. A startup error is raised by the first use of Spark."""
    if not has_jvm():
        _jvm_launch.start()


def _start_jvm() -> object:
    """Start Spark's JVM and return its gateway. Its output is captured unless MEDSPARK_DEBUG is set."""
    check_not_spark_connect()
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None):
        hint = f"JAVA_HOME={java_home} has none" if java_home else "none was found"
        raise UserError(f"Spark needs Java 17 or later, and {hint}: install it (apt install openjdk-17-jre-headless).")
    options = SparkConf(loadDefaults=False).set("spark.driver.defaultJavaOptions", JVM_OPTIONS)
    address_variables = {"SPARK_LOCAL_IP": os.environ.get("SPARK_LOCAL_IP", _LOOPBACK)}
    with (
        tempfile.TemporaryFile() as output,
        override_environment({**address_variables, "PYSPARK_PYTHON": sys.executable}),
    ):
        output_stream = sys.__stderr__ if os.environ.get("MEDSPARK_DEBUG") else output
        try:
            return launch_gateway(options, {"stdout": output_stream, "stderr": output_stream})
        except PySparkRuntimeError:
            output.seek(0)
            java_output = " ".join(output.read().decode(errors="replace").split())[:300]
            raise UserError(f"Spark did not start; it needs Java 17 or later. Java output: {java_output}") from None


_jvm_launch = Prefetch(_start_jvm)
