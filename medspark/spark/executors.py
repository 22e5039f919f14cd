"""Count an application's executors, and wait for those that are still starting."""

import logging
import re
import time

from pyspark import SparkContext

log = logging.getLogger(__name__)

# Timeouts from the application's start: when more executors are possible, and when more are required.
_OPTIONAL_EXECUTOR_TIMEOUT_S, _REQUIRED_EXECUTOR_TIMEOUT_S = 20, 180
# Executors start together, so waiting ends after this interval without a registration, in the same two cases.
_OPTIONAL_EXECUTOR_GAP_S, _REQUIRED_EXECUTOR_GAP_S = 3, 20


def await_executors(context: SparkContext) -> None:
    """Wait until all executors have registered or a timeout expires. Until they register, Spark reports two cores."""
    expected_count = get_expected_executor_count(context)
    registered_count, last_registration_time = count_executors(context), time.time()
    if context.getConf().contains("spark.default.parallelism") or (
        expected_count is not None and registered_count >= expected_count
    ):
        return
    if not registered_count:
        log.info("Waiting for Spark's executors")
    max_gap_s = _REQUIRED_EXECUTOR_GAP_S if expected_count else _OPTIONAL_EXECUTOR_GAP_S
    while time.time() < get_startup_deadline(context, executors_required=bool(expected_count) or not registered_count):
        time.sleep(0.1)
        if (current_count := count_executors(context)) > registered_count:
            registered_count, last_registration_time = current_count, time.time()
        if registered_count and (
            (expected_count and registered_count >= expected_count) or time.time() - last_registration_time > max_gap_s
        ):
            return


def get_startup_deadline(context: SparkContext, *, executors_required: bool) -> float:
    """Return the Unix time at which waiting for the application's initial executors ends."""
    timeout_s = _REQUIRED_EXECUTOR_TIMEOUT_S if executors_required else _OPTIONAL_EXECUTOR_TIMEOUT_S
    return context.startTime / 1000 + timeout_s


def count_executors(context: SparkContext) -> int:
    return 1 if is_embedded(context) else context._jsc.sc().getExecutorIds().size()


def get_expected_executor_count(context: SparkContext) -> int | None:
    """Return the number of executors that the application requested, or None if it accepts all available ones."""
    conf = context.getConf()
    if is_embedded(context):
        return 1
    if has_dynamic_allocation(context):  # Further executors start only when tasks are pending.
        keys = ("dynamicAllocation.minExecutors", "dynamicAllocation.initialExecutors", "executor.instances")
        return max(int(conf.get(f"spark.{key}", "0")) for key in keys)
    if match := re.match(r"local-cluster\[\s*(\d+)", str(context.master)):
        return int(match[1])
    if conf.contains("spark.cores.max") and conf.contains("spark.executor.cores"):
        return int(conf.get("spark.cores.max", "")) // int(conf.get("spark.executor.cores", ""))
    return int(conf.get("spark.executor.instances", "0")) or None


def is_embedded(context: SparkContext) -> bool:
    return bool(re.match(r"local(\[|$)", str(context.master)))


def has_dynamic_allocation(context: SparkContext) -> bool:
    return context.getConf().get("spark.dynamicAllocation.enabled", "false").lower() == "true"
