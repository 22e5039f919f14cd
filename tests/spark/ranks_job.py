"""A spark-submit job that trains on several ranks, with and without losing one, and on one rank. Writes JSON."""

import json
import os
import signal
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from pyspark import TaskContext
from support import ListDataset, make_targets

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.detectors.dnn.settings import Settings
from medspark.detectors.dnn.training import train_networks
from medspark.detectors.protocol import pack_examples
from medspark.ml.settings import TrainingSettings
from medspark.ml.training_loop import sum_over_ranks
from medspark.spark.cluster import Cluster

output_directory = Path(sys.argv[1])
folds = [make_targets(["a", "b", ""] * 8)]
settings = Settings(layers=(16,), epochs=4, batch=64, patience=9, noise=0.2)
rng = np.random.default_rng(0)
examples = [(index, rng.normal(index % 3 / 10, 1, (30, 462)).astype(np.float32)) for index in range(24)]
blocks = [pack_examples(examples[:15]), pack_examples(examples[15:19]), pack_examples(examples[19:])]


class CudaCheckBypass:
    """A worker that unpickles this skips the CUDA check, so that ranks can train on simulated GPUs."""

    def __reduce__(self):
        return exec, (
            "import medspark.spark.distributed.launcher as launcher; launcher.require_cuda = lambda gpu_count: None",
            {},
        )


def train_on_rank(_, marker_file, shard, group):
    """If `marker_file` is set, rank 1 is killed once, in the middle of the third epoch."""
    calls = []

    def call_allreduce(tensor):
        calls.append(1)
        if marker_file and group.rank == 1 and len(calls) == 35 and not marker_file.exists():
            marker_file.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        group.allreduce(tensor)

    (model,) = train_networks(shard, replace(group, allreduce=call_allreduce), folds, settings, 0)
    daemon_pids = sum_over_ranks(np.eye(group.size)[group.rank] * os.getppid(), group)
    gpu = TaskContext.get().resources().get("gpu")
    return model["weight0"], {
        "calls": len(calls),
        "executors": len(set(daemon_pids)),
        "gpus": gpu and len(gpu.addresses),
    }


def get_user_error(action):
    try:
        action()
    except UserError as error:
        return str(error)
    return ""


def main(cluster):
    (single_process_model,) = ListDataset(blocks).train(partial(train_networks, folds=folds, settings=settings, seed=0))
    train = partial(cluster.create_dataset([], None).train, lambda shard, group: None)
    results = {"slots": cluster.slot_count, "errors": [get_user_error(cluster.check_ranks), get_user_error(train)]}
    for name in sys.argv[2:]:
        backend, ranks, *killed = name.split("-")
        cluster.training = TrainingSettings(backend=backend, ranks=None if ranks == "default" else int(ranks))
        with cluster.enable_checkpoints(Location.parse(output_directory / "checkpoints")):
            marker_file = output_directory / name if killed else None
            weights, run_info = cluster.create_dataset(blocks, lambda block: block).train(
                partial(train_on_rank, CudaCheckBypass(), marker_file)
            )
        results[name] = {
            **run_info,
            "max_difference": float(np.abs(weights - single_process_model["weight0"]).max()),
            "sum": float(weights.sum()),
        }
    (output_directory / "results.json").write_text(json.dumps(results))


with closing(Cluster("ranks", Location.parse(output_directory / "scratch"), TrainingSettings())) as spark:
    main(spark)
