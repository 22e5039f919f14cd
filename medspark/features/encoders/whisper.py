"""The lower half of Whisper's encoder (Radford et al., 2022). The upper layers discard non-speech information."""

from typing import Any

import torch
from torch import Tensor, nn

from medspark.features.layout import SEGMENT_SAMPLES


class Whisper:
    """A segment's embedding is its mean at half the depth, and its log standard deviation at a quarter.

    Windows are not padded, whereas the standard forward pass would pad each one to 30 s.
    """

    window_segments = 10

    def __init__(self, model: Any, extractor: Any) -> None:
        self.network = model.encoder
        self.network.layers = self.network.layers[: max(1, len(self.network.layers) // 2)]
        self._filters = torch.from_numpy(extractor.mel_filters.T).float()
        self._fft_size, self._hop_samples = extractor.n_fft, extractor.hop_length

    def compute_log_mel(self, windows: Tensor) -> Tensor:
        hann = torch.hann_window(self._fft_size, device=windows.device)
        spectrum = torch.stft(windows, self._fft_size, self._hop_samples, window=hann, return_complex=True)[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        bels = (self._filters.to(windows.device) @ power).clamp(min=1e-10).log10()
        return (torch.maximum(bels, bels.amax(dim=(1, 2), keepdim=True) - 8) + 4) / 4

    def __call__(self, windows: Tensor) -> Tensor:
        network, gelu = self.network, nn.functional.gelu
        hidden = gelu(network.conv2(gelu(network.conv1(self.compute_log_mel(windows))))).mT.contiguous()
        hidden += network.embed_positions.weight[: hidden.shape[1]]
        layer_states = []
        for layer in network.layers:
            hidden = layer(hidden, None)
            layer_states.append(hidden.unflatten(1, (windows.shape[1] // SEGMENT_SAMPLES, -1)))
        early_states = layer_states[(len(layer_states) - 1) // 2]
        deviations = (early_states - early_states.mean(dim=2, keepdim=True)).square().mean(dim=2).sqrt()
        return torch.cat([layer_states[-1].mean(dim=2), (deviations + 0.01).log()], dim=2)
