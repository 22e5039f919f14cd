"""Compatibility with a Spark installation or session that medspark did not create."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark import SparkConf
from support import ENV, assert_succeeded, run_spark_submit

import medspark
from medspark.core.errors import UserError
from medspark.core.startup import remove_spark_archives
from medspark.spark import executors, session

SITE_PACKAGES = os.path.dirname(pyspark.__path__[0])


@pytest.mark.parametrize(("spark_home", "is_bundled"), [(pyspark.__path__[0], True), ("/opt/spark-4.0.1", False)])
def test_workers_import_pyspark_of_running_spark(spark_home, is_bundled):
    path = [f"{spark_home}/python/lib/pyspark.zip", f"{spark_home}/jars/spark-core.jar", SITE_PACKAGES]
    assert remove_spark_archives(path) == ([SITE_PACKAGES] if is_bundled else path)
    assert remove_spark_archives(path[:2]) == path[:2]


@pytest.mark.parametrize("variable", ["SPARK_CONNECT_MODE_ENABLED=1", "SPARK_REMOTE=sc://127.0.0.1:1"])
def test_session_rejects_spark_connect(variable):
    program = "from medspark.spark.session import open_spark_context\nwith open_spark_context('test'): pass"
    process = subprocess.run(["env", variable, sys.executable, "-c", program], capture_output=True, text=True, env=ENV)
    assert "UserError: medspark needs a SparkContext, which a Spark Connect session does not have" in process.stderr


def test_session_rejects_spark_version_mismatch(spark, monkeypatch):
    session._check_versions()
    monkeypatch.setattr(pyspark, "__version__", "2.4.8")
    with pytest.raises(UserError, match=f"SPARK_HOME has Spark {spark.version}, and this Python has pyspark 2.4.8"):
        session._check_versions()


def test_index_uses_parquet_encodings_that_every_spark_reads(indexed):
    file = medspark.index_table(indexed).files[0]
    row_group = pq.read_metadata(file).row_group(0)
    assert {name for index in range(row_group.num_columns) for name in row_group.column(index).encodings} <= {
        "PLAIN",
        "RLE",
    }
    assert pa.types.is_list(pq.read_schema(file).field("segments").type)


@pytest.mark.spark
def test_cluster_mode_starts_spark_before_validation_and_keeps_it(tmp_path):
    """Spark allows that mode only with a cluster manager, so the program sets the property that YARN would."""
    program = tmp_path / "program.py"
    program.write_text(f"""
import runpy, sys
from pyspark import SparkContext
SparkContext._ensure_initialized()
SparkContext._jvm.System.setProperty("spark.submit.deployMode", "cluster")
sys.argv[1:] = ["-w", {str(tmp_path / "absent")!r}]
try:
    runpy.run_module("medspark.jobs.score", run_name="__main__")
except SystemExit as end:
    print("exit", end.code, SparkContext._active_spark_context.appName)
""")
    assert "exit 2 medspark score" in assert_succeeded(run_spark_submit(program, master="local[1]"))


def wait_for_executors(registration_times, *, age_s=0, **properties):
    """Return the executor count and the seconds waited, if executors register at `registration_times`."""
    clock = SimpleNamespace(now=0.0)
    clock.time, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    conf = SparkConf(loadDefaults=False).setAll([(f"spark.{key}", str(value)) for key, value in properties.items()])
    context = SimpleNamespace(master="spark://master:7077", startTime=-1000 * age_s, getConf=lambda: conf)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executors, "time", clock)
        patch.setattr(
            executors,
            "count_executors",
            lambda _: sum(registration_time <= clock.now for registration_time in registration_times),
        )
        executors.await_executors(context)
        return executors.count_executors(context), clock.now


@given(st.floats(0, 15), st.lists(st.floats(0, 2.5), min_size=1, max_size=50), st.booleans())
def test_await_executors_returns_promptly_after_last_registration(first_time, delays, is_count_configured):
    registration_times = [first_time + delay for delay in delays]
    executor_count, waited_s = wait_for_executors(
        registration_times, **({"executor.instances": len(registration_times)} if is_count_configured else {})
    )
    assert executor_count == len(registration_times)
    assert waited_s < max(registration_times) + (0.2 if is_count_configured else 3.3)


def test_await_executors_stops_waiting_when_no_more_will_register():
    assert wait_for_executors([], **{"dynamicAllocation.enabled": "true"}) == (0, 0)
    assert wait_for_executors([5], **{"default.parallelism": 64}) == (0, 0)
    assert wait_for_executors([0], age_s=600, **{"executor.instances": 4}) == (1, 0)
    assert wait_for_executors([5, 6], **{"executor.instances": 4}) == (2, pytest.approx(26, abs=0.3))
    assert wait_for_executors([]) == (0, pytest.approx(180, abs=0.3))
