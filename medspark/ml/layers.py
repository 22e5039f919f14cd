"""Torch components that are identical on every rank and device: seeded layers and keyed noise."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import hash_to_uint64

MASKED_LOGIT = -1e4
"""A logit that excludes its class from a softmax."""

_NOISE_OFFSET_COUNT = 1 << 20


def make_generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(hash_to_uint64(seed, name) >> 1)


class Layer(nn.Module):
    """A batched linear layer of several networks: (networks, batch, inputs) → (networks, batch, outputs)."""

    def __init__(
        self, network_count: int, input_width: int, output_width: int, generator: torch.Generator, gain: float = 1.0
    ) -> None:
        super().__init__()
        bound = gain * (6 / (input_width + output_width)) ** 0.5  # Glorot's initialisation
        self.weight = nn.Parameter(
            torch.empty(network_count, input_width, output_width).uniform_(-bound, bound, generator=generator)
        )
        self.bias = nn.Parameter(torch.zeros(network_count, 1, output_width))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, inputs, self.weight)


class LayerStack(nn.Module):
    """The layers of several networks of one shape, with a sigmoid between each layer and the next."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        super().__init__()
        self._layers = nn.ModuleList(layers)

    @property
    def layers(self) -> list[Layer]:
        return cast(list[Layer], list(self._layers))

    def compute_hidden(self, inputs: Tensor, depth: int) -> Tensor:
        """Return the activations after the first `depth` layers."""
        for layer in self.layers[:depth]:
            inputs = torch.sigmoid_(layer(inputs))
        return inputs

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the last layer's output, before any activation."""
        return self.layers[-1](self.compute_hidden(inputs, -1))


def build_dense_layers(network_count: int, widths: Sequence[int], generator: torch.Generator) -> list[Layer]:
    """Return a new `Layer` for each pair of consecutive `widths`, initialised from `generator`."""
    return [
        Layer(network_count, input_width, output_width, generator) for input_width, output_width in pairwise(widths)
    ]


def export_layers(layers: Iterable[nn.Module]) -> Arrays:
    """Return `weight0` (networks, inputs, outputs), `bias0` (networks, 1, outputs) and so on, for scoring in NumPy."""
    return {
        f"{name}{index}": value.detach().cpu().numpy().copy()
        for index, layer in enumerate(layers)
        for name, value in layer.named_parameters()
    }


class KeyedNoise:
    """Uniform noise (keys, width) that is determined by each example's key: a slice of one seeded table."""

    def __init__(self, seed: int, device: str) -> None:
        self._table = torch.rand(2 * _NOISE_OFFSET_COUNT, generator=make_generator(seed, "noise")).to(device)

    def __call__(self, keys: Array, width: int) -> Tensor:
        starts = torch.from_numpy((keys % np.uint64(_NOISE_OFFSET_COUNT)).astype(np.int64)).to(self._table.device)
        return self._table.unfold(0, width, 1).index_select(0, starts)


def select_rows(tensor: Tensor, indices: Array) -> Tensor:
    return tensor.index_select(0, torch.from_numpy(indices).to(tensor.device))
