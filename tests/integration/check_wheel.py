"""Test the wheel in a new environment outside the checkout, against a separately installed Spark.

`make check-wheel` runs this file. It installs several gigabytes, so `make test` does not.
"""

import json
import os
import subprocess
import sys

import pytest
from support import FAST_TRAINING_SETTINGS, ROOT, as_flags, assert_succeeded
from test_standalone import start_standalone_cluster

SPARK_VERSIONS = ["4.0.0", "4.3.0"]
"""The oldest supported version and the newest."""

QUERY_SCRIPT = """
import sys
import medspark
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()
index = medspark.index_table(sys.argv[1])
spark_rows = spark.read.parquet(*index.files).select("id", "segments").collect()
arrow_rows = index.to_table(columns=["id", "segments"]).to_pylist()
assert {row["id"]: row["segments"] for row in spark_rows} == {row["id"]: row["segments"] for row in arrow_rows}
manifest = spark.createDataFrame([(row["id"],) for row in arrow_rows], ["path"])
assert medspark.index(manifest, sys.argv[1])["unchanged"] == 42
assert medspark.scores_frame(spark, sys.argv[1], event="siren").count() == 42
print("Spark", spark.version, "read", sum(bool(row["segments"]) for row in spark_rows), "arrays")
"""


def run_process(*arguments, **options):
    return assert_succeeded(
        subprocess.run(list(map(str, arguments)), capture_output=True, text=True, timeout=1200, **options)
    )


@pytest.fixture(scope="module")
def isolated_env():
    """Environment variables that refer to neither the checkout nor its virtual environment."""
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "SPARK", "PYSPARK"))
    }
    return {**variables, "SPARK_LOCAL_IP": "127.0.0.1"}


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory, isolated_env):
    """The bin directory of the new virtual environment."""
    directory = tmp_path_factory.mktemp("wheel")
    run_process(
        sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT, cwd=directory, env=isolated_env
    )
    (wheel,) = directory.glob("*.whl")
    run_process(
        ROOT / "scripts/install.sh",
        sys.executable,
        directory / "venv",
        "--no-compile",
        wheel,
        cwd=directory,
        env=isolated_env,
    )
    return directory / "venv" / "bin"


@pytest.mark.parametrize("version", SPARK_VERSIONS)
def test_wheel_runs_preset_by_name_on_standalone_cluster(version, bin_directory, isolated_env, corpus, tmp_path):
    videos, labels = corpus
    run_process(
        bin_directory / "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "-t",
        tmp_path,
        f"pyspark=={version}",
        env=isolated_env,
    )
    spark_home = (tmp_path / "pyspark").rename(tmp_path / "spark")
    (spark_home / "conf").mkdir(exist_ok=True)
    (spark_home / "conf" / "spark-defaults.conf").write_text(
        "spark.ui.enabled false\nspark.driver.host 127.0.0.1\nspark.app.name the-sites-name\n"
        "spark.driver.extraJavaOptions -XX:TieredStopAtLevel=1\nspark.executor.extraJavaOptions -XX:TieredStopAtLevel=1"
    )
    env = {**isolated_env, "SPARK_HOME": str(spark_home), "PYSPARK_PYTHON": str(bin_directory / "python")}

    def run_program(program, *arguments):
        return run_process(program, *arguments, cwd=tmp_path, env=env)

    def submit_job(master, *arguments):
        return run_program(spark_home / "bin" / "spark-submit", "--master", master, *arguments)

    home = run_program(bin_directory / "medspark", "--home").strip()
    assert home.startswith(str(bin_directory.parent))
    conf_flags = ["--load-spark-defaults", "--properties-file", f"{home}/conf/spark/standalone.conf"]
    settings_flags = as_flags({key: value for key, value in FAST_TRAINING_SETTINGS.items() if key.startswith("bow.")})
    with start_standalone_cluster(tmp_path, spark_home / "bin", env) as (url, _):
        job = [url, *conf_flags, f"{home}/jobs/run.py", videos, "--labels", labels]
        submit_job(*job, "-w", "ws", "--config", "amid-2", *settings_flags)
        # Horovod is not installed, so the `auto` backend falls back to DDP.
        submit_job(
            url, *conf_flags, f"{home}/jobs/train_sdae.py", "-w", "ws", *settings_flags, "--set", "training.ranks=2"
        )
    assert (tmp_path / "master.log").read_text().count("Registered app the-sites-name") == 2
    assert len(list((tmp_path / "ws").glob("bases/sdae-*"))) == 1  # amid-2 has none
    hits = json.loads(
        run_program(bin_directory / "medspark", "search", "-w", "ws", "--event", "siren", "--top", 3, "--json")
    )
    assert ["siren" in hit["uri"] for hit in hits] == [True] * 3

    assert "42 indexed" in submit_job("local[2]", f"{home}/jobs/index.py", videos, "-w", "local")
    (tmp_path / "query.py").write_text(QUERY_SCRIPT)
    assert f"Spark {version} read 42 arrays" in submit_job("local[1]", "query.py", "ws")
