"""Ranks on separate executors. The GPUs are simulated: Spark schedules them, and torch runs on the CPU."""

import json
import os

import pytest
from support import ENV, ROOT, assert_succeeded, run_spark_submit

from medspark.core.errors import UserError
from medspark.ml.settings import TrainingSettings
from medspark.spark.devices import count_gpus, get_gpu_index, get_task_gpu_index
from medspark.spark.distributed.backends import Ddp, Horovod, Rank, choose_backend
from medspark.spark.distributed.placement import plan_rank_placement


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    script = directory / "gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0"]}'\n""")
    script.chmod(0o755)
    gpu_conf = {
        **dict(line.split() for line in (ROOT / "conf/spark/gpu.conf").read_text().splitlines() if line[0] != "#"),
        "spark.executor.cores": 2,
        "spark.worker.resource.gpu.amount": 1,
        "spark.worker.resource.gpu.discoveryScript": script,
        "spark.task.resource.gpu.amount": 0.5,
    }
    runs = ["horovod-default", "ddp-default", "horovod-2-killed", "ddp-2-killed", "horovod-1"]
    job, env = ROOT / "tests" / "spark" / "ranks_job.py", {**ENV, "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    assert_succeeded(run_spark_submit(job, directory, *runs, master="local-cluster[2,2,1024]", conf=gpu_conf, env=env))
    assert all((directory / name).exists() for name in runs if name.endswith("killed"))
    return json.loads((directory / "results.json").read_text())


@pytest.mark.spark
@pytest.mark.parametrize("backend", ["horovod", "ddp"])
def test_training_matches_single_process_when_each_gpu_has_one_rank(runs, backend):
    run = runs[f"{backend}-default"]
    assert (run["executors"], run["gpus"]) == (2, 1)
    assert run["max_difference"] < 1e-5


@pytest.mark.spark
@pytest.mark.parametrize("backend", ["horovod", "ddp"])
def test_training_resumes_to_same_weights_when_rank_is_killed(runs, backend):
    killed, uninterrupted = runs[f"{backend}-2-killed"], runs[f"{backend}-default"]
    assert (killed["max_difference"], killed["sum"]) == (uninterrupted["max_difference"], uninterrupted["sum"])
    assert killed["calls"] < 0.6 * uninterrupted["calls"]


@pytest.mark.spark
def test_single_rank_runs_on_gpu_executor(runs):
    assert (runs["horovod-1"]["executors"], runs["horovod-1"]["gpus"]) == (1, 1)


@pytest.mark.spark
def test_slot_count_includes_every_executor(runs):
    assert runs["slots"] == 4


@pytest.mark.spark
def test_check_ranks_and_train_reject_gpus_without_cuda(runs):
    if count_gpus():
        pytest.skip("this machine has CUDA")
    assert ["finds no CUDA device" in message for message in runs["errors"]] == [True, True]


def test_placement_rejects_dynamic_allocation(spark, monkeypatch):
    dynamic_conf = spark.getConf().set("spark.dynamicAllocation.enabled", "true")
    monkeypatch.setattr(spark, "getConf", lambda: dynamic_conf)
    with pytest.raises(UserError, match=r"--conf spark\.dynamicAllocation\.enabled=false"):
        plan_rank_placement(spark, TrainingSettings(ranks=2))


def test_choose_backend_selects_horovod_only_when_installed():
    default = TrainingSettings().backend
    assert isinstance(choose_backend(default, has_horovod=True), Horovod)
    assert isinstance(choose_backend(default, has_horovod=False), Ddp)
    assert isinstance(choose_backend("ddp", has_horovod=True), Ddp)
    with pytest.raises(UserError, match="Horovod is not installed"):
        choose_backend("horovod", has_horovod=False)


def test_task_gpu_index_is_unique_and_stable_when_spark_assigns_none(spark):
    def get_gpu_indices(_):
        yield os.getpid(), get_task_gpu_index(), get_task_gpu_index()

    pids, first_indices, second_indices = zip(
        *spark.parallelize(range(2), 2).barrier().mapPartitions(get_gpu_indices).collect(), strict=True
    )
    assert len(set(pids)) == len(set(first_indices)) == 2
    assert first_indices == second_indices
    assert get_task_gpu_index() == 0


@pytest.mark.spark  # for Horovod
def test_local_rank_matches_horovod_when_hosts_have_several_gpus():
    ranks = [
        Rank(global_rank=index, hosts=["a", "a", "a", "b", "b"], interface="eth0", on_gpus=True) for index in range(5)
    ]
    assert (
        [rank.local_rank for rank in ranks]
        == [slot.local_rank for slot in Horovod.assign_slots(ranks[0])]
        == [0, 1, 2, 0, 1]
    )


@pytest.mark.parametrize(
    ("assigned", "visible", "expected_index"), [("3", None, 3), ("3", "2,3", 1), ("0", "4", 0), (None, None, 2)]
)
def test_gpu_index_follows_spark_assignment(assigned, visible, expected_index):
    assert get_gpu_index(assigned, visible, local_rank=2) == expected_index
