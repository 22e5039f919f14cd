"""A GPU that NVML lists and CUDA cannot use. Only the count is mocked: torch really fails on the missing device."""

from threading import Event
from types import SimpleNamespace

import pytest
import torch

from medspark.core.errors import UserError
from medspark.ml.settings import TrainingSettings
from medspark.spark import devices
from medspark.spark.distributed.launcher import launch_training
from medspark.spark.distributed.placement import plan_rank_placement

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a usable GPU")


@pytest.fixture(autouse=True)
def unusable_gpus(monkeypatch):
    from medspark.core.gpus import warn_cpu_fallback

    warn_cpu_fallback.cache_clear()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def test_activate_device_falls_back_to_cpu_and_warns_once(caplog):
    assert [devices.activate_device(0), devices.activate_device(0)] == ["cpu", "cpu"]
    (message,) = caplog.messages
    assert "cannot use GPU 0" in message and "the CPU is used" in message


def test_activate_device_raises_when_assigned_gpu_is_unusable(monkeypatch):
    task = SimpleNamespace(resources=lambda: {"gpu": SimpleNamespace(addresses=["1"])})
    monkeypatch.setattr(devices, "_get_task_context", lambda: task)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(UserError, match=r"cannot use GPU 1 .* Spark assigned"):
        devices.activate_device(0)
    with pytest.raises(UserError, match=r"cannot use GPU 1 .* Spark assigned"):
        devices.check_executor_gpu()


def test_unusable_gpus_add_no_ranks(spark):
    assert plan_rank_placement(spark, TrainingSettings()) == (1, True, 0)


def test_ranks_fall_back_to_cpu_together(spark, caplog):
    class ListedGpus:
        """A worker that unpickles this lists two GPUs, until `get_devices` restores the function."""

        def __reduce__(self):
            return exec, ("import torch; torch.cuda.device_count = lambda count=torch.cuda.device_count: 2", {})

    def get_devices(group, listed_gpus=ListedGpus()):  # noqa: B008
        (torch.cuda.device_count,) = torch.cuda.device_count.__defaults__
        group.allreduce(rank_count := torch.ones(1, device=group.device))
        return group.device, rank_count.item()

    assert launch_training(spark, get_devices, TrainingSettings(ranks=2, backend="ddp"), None, Event()) == ("cpu", 2)
    assert ["the CPU is used" in message for message in caplog.messages] == [True, True]
