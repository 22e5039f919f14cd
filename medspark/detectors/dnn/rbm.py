"""Pretrain a layer of the network as a restricted Boltzmann machine."""

import torch
from torch import Tensor, nn

from medspark.ml.layers import Layer


class Rbm(nn.Module):
    """A layer as a restricted Boltzmann machine, with Gaussian visible units of variance 1 or binary ones."""

    def __init__(self, layer: Layer, *, gaussian: bool) -> None:
        super().__init__()
        self.layer, self.gaussian = layer, gaussian
        self.visible_bias = nn.Parameter(torch.zeros(len(layer.weight), 1, layer.weight.shape[1]))

    def compute_free_energy(self, visible: Tensor) -> Tensor:
        visible_term = (visible - self.visible_bias).square() / 2 if self.gaussian else -visible * self.visible_bias
        return visible_term.sum(dim=2) - nn.functional.softplus(self.layer(visible)).sum(dim=2)

    def forward(self, visible: Tensor, uniform: Tensor) -> Tensor:
        """Return a loss (networks, batch) whose gradient is that of one step of contrastive divergence.

        `visible` is (networks, batch, inputs). `uniform` is (networks, batch, outputs) of noise for sampling hidden
        units.
        """
        with torch.no_grad():
            hidden = (uniform < torch.sigmoid(self.layer(visible))).float()
            reconstruction = torch.baddbmm(self.visible_bias, hidden, self.layer.weight.mT)
        return self.compute_free_energy(visible) - self.compute_free_energy(
            reconstruction if self.gaussian else torch.sigmoid(reconstruction)
        )
