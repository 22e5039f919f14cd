"""A common interface to the distributed backends, Horovod and torch.distributed.

Rank 0 serves the rendezvous, bound only to its executor's address. Every rank then joins the process group.
"""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol

from medspark.core.errors import UserError
from medspark.core.option_names import format_setting
from medspark.spark.session import override_environment

Allreduce = Callable[[Any], Any]

_COLLECTIVE_TIMEOUT_S = 1800  # The other ranks wait this long for one that is still reading its shard.


class Rank(NamedTuple):
    """One process of a distributed training run, with the addresses of all ranks."""

    global_rank: int
    hosts: list[str]
    """The address of each rank, in rank order. Ranks on the same host are adjacent."""
    interface: str
    on_gpus: bool

    @property
    def local_rank(self) -> int:
        return self.global_rank - self.hosts.index(self.hosts[self.global_rank])


class Backend(Protocol):
    def serve_rendezvous(self, rank: Rank) -> AbstractContextManager[int]:
        """Run the rendezvous server for the block, and yield its port."""

    def join_group(self, rank: Rank, port: int) -> AbstractContextManager[Allreduce]:
        """Join the process group through the rendezvous at `port`, and yield an in-place sum over all ranks."""


class Horovod:
    """NCCL between GPUs, if Horovod was built with it; Gloo otherwise."""

    @contextmanager
    def serve_rendezvous(self, rank: Rank) -> Iterator[int]:
        from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

        with RendezvousHTTPServer((rank.hosts[0], 0), RendezvousHandler, False) as server:
            server.init(self.assign_slots(rank))
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield server.server_address[1]
            finally:
                server.shutdown()

    @contextmanager
    def join_group(self, rank: Rank, port: int) -> Iterator[Allreduce]:
        import horovod.torch as hvd
        from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars

        variables = {
            **create_slot_env_vars(self.assign_slots(rank)[rank.global_rank]),
            **create_run_env_vars(rank.hosts[0], [rank.interface], str(port)),
            "HOROVOD_GLOO_TIMEOUT_SECONDS": "120",
        }
        with override_environment(variables):
            hvd.init()
            allreduce_sum = partial(hvd.allreduce_, op=hvd.Sum)
            # A Horovod build without NCCL also lacks CUDA, so it can reduce only CPU tensors.
            yield allreduce_sum if hvd.nccl_built() else lambda tensor: tensor.copy_(allreduce_sum(tensor.cpu()))
            hvd.shutdown()  # Skipped after an error: Spark then kills this worker, which unblocks the other ranks.

    @staticmethod
    def assign_slots(rank: Rank) -> list[Any]:
        from horovod.runner.common.util.hosts import HostInfo, get_host_assignments

        hosts = [HostInfo(host, slot_count) for host, slot_count in Counter(rank.hosts).items()]
        return list(get_host_assignments(hosts, len(rank.hosts)))


class Ddp:
    """torch.distributed: NCCL between GPUs and Gloo between CPUs."""

    @contextmanager
    def serve_rendezvous(self, rank: Rank) -> Iterator[int]:
        from torch.distributed import TCPStore

        listener = socket.create_server((rank.hosts[0], 0))  # TCPStore's own socket would listen on every interface.
        port = listener.getsockname()[1]
        store = TCPStore(
            rank.hosts[0], port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        yield store.port

    @contextmanager
    def join_group(self, rank: Rank, port: int) -> Iterator[Allreduce]:
        import torch.distributed as dist

        with override_environment({"GLOO_SOCKET_IFNAME": rank.interface, "NCCL_SOCKET_IFNAME": rank.interface}):
            dist.init_process_group(
                "nccl" if rank.on_gpus else "gloo",
                store=dist.TCPStore(rank.hosts[0], port),
                rank=rank.global_rank,
                world_size=len(rank.hosts),
                timeout=timedelta(seconds=_COLLECTIVE_TIMEOUT_S),
            )
            yield dist.all_reduce
            dist.destroy_process_group()


BACKENDS: dict[str, Backend] = {"horovod": Horovod(), "ddp": Ddp()}


def is_horovod_installed() -> bool:
    return find_spec("horovod") is not None


def choose_backend(setting: str, *, has_horovod: bool) -> Backend:
    """Return the backend for the `training.backend` value `setting`. `has_horovod` must hold for every rank."""
    if setting == "auto":
        return BACKENDS["horovod" if has_horovod else "ddp"]
    if setting == "horovod" and not has_horovod:
        alternative = format_setting("training.backend", "ddp")
        raise UserError(f"Horovod is not installed: run scripts/install-horovod.sh, or {alternative}.")
    return BACKENDS[setting]
