import os
import threading
import time
from functools import partial

import pytest
import torch

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.ml.settings import TrainingSettings
from medspark.spark.cluster import Cluster
from medspark.spark.concurrent_jobs import run_concurrently


@pytest.fixture
def cluster(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 3)
    return Cluster("test", Location.parse(tmp_path / "scratch"), TrainingSettings(ranks=1))


def test_threads_have_separate_checkpoints_and_inherit_job_group(cluster, spark, tmp_path):
    barrier, thread_count = threading.Barrier(2, timeout=60), torch.get_num_threads()

    def train(name):
        with cluster.enable_checkpoints(Location.parse(tmp_path / name)):
            barrier.wait()
            checkpoint_directory = cluster.create_dataset([], None).train(
                lambda shard, group: group.checkpoint_directory
            )
            barrier.wait()
        return checkpoint_directory.parent.name, spark.getLocalProperty("spark.jobGroup.id")

    spark.setLocalProperty("spark.jobGroup.id", "nightly")
    assert run_concurrently(cluster, [partial(train, "a"), partial(train, "b")]) == [("a", "nightly"), ("b", "nightly")]
    spark.setLocalProperty("spark.jobGroup.id", None)
    assert (torch.get_num_threads(), list(spark.getJobTags())) == (thread_count, [])


def test_error_cancels_training_and_spark_jobs_in_other_threads(cluster, spark):
    barrier = threading.Barrier(3, timeout=60)

    def train_forever(shard, group):
        barrier.wait()
        while True:
            group.allreduce(None)
            time.sleep(0.01)

    def run_spark_job():
        barrier.wait()
        cluster.map_items(time.sleep, [3600])

    def raise_error():
        barrier.wait()
        raise UserError("invalid input")

    with pytest.raises(UserError, match="invalid input"):
        run_concurrently(
            cluster, [partial(cluster.create_dataset([], None).train, train_forever), run_spark_job, raise_error]
        )
    assert spark.parallelize([1]).count() == 1
