"""Train the networks of every fold, on one rank's shard of the examples."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64, rehash_keys
from medspark.detectors.dnn.context import INPUT_WIDTH, compute_context_vectors
from medspark.detectors.dnn.rbm import Rbm
from medspark.detectors.dnn.settings import Settings
from medspark.detectors.fold_training import ExampleBuffer, build_held_out_mask, train_folds
from medspark.detectors.negative_sampling import sample_balanced_sets
from medspark.inputs.labels.targets import IGNORED, POSITIVE, Targets
from medspark.ml.layers import (
    MASKED_LOGIT,
    KeyedNoise,
    LayerStack,
    build_dense_layers,
    export_layers,
    make_generator,
    select_rows,
)
from medspark.ml.partitioned_dataset import ProcessGroup, Shard
from medspark.ml.settings import OptimiserSettings
from medspark.ml.shard_loader import ShardLoader
from medspark.ml.training_loop import Chunk, count_over_ranks, train_module

_RBM_LEARNING_RATE = 3e-4


class _NetworkTargets(NamedTuple):
    """The training targets of each network for each example."""

    training_mask: Array
    """(networks, examples): whether the network trains on the example."""
    target_posteriors: Array
    """(networks, examples, classes)"""
    logit_mask: Array
    """(networks, examples, classes): added to the logits, to exclude the ignored events."""


class _Batch(NamedTuple):
    """Each network's examples, padded to the same length: the tensors are (networks, batch, ...)."""

    inputs: Tensor
    target_posteriors: Tensor
    logit_mask: Tensor
    valid_mask: Tensor
    draw_noise: Callable[[int], Tensor]


class _FrameBuffer(ExampleBuffer):
    """A buffer of examples that is read by frame. Each row has an entry in `example_indices` and in `keys`."""

    def __init__(self, keys: Array, device: str, blocks: Sequence[Arrays]) -> None:
        super().__init__(blocks)
        self._device = device
        self._vectors = torch.from_numpy(self.rows).to(device) if self.rows.shape[1] == INPUT_WIDTH else None
        self.example_indices = np.repeat(self.examples, self.lengths)
        frame_indices = np.arange(len(self.rows)) - np.repeat(self.starts, self.lengths)
        self.keys = rehash_keys(keys[self.example_indices] + frame_indices.astype(np.uint64), 0)

    def get_inputs(self, rows: Array) -> Tensor:
        if self._vectors is not None:
            return select_rows(self._vectors, rows).float()
        video_indices = np.searchsorted(self.ends, rows, side="right")
        vectors = compute_context_vectors(self.rows, rows, self.starts[video_indices], self.ends[video_indices] - 1)
        return torch.from_numpy(vectors).to(self._device)


def train_networks(
    shard: Shard[Arrays], group: ProcessGroup, folds: Sequence[Targets], settings: Settings, seed: int
) -> list[Arrays]:
    """Return the arrays of a trained model for each of `folds`. `shard` holds blocks from `pack_examples`."""
    loader = ShardLoader(shard, group, partial(_FrameBuffer, folds[0].keys, group.device), settings.memory_mb, seed)
    train_fold = partial(_train_fold, loader, KeyedNoise(seed, group.device), settings, seed, group)
    return train_folds(train_fold, folds, name="dnn", progress_description="Training the dnn network")


def _train_fold(
    loader: ShardLoader[_FrameBuffer],
    noise: KeyedNoise,
    settings: Settings,
    seed: int,
    group: ProcessGroup,
    targets: Targets,
    *,
    name: str,
    progress_description: str,
) -> Arrays:
    network_targets = (
        _build_shared_targets(targets) if settings.networks == "shared" else _build_per_event_targets(targets, seed)
    )
    network_count, _, class_count = network_targets.target_posteriors.shape
    networks = LayerStack(
        build_dense_layers(network_count, (INPUT_WIDTH, *settings.layers, class_count), make_generator(seed, "dnn"))
    ).to(group.device)
    is_held_out = build_held_out_mask(targets, settings, seed)

    def iter_chunks(compute_loss: Callable[[_Batch], Tensor], example_mask: Array, epoch: int = 0) -> Iterator[Chunk]:
        for frames in loader.iter_buffers(epoch):
            yield _build_chunk(
                frames,
                network_targets._replace(training_mask=network_targets.training_mask & example_mask),
                compute_loss,
                noise,
                group.device,
            )

    def compute_cross_entropy(batch: _Batch) -> Tensor:
        inputs = batch.inputs
        if settings.noise and networks.training:
            inputs = inputs * (batch.draw_noise(INPUT_WIDTH) >= settings.noise) / (1 - settings.noise)
        return -(batch.target_posteriors * torch.log_softmax(networks(inputs) + batch.logit_mask, dim=2)).sum(dim=2)

    def compute_contrastive_divergence(rbm: Rbm, depth: int, batch: _Batch) -> Tensor:
        with torch.no_grad():
            visible = networks.compute_hidden(batch.inputs, depth)
        return rbm(visible, batch.draw_noise(settings.layers[depth]))

    batch_size = settings.batch * network_count
    for depth, layer in enumerate(networks.layers[:-1] if settings.rbm_epochs else ()):
        rbm = Rbm(layer, gaussian=depth == 0)
        optimiser_settings = OptimiserSettings(
            epochs=settings.rbm_epochs, batch=batch_size, rate=_RBM_LEARNING_RATE, patience=0
        )
        iter_training_chunks = partial(iter_chunks, partial(compute_contrastive_divergence, rbm, depth), ~is_held_out)
        train_module(
            f"{name}-rbm-{depth + 1}",
            rbm,
            iter_training_chunks,
            list,
            optimiser_settings,
            group,
            seed,
            progress_description=f"{progress_description}, pretraining layer {depth + 1}",
        )
    iter_training_chunks = partial(iter_chunks, compute_cross_entropy, ~is_held_out)
    iter_held_out_chunks = partial(iter_chunks, compute_cross_entropy, is_held_out)
    row_count = count_over_ranks(
        sum(len(chunk.keys) for chunk in iter_training_chunks(0)) if settings.steps else 0, group
    )
    # Scale the row count to all examples, so that a fold trains for as many epochs as the final fit.
    labelled_fraction = targets.label_matrix.any(axis=1).mean()
    optimiser_settings = settings.model_copy(update={"batch": batch_size}).limit_epochs(
        round(row_count / labelled_fraction)
    )
    train_module(
        name,
        networks,
        iter_training_chunks,
        iter_held_out_chunks,
        optimiser_settings,
        group,
        seed,
        progress_description=progress_description,
    )
    return {**export_layers(networks.layers), "events": np.array(len(targets.events))}


def _build_shared_targets(targets: Targets) -> _NetworkTargets:
    """Return targets with a class per event, and one for background if there is any.

    An example of two events has a target of 0.5 for each.
    """
    is_member, is_ignored = targets.label_matrix == POSITIVE, targets.label_matrix == IGNORED
    if targets.background.any() or len(targets.events) == 1:
        is_member = np.column_stack([is_member, targets.background])
        is_ignored = np.column_stack([is_ignored, np.zeros(len(is_ignored), bool)])
    target_posteriors = is_member / np.maximum(is_member.sum(axis=1, keepdims=True), 1)
    return _NetworkTargets(
        training_mask=is_member.any(axis=1)[None],
        target_posteriors=target_posteriors[None].astype(np.float32),
        logit_mask=is_ignored[None] * np.float32(MASKED_LOGIT),
    )


def _build_per_event_targets(targets: Targets, seed: int) -> _NetworkTargets:
    """Return targets for one network per event: its positives against the same number of negatives."""
    positive, keys = (targets.label_matrix == POSITIVE).T, targets.keys
    training_mask = positive.copy()
    for event in range(len(training_mask)):
        sets = sample_balanced_sets(targets, keys, event, 1, seed)
        training_mask[event, sets.pool[sets.draws[0]]] = True
    target_posteriors = np.stack([positive, ~positive], axis=2).astype(np.float32)
    return _NetworkTargets(
        training_mask=training_mask, target_posteriors=target_posteriors, logit_mask=np.zeros_like(target_posteriors)
    )


def _build_chunk(
    frames: _FrameBuffer,
    network_targets: _NetworkTargets,
    compute_loss: Callable[[_Batch], Tensor],
    noise: KeyedNoise,
    device: str,
) -> Chunk:
    """Return a chunk with an item for each pair of a network and a frame that it trains on."""
    rows_by_network = [
        np.flatnonzero(training_mask[frames.example_indices]) for training_mask in network_targets.training_mask
    ]
    network_count = len(rows_by_network)
    network_indices = np.repeat(np.arange(network_count), list(map(len, rows_by_network)))
    rows = np.concatenate(rows_by_network)

    def compute_summed_loss(batch_indices: Array, keys: Array) -> Tensor:
        order = np.argsort(network_indices[batch_indices], kind="stable")
        sizes = np.bincount(network_indices[batch_indices], minlength=network_count)
        valid_mask = np.arange(sizes.max()) < sizes[:, None]
        slots = np.zeros(valid_mask.shape, np.int64)
        slots[valid_mask] = order
        batch_rows = rows[batch_indices[slots]]
        target_indices = np.arange(network_count)[:, None], frames.example_indices[batch_rows]
        batch = _Batch(
            inputs=frames.get_inputs(batch_rows.ravel()).view(*slots.shape, INPUT_WIDTH),
            target_posteriors=torch.from_numpy(network_targets.target_posteriors[target_indices]).to(device),
            logit_mask=torch.from_numpy(network_targets.logit_mask[target_indices]).to(device),
            valid_mask=torch.from_numpy(valid_mask).to(device),
            draw_noise=lambda width: noise(keys[slots].ravel(), width).view(*slots.shape, width),
        )
        return (compute_loss(batch) * batch.valid_mask).sum()

    return Chunk(
        keys=rehash_keys(frames.keys[rows] + network_indices.astype(np.uint64), hash_to_uint64("network")),
        loss=compute_summed_loss,
    )
