"""Run a training function on every rank: in process for one rank, and in Spark barrier tasks for several."""

import ipaddress
import json
import logging
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from functools import partial
from threading import Event
from typing import NamedTuple

import psutil
from pyspark import BarrierTaskContext, SparkContext
from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

from medspark.core.errors import MedsparkError
from medspark.core.gpus import find_cuda_error, warn_cpu_fallback
from medspark.core.location import Location
from medspark.ml.partitioned_dataset import ProcessGroup
from medspark.ml.settings import TrainingSettings
from medspark.spark.devices import activate_device, count_gpus, require_cuda
from medspark.spark.distributed.backends import Allreduce, Rank, choose_backend, is_horovod_installed
from medspark.spark.distributed.placement import plan_rank_placement
from medspark.spark.task_errors import JOB_FAILURES, find_task_error, wrap_partition_task

log = logging.getLogger(__name__)

_MAX_LAUNCH_ATTEMPTS = 3
_EXECUTOR_REPLACEMENT_TIMEOUT_S = 120


def launch_training[T](
    context: SparkContext,
    function: Callable[[ProcessGroup], T],
    settings: TrainingSettings,
    checkpoint_directory: Location | None,
    stop_event: Event,
) -> T:
    """Call `function` on every rank, and return the result of rank 0.

    If a rank is lost, all ranks restart from the last checkpoint in `checkpoint_directory`. Setting `stop_event`
    cancels in-process training at its next step.
    """
    for attempt in range(1, _MAX_LAUNCH_ATTEMPTS + 1):
        placement = plan_rank_placement(
            context, settings, min_timeout_s=_EXECUTOR_REPLACEMENT_TIMEOUT_S if attempt > 1 else 0
        )
        if placement.in_process:
            return function(
                ProcessGroup(
                    allreduce=partial(_raise_if_cancelled, stop_event),
                    device=activate_device(0),
                    checkpoint_directory=checkpoint_directory,
                )
            )
        tasks = context.parallelize(range(placement.rank_count), placement.rank_count)
        if placement.rank_count == 1:
            ranks = tasks.mapPartitions(wrap_partition_task(partial(_run_single_rank, function, checkpoint_directory)))
        else:
            ranks = tasks.barrier().mapPartitions(
                wrap_partition_task(partial(_run_rank, function, checkpoint_directory, settings.backend))
            )
        if placement.gpus_per_executor and float(context.getConf().get("spark.task.resource.gpu.amount", "0")) != 1:
            # Other stages may share a GPU or use none. Each rank needs exclusive use of one.
            cpu_count = int(context.getConf().get("spark.task.cpus", "1"))
            request = TaskResourceRequests().cpus(cpu_count).resource("gpu", 1)
            ranks = ranks.withResources(ResourceProfileBuilder().require(request).build)
        try:
            ((result, cuda_errors),) = ranks.collect()
        except JOB_FAILURES as error:
            if attempt == _MAX_LAUNCH_ATTEMPTS or isinstance(find_task_error(error), MedsparkError):
                raise
            log.warning("A rank was lost; training resumes from its last checkpoint.")
            continue
        for cuda_error in cuda_errors:  # The ranks' own warnings only reach the executors' logs.
            warn_cpu_fallback(cuda_error)
        return result
    raise AssertionError


def _raise_if_cancelled(stop_event: Event, tensor: object) -> None:
    """The allreduce of a single rank: it sums nothing, and every step calls it, so it is the cancellation point."""
    if stop_event.is_set():
        raise CancelledError


class _RankLostError(Exception):
    """A collective operation failed, which means that another rank has exited."""


def _call_allreduce(allreduce: Allreduce, tensor: object) -> None:
    try:
        allreduce(tensor)
    except Exception as error:  # Each backend raises its own exception types.
        raise _RankLostError from error


def _call_training_function[T](function: Callable[[ProcessGroup], T], group: ProcessGroup) -> T:
    """Call `function`. An unexpected error becomes a `MedsparkError`, which `launch_training` does not retry."""
    try:
        return function(group)
    except _RankLostError, MedsparkError, OSError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise MedsparkError(f"Training failed on rank {group.rank} ({reason}).") from error


def _run_single_rank[T](
    function: Callable[[ProcessGroup], T], checkpoint_directory: Location | None, _: object
) -> Iterator[tuple[T, list[str]]]:
    require_cuda(count_gpus())
    group = ProcessGroup(device=activate_device(0), checkpoint_directory=checkpoint_directory)
    yield _call_training_function(function, group), []


class _Peer(NamedTuple):
    """The data that each rank sends to the others before they form the process group."""

    host: str
    partition: int
    gpu_count: int
    has_horovod: bool


def _run_rank[T](
    function: Callable[[ProcessGroup], T], checkpoint_directory: Location | None, backend_setting: str, _: object
) -> Iterator[tuple[T, list[str]]]:
    """Train as one rank. Rank 0 yields the result, and the errors that made the ranks fall back to the CPU."""
    task = BarrierTaskContext.get()
    if task.resources().get("gpu"):
        require_cuda(count_gpus())
    address = socket.gethostbyname(task.getTaskInfos()[task.partitionId()].address.partition(":")[0])
    local_peer = _Peer(
        host=address, partition=task.partitionId(), gpu_count=count_gpus(), has_horovod=is_horovod_installed()
    )
    peers = sorted(_Peer(*json.loads(peer)) for peer in task.allGather(json.dumps(local_peer)))
    global_rank, hosts = peers.index(local_peer), [peer.host for peer in peers]
    backend = choose_backend(backend_setting, has_horovod=all(peer.has_horovod for peer in peers))
    # Without Spark GPU resources, a host's ranks use GPUs only if the host has one per rank.
    on_gpus = all(peer.gpu_count >= (1 if task.resources().get("gpu") else hosts.count(peer.host)) for peer in peers)
    rank = Rank(global_rank=global_rank, hosts=hosts, interface=_find_interface(address), on_gpus=on_gpus)
    device = activate_device(rank.local_rank) if on_gpus else "cpu"
    cuda_errors: list[str] = []
    if on_gpus:  # All ranks must use one kind of device, so one unusable GPU moves them all to the CPU.
        local_error = find_cuda_error(rank.local_rank) if device == "cpu" else None
        if cuda_errors := sorted(filter(None, task.allGather(local_error or ""))):
            rank, device = rank._replace(on_gpus=False), "cpu"
    with ExitStack() as stack:
        port = stack.enter_context(backend.serve_rendezvous(rank)) if global_rank == 0 else 0
        with backend.join_group(rank, max(map(int, task.allGather(str(port))))) as allreduce:
            checked_allreduce = partial(_call_allreduce, allreduce)
            group = ProcessGroup(
                rank=global_rank,
                size=len(hosts),
                allreduce=checked_allreduce,
                device=device,
                checkpoint_directory=checkpoint_directory,
            )
            result = _call_training_function(function, group)
        task.barrier()  # Keep the rendezvous server running until every rank has finished.
    if global_rank == 0:
        yield result, cuda_errors


def _find_interface(address: str) -> str:
    """Return the network interface that has `address`, or else the one with the smallest subnet that contains it."""
    candidates = [
        (entry.address == address, network.prefixlen, name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
        and ipaddress.ip_address(address)
        in (network := ipaddress.ip_network(f"{entry.address}/{entry.netmask}", False))
    ]
    if not candidates:
        raise MedsparkError(f"No network interface of the executor has address {address}: set its SPARK_LOCAL_IP.")
    return max(candidates)[2]
