"""Small networks over the concatenated segments of several videos."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from medspark.core.arrays import Array
from medspark.detectors.mil.settings import Settings
from medspark.ml.layers import Layer

TEMPERATURE = 2.5
"""Above 1, the gradient of a video's label reaches all of an event's segments, not only the highest-scoring one."""

STRIDE = 2
"""Training uses every second segment of a video, which halves its cost. Neighbouring segments are highly correlated."""

_INITIAL_LOG_ODDS = -2.0
_MAX_LOG_ODDS = 30  # so that the odds neither overflow nor become slow denormals


class Bags(NamedTuple):
    """The layout of concatenated videos' rows. Padding rows separate the videos, so that no context spans two."""

    video_indices: Tensor
    """(rows,): the video that each row belongs to, or follows."""
    valid_mask: Tensor
    """(rows, 1): 1 for a video's row, and 0 for padding."""
    neighbour_counts: Tensor
    """(rows, 1): the number of non-padding rows within the context radius."""
    lengths: Tensor
    """(videos, 1)"""


def build_bags(lengths: Array, radius: int, device: str) -> Bags:
    """Return the layout of videos of `lengths` (videos,) rows, each followed by `radius` rows of padding."""
    padded_lengths = lengths + radius
    video_indices = np.repeat(np.arange(len(lengths)), padded_lengths)
    preceding_counts = np.arange(len(video_indices)) - (np.cumsum(padded_lengths) - padded_lengths)[video_indices]
    following_counts = lengths[video_indices] - 1 - preceding_counts
    neighbour_counts = np.maximum(1 + np.minimum(preceding_counts, radius) + np.minimum(following_counts, radius), 1)
    columns = (values.astype(np.float32)[:, None] for values in (following_counts >= 0, neighbour_counts, lengths))
    return Bags(*(torch.from_numpy(values).to(device) for values in (video_indices, *columns)))


def _compute_moving_sum(values: Tensor, radius: int) -> Tensor:
    """Return the sum of `values` (networks, rows, units) over the rows within `radius` of each row."""
    sums = values.clone()
    for shift in range(1, radius + 1):
        sums[:, shift:] += values[:, :-shift]
        sums[:, :-shift] += values[:, shift:]
    return sums


class _MovingSum(torch.autograd.Function):
    """A moving sum, whose gradient is the same sum. `avg_pool2d` would take as long as all the layers together."""

    @staticmethod
    def forward(context: Any, values: Tensor, radius: int) -> Tensor:
        context.radius = radius
        return _compute_moving_sum(values, radius)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _compute_moving_sum(gradient, context.radius), None


class MilEnsemble(nn.Module):
    """Networks of one shape on the same inputs, run as one batched model.

    The first layer's input is one segment. The second's is the first's units, and their means over the context.
    """

    def __init__(self, input_width: int, event_count: int, settings: Settings, generator: torch.Generator) -> None:
        super().__init__()
        width, self._network_count = settings.width, settings.networks
        self.context_radius = -(-settings.context // STRIDE)
        """The context on each side, in rows that are `STRIDE` segments apart."""
        self.layer_input_widths = [input_width, 2 * width, width]
        self.first = Layer(settings.networks, input_width, width, generator, gain=0.5)
        self.second = Layer(settings.networks, 2 * width, width, generator, gain=0.5)
        self.last = Layer(settings.networks, width, event_count, generator, gain=0.5)
        nn.init.constant_(self.last.bias, _INITIAL_LOG_ODDS)

    def score_segments(self, rows: Tensor, bags: Bags, dropout: Tensor | None = None) -> Tensor:
        """Return the log-odds (networks, rows, events) of `rows` (rows, inputs), whose layout is `bags`.

        `dropout` is (networks, videos, all layers' inputs): the factor of each input throughout a video.
        """
        factors = None if dropout is None else dropout.split(self.layer_input_widths, dim=2)

        def apply_dropout(values: Tensor, layer_index: int) -> Tensor:
            return values if factors is None else values * factors[layer_index].index_select(1, bags.video_indices)

        units = self.first(apply_dropout(rows.expand(self._network_count, -1, -1), 0)).relu_() * bags.valid_mask
        context_means = _MovingSum.apply(units, self.context_radius) / bags.neighbour_counts
        hidden = self.second(apply_dropout(torch.cat([units, context_means], dim=2), 1)).relu_()
        return self.last(apply_dropout(hidden, 2))

    def forward(self, rows: Tensor, bags: Bags, dropout: Tensor | None = None) -> Tensor:
        """Return (networks, videos, events): the soft maximum of each video's log-odds z, T log mean exp(z / T)."""
        log_odds = self.score_segments(rows, bags, dropout) / TEMPERATURE
        odds = log_odds.clamp(-_MAX_LOG_ODDS, _MAX_LOG_ODDS).exp() * bags.valid_mask
        sums = odds.new_zeros(len(odds), len(bags.lengths), odds.shape[2]).index_add(1, bags.video_indices, odds)
        return TEMPERATURE * (sums / bags.lengths).log()
