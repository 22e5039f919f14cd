"""A real standalone master and two workers, on loopback.

If MEDSPARK_TEST_ARCHIVE is the path of the archive from `make pack`, the executors run from that archive.
"""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
from support import (
    BIN,
    ENV,
    FAST_TRAINING_SETTINGS,
    LIGHT_JVM,
    ROOT,
    as_flags,
    assert_succeeded,
    find_free_port,
    read_comparable_rows,
    run_spark_submit,
    wait_until,
)

import medspark


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for descendant in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    process.wait()


@contextmanager
def start_standalone_cluster(tmp_path, spark_bin=BIN, env=ENV):
    """Start a master and two workers, and yield the master's URL and the workers' processes."""
    url, processes = f"spark://127.0.0.1:{find_free_port()}", []
    env = {**env, "SPARK_DAEMON_JAVA_OPTS": f"{LIGHT_JVM} -Dspark.master.rest.enabled=false"}

    def start_daemon(name, class_name, *arguments):
        command = [
            spark_bin / "spark-class",
            f"org.apache.spark.deploy.{class_name}",
            "--host",
            "127.0.0.1",
            "--webui-port",
            "0",
        ]
        with open(tmp_path / f"{name}.log", "w") as log:
            processes.append(subprocess.Popen([*command, *arguments], env=env, cwd=tmp_path, stdout=log, stderr=log))

    try:
        start_daemon("master", "master.Master", "--port", url.rpartition(":")[2])
        wait_until(lambda: "ALIVE" in (tmp_path / "master.log").read_text())
        for name in ("one", "two"):
            start_daemon(name, "worker.Worker", "--cores", "1", "--memory", "1g", "--work-dir", tmp_path / name, url)
        wait_until(lambda: (tmp_path / "master.log").read_text().count("Registering worker") == 2)
        yield url, processes[1:]
    finally:
        for process in processes:
            kill_tree(process)


@pytest.fixture
def cluster(tmp_path):
    with start_standalone_cluster(tmp_path) as url_and_workers:
        yield url_and_workers


def test_results_are_unchanged_when_worker_is_killed(cluster, corpus, workspace, tmp_path, monkeypatch):
    (url, workers), (videos, labels) = cluster, corpus
    jobs, cluster_workspace = shutil.copytree(ROOT / "jobs", tmp_path / "jobs"), tmp_path / "on-cluster"
    conf = dict(
        line.split() for line in (ROOT / "conf/spark/standalone.conf").read_text().splitlines() if line[0] != "#"
    )
    conf |= {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
    # Make every task eligible for speculation, so that tasks run twice.
    conf |= {
        f"spark.speculation.{key}": value
        for key, value in (("minTaskRuntime", "1ms"), ("multiplier", 0), ("quantile", 0))
    }
    env = ENV
    if archive := os.environ.get("MEDSPARK_TEST_ARCHIVE"):
        conf["spark.archives"] = f"{os.path.abspath(archive)}#environment"
        env = {**ENV, "PYSPARK_PYTHON": "./environment/bin/python", "PYSPARK_DRIVER_PYTHON": str(BIN / "python")}
    monkeypatch.chdir(tmp_path)
    flags = [
        "-w",
        cluster_workspace,
        "--detector",
        "bow",
        *as_flags({**FAST_TRAINING_SETTINGS, "index.task_videos": 2, "index.wave_tasks": 1}),
    ]

    def submit_job(name, *arguments):
        return assert_succeeded(
            run_spark_submit(jobs / f"{name}.py", *arguments, *flags, master=url, conf=conf, env=env)
        )

    with ThreadPoolExecutor() as pool:
        indexing = pool.submit(submit_job, "index", videos)
        wait_until(
            lambda: indexing.done() or (cluster_workspace / "index" / "_delta_log" / f"{3:020}.json").exists(), 400
        )
        kill_tree(workers[0])
    assert "42 indexed" in indexing.result()
    assert "Removing worker" in (tmp_path / "master.log").read_text()
    submit_job("fit_events", "--labels", labels)
    submit_job("score")

    assert read_comparable_rows(cluster_workspace) == read_comparable_rows(workspace)
    medspark.run(videos, workspace, labels=labels, settings=FAST_TRAINING_SETTINGS, detectors=["bow"])
    hits, expected = (medspark.search(directory, event="siren", top=99) for directory in (cluster_workspace, workspace))
    assert hits["id"] == expected["id"]
    assert hits["score"].to_pylist() == pytest.approx(expected["score"].to_pylist(), abs=1e-5)
