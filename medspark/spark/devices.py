"""Select the GPU of a task. Importing this module and calling `get_task_gpu_index` need neither pyspark nor torch."""

import os
import socket
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from medspark.core.errors import UserError
from medspark.core.gpus import AssignedGpu, select_device

_MAX_WORKERS = 1024


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def require_cuda(gpu_count: int) -> None:
    """Raise `UserError` if `gpu_count` is 0 on an executor with Spark GPUs, to prevent slow training on its CPUs."""
    if not gpu_count:
        raise UserError(
            "Spark has GPUs for the executors, but their torch finds no CUDA device: install a CUDA build "
            "of torch that matches the NVIDIA driver, or submit without spark.executor.resource.gpu.amount."
        )


def count_usable_gpus() -> int:
    """Return the GPU count, or 0 if torch cannot use the first GPU. Probing every GPU would allocate memory on each."""
    return 0 if select_device(0) == "cpu" else count_gpus()


def check_executor_gpu() -> None:
    """Raise UserError if this executor's torch finds no GPU, or cannot use the one that Spark assigned to the task."""
    require_cuda(count_gpus())
    if isinstance(index := _get_assigned_gpu(default_index=0), AssignedGpu):
        select_device(index)


def get_gpu_index(assigned: str | None, visible: str | None, local_rank: int) -> int:
    """Return the CUDA device index of the GPU that Spark assigned, or `local_rank` if it assigned none.

    `assigned` is Spark's address for the GPU, and `visible` is the value of CUDA_VISIBLE_DEVICES.
    """
    if assigned is None:
        return local_rank
    visible_names = [name.strip() for name in (visible or "").split(",")]
    return visible_names.index(assigned) if assigned in visible_names else int(assigned)


def get_task_gpu_index() -> int:
    """Return the GPU index for this process's encoder. The caller reduces it modulo the GPU count.

    This is the GPU that Spark assigned. Without Spark GPU resources, a host's workers get its GPUs round-robin.
    """
    return _get_assigned_gpu(default_index=_claim_worker_index()[0]) if _get_task_context() else 0


def activate_device(local_rank: int) -> str:
    """Make this rank's GPU the current device and return its torch name, or `cpu` if `select_device` falls back."""
    import torch

    device = select_device(_get_assigned_gpu(default_index=local_rank))
    if device != "cpu":
        torch.cuda.set_device(device)
    return device


def _get_task_context() -> Any:
    pyspark = sys.modules.get("pyspark")  # A process that has not imported pyspark is not running a task.
    return pyspark.TaskContext.get() if pyspark else None


def _get_assigned_gpu(default_index: int) -> int:
    gpu = _get_task_context().resources().get("gpu") if _get_task_context() else None
    index = get_gpu_index(gpu.addresses[0] if gpu else None, os.environ.get("CUDA_VISIBLE_DEVICES"), default_index)
    return AssignedGpu(index) if gpu else index


@cache
def _claim_worker_index() -> tuple[int, socket.socket]:
    """Return the lowest index that no other worker on this host holds, and the socket that reserves it.

    The socket is bound to a name in Linux's abstract namespace, which needs no file and is released whenever the
    process exits. It does not listen.
    """
    lock_socket = socket.socket(socket.AF_UNIX)
    for worker_index in range(_MAX_WORKERS):
        with suppress(OSError):
            lock_socket.bind(f"\0medspark-worker-{worker_index}")
            return worker_index, lock_socket
    return 0, lock_socket
