"""The Spark cluster of one job, and the Spark implementation of `PartitionedDataset`.

Spark distributes only small task descriptions. The Python workers read and write the arrays, so large data never passes
through the JVM.
"""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from math import ceil, log
from typing import Any

import safetensors.numpy
from pyspark import RDD, SparkContext

from medspark.core.arrays import Arrays
from medspark.core.location import Location
from medspark.core.progress import track_progress
from medspark.core.startup import freeze_imported_objects, import_in_background
from medspark.ml.partitioned_dataset import PartitionedDataset, ProcessGroup, Shard
from medspark.ml.settings import TrainingSettings
from medspark.spark.devices import check_executor_gpu
from medspark.spark.distributed.launcher import launch_training
from medspark.spark.distributed.placement import get_gpus_per_executor, plan_rank_placement
from medspark.spark.executors import await_executors
from medspark.spark.session import has_jvm, open_spark_context
from medspark.spark.task_errors import translate_spark_errors, wrap_task
from medspark.workspace.safetensors_io import encode_state

_BLOCKS_PER_TASK = 16
_REDUCE_FAN_IN = 32

_checkpoint_directories = ContextVar[Iterator[Location]]("checkpoints")
"""Yields one checkpoint directory for each training launch of this thread, in launch order."""


class Cluster:
    """The Spark context of one job. It starts on first use, and `close` deletes the `scratch` directory."""

    def __init__(self, name: str, scratch: Location, training: TrainingSettings) -> None:
        self.scratch, self.training = scratch, training
        self.stop_event = threading.Event()
        """When set, training in the driver's threads stops at its next step."""
        self.preload_modules: list[str] = []
        """Modules that the driver imports in the background while Spark starts."""
        self._name = name
        self._exit_stack = ExitStack()
        self._has_awaited_executors = False

    @cached_property
    def context(self) -> SparkContext:
        import_in_background(self.preload_modules)
        self._exit_stack.callback(self.scratch.delete_recursively)
        return self._exit_stack.enter_context(open_spark_context(self._name))

    @property
    def slot_count(self) -> int:
        """The number of concurrent tasks. The first access waits for a new application's executors to register."""
        if not self._has_awaited_executors:
            await_executors(self.context)
            self._has_awaited_executors = True
        return self.context.defaultParallelism

    def check_ranks(self) -> None:
        """Raise `UserError` early if the cluster cannot run `training.ranks` ranks, or cannot use its GPUs."""
        if (self.training.ranks or 1) > 1:
            plan_rank_placement(self.context, self.training)
        if has_jvm() and get_gpus_per_executor(self.context):
            self.map_items(lambda _: check_executor_gpu(), [None])

    def close(self) -> None:
        self._exit_stack.close()

    def create_dataset[T, U](self, items: Sequence[T], read: Callable[[T], U]) -> SparkDataset[U]:
        """Return a lazy dataset with one block per item. An executor computes each block as `read(item)`."""
        return SparkDataset(self, items, read)

    def parallelize_items[T](self, items: Sequence[T], task_count: int | None = None) -> RDD[T]:
        """Return an RDD of `items`, distributed round-robin over at most `task_count` partitions.

        The default is one partition per slot, or per `_BLOCKS_PER_TASK` items if that is more, because each task has a
        fixed overhead.
        """
        task_count = max(1, min(len(items), task_count or max(self.slot_count, len(items) // _BLOCKS_PER_TASK)))
        shards = [list(items[start_index::task_count]) for start_index in range(task_count)]
        return self.context.parallelize(shards, task_count).flatMap(_initialise_task)

    def map_items[T, U](
        self,
        function: Callable[[T], U],
        items: Sequence[T],
        *,
        task_count: int | None = None,
        report_progress: Callable[[int], None] = lambda completed_weight: None,
        get_weight: Callable[[T], int] = lambda item: 1,
    ) -> list[U]:
        """Call `function` on each item on the executors, and return the results in the order of `items`.

        `task_count` is passed to `parallelize_items`. `report_progress` is called periodically on the driver with the
        sum of `get_weight(item)` over the completed items.
        """
        if not items:
            return []
        completed_weight = self.context.accumulator(0)
        finished_event = threading.Event()

        def process_item(indexed_item: tuple[int, T]) -> tuple[int, U]:
            result = function(indexed_item[1])
            completed_weight.add(get_weight(indexed_item[1]))
            return indexed_item[0], result

        def poll_progress() -> None:
            while not finished_event.wait(0.25):
                report_progress(completed_weight.value)

        progress_thread = threading.Thread(target=poll_progress, daemon=True)
        progress_thread.start()
        try:
            with translate_spark_errors():
                results = dict(
                    self.parallelize_items(list(enumerate(items)), task_count).map(wrap_task(process_item)).collect()
                )
        finally:
            finished_event.set()
            progress_thread.join()
        return [results[index] for index in range(len(items))]

    @contextmanager
    def enable_checkpoints(self, directory: Location) -> Iterator[None]:
        """Make training in this block save to and resume from `directory`, which is deleted if the block succeeds."""
        with _checkpoint_directories.set(directory / str(index) for index in count()):
            yield
        directory.delete_recursively()


@dataclass(frozen=True)
class SparkDataset[T](PartitionedDataset[T]):
    """A dataset whose blocks are computed on the executors, as `read(item)` for each of `items`."""

    cluster: Cluster
    items: Sequence[Any]
    read: Callable[[Any], T]

    def map[U](self, function: Callable[[T], U]) -> SparkDataset[U]:
        read = self.read
        return SparkDataset(self.cluster, self.items, lambda item: function(read(item)))

    def collect(self) -> list[T]:
        return self.cluster.map_items(self.read, self.items)

    def reduce(self, combine: Callable[[T, T], Any]) -> T:
        blocks, combine = self.cluster.parallelize_items(self.items).map(wrap_task(self.read)), wrap_task(combine)
        depth = ceil(log(blocks.getNumPartitions(), _REDUCE_FAN_IN))
        with translate_spark_errors():
            return blocks.treeReduce(combine, depth) if depth > 1 else blocks.reduce(combine)

    def materialize_blocks(self: SparkDataset[Any]) -> SparkDataset[Arrays]:
        files = self.map(partial(_write_block, self.cluster.scratch)).collect()
        return SparkDataset(self.cluster, files, _read_block)

    def map_items[U](self, function: Callable[[Any], U], items: Sequence[Any], title: str = "") -> list[U]:
        with track_progress(title, len(items), "done") as report_progress:
            return self.cluster.map_items(
                function, items, task_count=4 * self.cluster.slot_count, report_progress=report_progress
            )

    def train[U](self, function: Callable[[Shard[T], ProcessGroup], U]) -> U:
        items, read = self.items, self.read

        def train_on_rank(group: ProcessGroup) -> U:
            return function([partial(read, item) for item in items[group.rank :: group.size]], group)

        cluster, checkpoint_directory = self.cluster, next(_checkpoint_directories.get(iter(())), None)
        with translate_spark_errors():
            return launch_training(
                cluster.context, train_on_rank, cluster.training, checkpoint_directory, cluster.stop_event
            )


def _initialise_task[T](shard: list[T]) -> list[T]:
    freeze_imported_objects()
    return shard


def _write_block(directory: Location, block: Arrays) -> Location:
    file = directory / f"{uuid.uuid4().hex}.safetensors"
    with file.open_writer() as output:
        output.write(encode_state(block))
    return file


def _read_block(file: Location) -> Arrays:
    return safetensors.numpy.load(file.read())
