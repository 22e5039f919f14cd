"""Train the stacked denoising autoencoder (Vincent et al., 2010)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from medspark.core.arrays import Array, Arrays
from medspark.detectors.bow.settings import SdaeSettings
from medspark.features.layout import SEGMENT_WIDTH
from medspark.ml.layers import (
    KeyedNoise,
    Layer,
    LayerStack,
    build_dense_layers,
    export_layers,
    make_generator,
    select_rows,
)
from medspark.ml.partitioned_dataset import ProcessGroup, Shard
from medspark.ml.sampling import build_point_block, concatenate_blocks
from medspark.ml.settings import OptimiserSettings
from medspark.ml.training_loop import Chunk, count_over_ranks, train_module

_HELD_OUT_MODULUS = 10


def train_sdae(shard: Shard[Arrays], group: ProcessGroup, *, settings: SdaeSettings, seed: int) -> Arrays:
    """Train the autoencoder on `shard`'s blocks of keyed segments, and return the encoder's weights and biases.

    Each layer is pretrained to denoise the output of the previous one. Then the whole stack is trained to denoise the
    input.
    """
    block = concatenate_blocks([build_point_block([], SEGMENT_WIDTH, seed), *(read_block() for read_block in shard)])
    keys, features = block["keys"], torch.from_numpy(block["rows"]).to(group.device)
    is_held_out = (keys % np.uint64(_HELD_OUT_MODULUS) == 0) & (settings.patience > 0)
    noise, segment_count = KeyedNoise(seed, group.device), count_over_ranks(len(keys), group)
    widths = (SEGMENT_WIDTH, *settings.layers)
    generator = make_generator(seed, "sdae")
    encoders, decoders = _initialise_layers(widths, generator), _initialise_layers(widths[::-1], generator)

    def fit_layers(
        name: str,
        progress_description: str,
        layers: Sequence[Layer],
        inputs: Tensor,
        optimiser_settings: OptimiserSettings,
    ) -> None:
        network = LayerStack(layers)

        def build_chunks(row_indices: Array) -> list[Chunk]:
            def compute_loss(batch_indices: Array, noise_keys: Array) -> Tensor:
                clean = select_rows(inputs, row_indices[batch_indices])
                corrupted = clean * (noise(noise_keys, clean.shape[1]) >= settings.noise)
                output = network(corrupted[None]).squeeze(0)
                if inputs is features:
                    return nn.functional.mse_loss(output, clean, reduction="sum")
                # KL divergence, not cross-entropy: relative improvement needs a loss that can reach zero.
                entropy = torch.special.entr(clean).sum() + torch.special.entr(1 - clean).sum()
                return torch.sub(
                    nn.functional.binary_cross_entropy_with_logits(output, clean, reduction="sum"), entropy
                )

            return [Chunk(keys=keys[row_indices], loss=compute_loss)]

        training_chunks, held_out_chunks = (
            build_chunks(np.flatnonzero(~is_held_out)),
            build_chunks(np.flatnonzero(is_held_out)),
        )
        optimiser_settings = optimiser_settings.limit_epochs(segment_count)
        train_module(
            name,
            network,
            lambda epoch: training_chunks,
            lambda: held_out_chunks,
            optimiser_settings,
            group,
            seed,
            progress_description=progress_description,
        )

    if settings.pretrain_epochs:
        inputs = features
        optimiser_settings = settings.model_copy(update={"epochs": settings.pretrain_epochs})
        for depth, (encoder, decoder) in enumerate(zip(encoders, reversed(decoders), strict=True), start=1):
            fit_layers(
                f"sdae-layer-{depth}",
                f"Training the autoencoder (layer {depth})",
                [encoder, decoder],
                inputs,
                optimiser_settings,
            )
            with torch.no_grad():
                inputs = torch.sigmoid(encoder(inputs[None]))[0]
    fit_layers("sdae", "Training the autoencoder", [*encoders, *decoders], features, settings)
    # There is one network, so the saved weights are (inputs, outputs) and the biases (outputs,).
    return {name: array[0] if "weight" in name else array[0, 0] for name, array in export_layers(encoders).items()}


def _initialise_layers(widths: Sequence[int], generator: torch.Generator) -> list[Layer]:
    """Return layers with the weights that a seed gives `nn.Linear`, which draws them as (outputs, inputs)."""
    layers = build_dense_layers(1, widths, generator)
    for layer in layers:
        _, input_width, output_width = layer.weight.shape
        layer.weight.data = layer.weight.data.view(1, output_width, input_width).mT.contiguous()
    return layers
