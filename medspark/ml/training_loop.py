"""The training loop of all networks, for any number of ranks.

An example's step is determined by its key and the epoch, and gradients are summed over the ranks. So any sharding of
the examples, balanced or not, takes the same steps as one process, and a run resumes from a checkpoint with no random
state to restore.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from medspark.core.arrays import Array
from medspark.core.errors import MedsparkError
from medspark.core.hashing import hash_to_uint64, rehash_keys
from medspark.core.progress import track_progress
from medspark.ml.partitioned_dataset import ProcessGroup
from medspark.ml.settings import OptimiserSettings
from medspark.workspace.safetensors_io import load_intact_state, save_state

log = logging.getLogger(__name__)

_HELD_OUT_BATCH_SIZE = 2048


class Chunk(NamedTuple):
    """Examples that this rank holds in memory together. It can be empty."""

    keys: Array
    loss: Callable[[Array, Array], Tensor]
    """Returns the summed loss of the examples at some indices, given a new key for each that determines its noise."""


class _TrainingState:
    """The mutable training state, in flat tensors. The module's parameters and gradients are views of them."""

    def __init__(self, module: nn.Module, group: ProcessGroup) -> None:
        parameters = list(module.to(group.device).parameters())
        self.tensors = torch.zeros(4, sum(p.numel() for p in parameters), device=group.device)
        self.weights, self.best_weights, self.momentum, self.second_moment = self.tensors
        self.weights.copy_(nn.utils.parameters_to_vector(parameters).detach())
        self.gradient = torch.zeros_like(self.weights)
        sizes = [p.numel() for p in parameters]
        for p, weights, gradient in zip(parameters, self.weights.split(sizes), self.gradient.split(sizes), strict=True):
            p.data, p.grad = weights.view_as(p), gradient.view_as(p)
        self.epoch = self.steps = self.epochs_without_gain = 0
        self.best_loss = np.inf
        self._group = group

    def step(self, settings: OptimiserSettings) -> None:
        """Take one AdamW step, at rate × annealing / (1 + steps / rate_decay)."""
        annealing = 1 - self.epoch / settings.epochs if settings.annealed else 1
        # The class `torch.optim.AdamW` calls this function, but first imports `torch._dynamo`: seconds on each rank.
        adam(
            [self.weights],
            [self.gradient],
            [self.momentum],
            [self.second_moment],
            [],
            [torch.tensor(float(self.steps), device=self.weights.device)],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=settings.rate * annealing / (1 + self.steps / settings.rate_decay),
            weight_decay=settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        self.steps += 1

    def save_checkpoint(self, name: str) -> None:
        if self._group.checkpoint_directory and self._group.rank == 0:
            counters = np.array([self.epoch, self.steps, self.epochs_without_gain, self.best_loss])
            arrays = {"tensors": self.tensors.cpu().numpy(), "counters": counters}
            save_state(self._group.checkpoint_directory / f"{name}.safetensors", arrays)

    def restore_checkpoint(self, name: str, progress_description: str) -> None:
        """Broadcast the state of rank 0 to every rank, after rank 0 has loaded its checkpoint if one exists."""
        group = self._group
        counters = np.array([0, 0, 0, np.inf])
        if group.rank:
            self.tensors.zero_()
            counters[:] = 0
        elif group.checkpoint_directory and (
            state := load_intact_state(group.checkpoint_directory / f"{name}.safetensors")
        ):
            arrays, _ = state
            self.tensors.copy_(torch.from_numpy(arrays["tensors"]))
            counters = arrays["counters"]
            log.info("%s: resuming after epoch %d", progress_description, counters[0])
        group.allreduce(self.tensors)
        counters = sum_over_ranks(counters, group)
        self.epoch, self.steps, self.epochs_without_gain, self.best_loss = *map(int, counters[:3]), float(counters[3])


def sum_over_ranks(values: Array, group: ProcessGroup) -> Array:
    """Return the sum of `values` over the ranks, in float64."""
    tensor = torch.tensor(values, dtype=torch.float64, device=group.device)
    group.allreduce(tensor)
    return tensor.cpu().numpy()


def count_over_ranks(count: int, group: ProcessGroup) -> int:
    """Return the sum of `count` over the ranks."""
    return int(sum_over_ranks(np.array([count]), group)[0])


def train_module(
    name: str,
    module: nn.Module,
    iter_training_chunks: Callable[[int], Iterable[Chunk]],
    iter_held_out_chunks: Callable[[], Iterable[Chunk]],
    settings: OptimiserSettings,
    group: ProcessGroup,
    seed: int,
    *,
    progress_description: str,
) -> int:
    """Train `module` in place with AdamW, and return the number of epochs.

    If `settings.patience` is positive and there are held-out examples, the module ends with its best epoch's weights.

    Parameters
    ----------
    name
        Seeds the batches and names the checkpoint, so a different name gives different weights.
    iter_training_chunks
        Returns the training examples of an epoch index. Every rank must get the same number of chunks.
    iter_held_out_chunks
        Returns the examples whose mean loss is used for early stopping.
    progress_description
        The label of the progress bar and of errors, such as "Training the autoencoder".
    """
    state = _TrainingState(module, group)
    state.restore_checkpoint(name, progress_description)
    with track_progress(progress_description, settings.epochs, "epochs at most") as report_progress:
        while state.epoch < settings.epochs and not 0 < settings.patience <= state.epochs_without_gain:
            module.train()
            for chunk in iter_training_chunks(state.epoch):
                _train_on_chunk(chunk, hash_to_uint64(seed, name, state.epoch), state, settings, group)
            if not torch.isfinite(state.weights).all():
                raise MedsparkError(
                    f"{progress_description} diverged: the weights are not finite. Lower its `rate` ({settings.rate})."
                )
            module.eval()
            loss = _compute_mean_loss(iter_held_out_chunks(), group) if settings.patience else None
            has_improved = loss is None or loss < state.best_loss * (1 - settings.min_gain)
            if loss is None or loss < state.best_loss:
                state.best_weights.copy_(state.weights)
            if loss is not None:
                state.best_loss = min(loss, state.best_loss)
            state.epochs_without_gain = 0 if has_improved else state.epochs_without_gain + 1
            state.epoch += 1
            state.save_checkpoint(name)
            report_progress(state.epoch)
    state.weights.copy_(state.best_weights)
    log.debug("%s: %d epochs, held-out loss %.4g", name, state.epoch, state.best_loss)
    return state.epoch


def _train_on_chunk(
    chunk: Chunk, salt: int, state: _TrainingState, settings: OptimiserSettings, group: ProcessGroup
) -> None:
    """Take a step for each batch. Its gradient is the mean over the examples of all ranks."""
    keys = rehash_keys(chunk.keys, salt)
    for indices, example_count in _iter_batches(keys, settings.batch, group):
        state.gradient.zero_()
        if len(indices):
            (chunk.loss(indices, keys[indices]) / example_count).backward()
        group.allreduce(state.gradient)
        state.step(settings)


def _iter_batches(keys: Array, batch_size: int, group: ProcessGroup) -> Iterator[tuple[Array, float]]:
    """For each step, yield this rank's indices into `keys` and the number of examples on all ranks.

    The keys are uniform 64-bit integers, and an example belongs to step ⌊key / 2⁶⁴ × step_count⌋. So a batch has
    `batch_size` examples on average, and its examples do not depend on the sharding.
    """
    step_count = -(-count_over_ranks(len(keys), group) // batch_size)
    if not step_count:
        return
    order = np.argsort(keys)
    local_counts = np.bincount(
        (((keys >> np.uint64(32)) * np.uint64(step_count)) >> np.uint64(32)).astype(np.int64), minlength=step_count
    )
    for indices, example_count in zip(
        np.split(order, np.cumsum(local_counts)[:-1]), sum_over_ranks(local_counts, group), strict=True
    ):
        if example_count:
            yield indices, float(example_count)


@torch.no_grad()
def _compute_mean_loss(chunks: Iterable[Chunk], group: ProcessGroup) -> float | None:
    """Return the mean loss per example over all ranks, or None if there are no examples."""
    sums = np.zeros(2)
    for chunk in chunks:
        order = np.argsort(chunk.keys)
        for start in range(0, len(order), _HELD_OUT_BATCH_SIZE):
            indices = order[start : start + _HELD_OUT_BATCH_SIZE]
            sums += float(chunk.loss(indices, chunk.keys[indices])), len(indices)
    loss, example_count = sum_over_ranks(sums, group)
    return float(loss / example_count) if example_count else None
