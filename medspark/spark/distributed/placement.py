"""Choose the number and location of training ranks, and check that the cluster can run them concurrently."""

import time
from typing import Any, NamedTuple

from pyspark import SparkContext

from medspark.core.errors import UserError
from medspark.core.option_names import format_setting
from medspark.ml.settings import TrainingSettings
from medspark.spark.devices import count_usable_gpus
from medspark.spark.distributed.backends import choose_backend, is_horovod_installed
from medspark.spark.executors import (
    count_executors,
    get_expected_executor_count,
    get_startup_deadline,
    has_dynamic_allocation,
    is_embedded,
)


class Placement(NamedTuple):
    rank_count: int
    in_process: bool
    gpus_per_executor: int


def plan_rank_placement(context: SparkContext, settings: TrainingSettings, *, min_timeout_s: float = 0) -> Placement:
    """Return the number of ranks, and whether they run in the driver's process.

    Waits for executors until the startup deadline, or for `min_timeout_s` seconds if that is later. Raises `UserError`
    if the ranks do not fit, because Spark itself would wait ten minutes for slots.
    """
    gpus_per_executor, rank_count = get_gpus_per_executor(context), settings.ranks
    if not gpus_per_executor:
        rank_count = rank_count or max(1, count_usable_gpus() if is_embedded(context) else 0)
        if rank_count == 1:
            return Placement(rank_count=1, in_process=True, gpus_per_executor=0)
    if rank_count != 1 and has_dynamic_allocation(context):
        raise UserError(
            "Training on several ranks needs a fixed set of executors: "
            f"submit with --conf spark.dynamicAllocation.enabled=false, or {format_setting('training.ranks', 1)}."
        )
    if rank_count == 1:
        return Placement(rank_count=1, in_process=False, gpus_per_executor=gpus_per_executor)
    slot_count = _wait_for_slots(context, gpus_per_executor, rank_count, min_timeout_s)
    rank_count = rank_count or max(slot_count, 1)
    if rank_count > slot_count:
        unit = "GPUs" if gpus_per_executor else "task slots"
        raise UserError(
            f"Training needs {rank_count} {unit} concurrently, but Spark has {slot_count}: "
            f"add executors, or {format_setting('training.ranks', max(slot_count, 1))}."
        )
    if rank_count > 1:
        choose_backend(settings.backend, has_horovod=is_horovod_installed())  # Raises if the backend is not installed.
    return Placement(rank_count=rank_count, in_process=False, gpus_per_executor=gpus_per_executor)


def get_gpus_per_executor(context: SparkContext) -> int:
    return int(context.getConf().get("spark.executor.resource.gpu.amount", "0"))


def _wait_for_slots(
    context: SparkContext, gpus_per_executor: int, required_slot_count: int | None, min_timeout_s: float
) -> int:
    """Return the slot count once it is sufficient, every executor has registered, or the deadline has passed."""
    scala_context: Any = context._jsc.sc()
    min_deadline = time.time() + min_timeout_s
    expected_count = get_expected_executor_count(context)
    while True:
        executor_count = count_executors(context)
        slot_count = scala_context.maxNumConcurrentTasks(
            scala_context.resourceProfileManager().defaultResourceProfile()
        )
        slot_count = min(slot_count, executor_count * gpus_per_executor) if gpus_per_executor else slot_count
        deadline = max(
            get_startup_deadline(context, executors_required=bool(expected_count) or not executor_count), min_deadline
        )
        if (
            (required_slot_count and slot_count >= required_slot_count)
            or (expected_count and executor_count >= expected_count)
            or time.time() > deadline
        ):
            return int(slot_count)
        time.sleep(0.2)
