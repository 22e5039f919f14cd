"""Run several training jobs concurrently, each in a driver thread.

One network is too small to saturate two cores, and the driver is idle while it waits for Spark. Training several
detectors concurrently therefore uses the cores better.
"""

import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from functools import partial

from pyspark import inheritable_thread_target
from threadpoolctl import threadpool_limits

from medspark.spark.cluster import Cluster
from medspark.spark.distributed.placement import plan_rank_placement

_CANCEL_INTERVAL_S = 0.2


def run_concurrently[T](cluster: Cluster, functions: Sequence[Callable[[], T]]) -> list[T]:
    """Call `functions` in threads, started in order, and return their results. An error or Ctrl-C cancels all of them.

    If training runs on the executors, each job occupies every rank, so the functions run sequentially.
    """
    core_count = os.process_cpu_count() or 1
    thread_count = min(len(functions), core_count)
    if thread_count == 1 or not plan_rank_placement(cluster.context, cluster.training).in_process:
        return [function() for function in functions]
    context, tag = cluster.context, f"medspark-{uuid.uuid4().hex}"

    def call_with_job_tag(function: Callable[[], T]) -> T:
        context.addJobTag(tag)
        return function()

    # Threads inherit the caller's job group and scheduler pool. The ignored warning concerns SparkSession tags.
    with warnings.catch_warnings(action="ignore"):
        targets = [inheritable_thread_target(partial(call_with_job_tag, function)) for function in functions]
    with _limit_native_threads(core_count // thread_count), ThreadPoolExecutor(thread_count) as pool:
        futures = list(map(pool.submit, targets))
        try:
            for future in as_completed(futures):
                future.result()
        except BaseException:
            cluster.stop_event.set()
            for future in futures:
                future.cancel()
            while wait([future for future in futures if future.running()], _CANCEL_INTERVAL_S).not_done:
                context.cancelJobsWithTag(tag)
            raise
    return [future.result() for future in futures]


@contextmanager
def _limit_native_threads(max_thread_count: int) -> Iterator[None]:
    """Limit each torch or BLAS call in the block to `max_thread_count` threads."""
    import torch

    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(min(max_thread_count, previous_thread_count))
    try:
        with threadpool_limits(min(max_thread_count, previous_thread_count), "blas"):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)
