"""Choose between a GPU and the CPU, by running a kernel on the GPU. torch is imported on first use."""

import logging
import warnings
from functools import cache

from medspark.core.errors import UserError

log = logging.getLogger(__name__)


class AssignedGpu(int):
    """The CUDA index of a GPU that Spark assigned to the task. There is no fallback to the CPU for it."""


@cache
def find_cuda_error(gpu_index: int) -> str | None:
    """Return why torch cannot use the GPU, or None if it can.

    `torch.cuda.device_count` only queries NVML. An outdated driver fails when CUDA is initialized, and an unsupported
    compute capability fails when the first kernel is launched.
    """
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warnings repeat the error
            torch.ones(1, device=f"cuda:{gpu_index}").add(1).item()
    except Exception as error:  # RuntimeError, AssertionError or DeferredCudaCallError, depending on the build
        first_line = str(error).strip().partition("\n")[0]
        return f"torch {torch.__version__} cannot use GPU {gpu_index} ({first_line.rstrip('.')})"
    return None


@cache
def warn_cpu_fallback(cuda_error: str) -> None:
    """Log the fallback, once per process for each `cuda_error`."""
    log.warning("%s, so the CPU is used. Install a torch build that supports this GPU and its driver.", cuda_error)


def select_device(gpu_index: int) -> str:
    """Return torch's name for GPU `gpu_index`, modulo the GPU count, or `cpu` if there is none or it is unusable.

    Raises
    ------
    UserError
        If `gpu_index` is an `AssignedGpu` that torch cannot use.
    """
    import torch

    if not (gpu_count := torch.cuda.device_count()):
        return "cpu"
    if not (cuda_error := find_cuda_error(gpu_index % gpu_count)):
        return f"cuda:{gpu_index % gpu_count}"
    if isinstance(gpu_index, AssignedGpu):
        raise UserError(
            f"{cuda_error}, which Spark assigned to the task: install a torch build that supports this GPU and its "
            "driver, or submit without spark.executor.resource.gpu.amount."
        )
    warn_cpu_fallback(cuda_error)
    return "cpu"
