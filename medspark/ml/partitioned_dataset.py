"""The interfaces of distributed algorithms: a dataset in blocks, and a process group. `spark` implements them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from medspark.core.arrays import Arrays
from medspark.core.location import Location

if TYPE_CHECKING:
    from torch import Tensor


def _sum_over_one_rank(tensor: Tensor) -> None:
    """Do nothing: the sum over one rank is `tensor` itself."""


@dataclass(frozen=True)
class ProcessGroup:
    """One rank's view of the ranks that train together."""

    rank: int = 0
    size: int = 1
    allreduce: Callable[[Tensor], Any] = _sum_over_one_rank
    """Replaces a tensor with its sum over the ranks."""
    device: str = "cpu"
    checkpoint_directory: Location | None = None


type Shard[T] = Sequence[Callable[[], T]]
"""A rank's blocks, as functions that each read one block. It can be empty."""


class PartitionedDataset[T](Protocol):
    """A dataset partitioned into blocks, each of which fits in one worker's memory."""

    def map[U](self, function: Callable[[T], U]) -> PartitionedDataset[U]:
        """Return a lazy dataset that applies `function` to a block whenever the block is read."""

    def collect(self) -> Sequence[T]:
        """Return every block on the driver. Use it only for results that do not grow with the corpus."""

    def reduce(self, combine: Callable[[T, T], Any]) -> T:
        """Return the blocks combined into one by `combine`, which runs mostly on the executors."""

    def materialize_blocks(self: PartitionedDataset[Arrays]) -> PartitionedDataset[Arrays]:
        """Compute and store the blocks once, and return them, for an algorithm that reads them many times."""

    def map_items[Item, U](self, function: Callable[[Item], U], items: Sequence[Item], title: str = "") -> list[U]:
        """Return `function(item)` for each of `items`, computed on this dataset's executors."""

    def train[U](self, function: Callable[[Shard[T], ProcessGroup], U]) -> U:
        """Run `function` on every rank, each with its shard of the blocks, and return the result of rank 0."""


def sum_blocks(blocks: PartitionedDataset[Arrays]) -> Arrays:
    """Return the sum of each array over the blocks."""
    return blocks.reduce(lambda left, right: {name: left[name] + right[name] for name in left})
