"""The Audio Spectrogram Transformer (Gong et al., 2021)."""

from typing import Any

import torch
from torch import Tensor

from medspark.features.layout import SAMPLE_RATE, SEGMENT_FRAMES, SEGMENT_SAMPLES


class Ast:
    """A segment's embedding is the mean of the last layer's patches centred in it, or else of the nearest ones."""

    def __init__(self, model: Any, extractor: Any) -> None:
        self.network, self._extractor = model, extractor
        config = model.config
        self.window_segments = max(1, config.max_length // SEGMENT_FRAMES)
        centres = torch.arange(0, config.max_length - config.patch_size + 1, config.time_stride) + config.patch_size / 2
        distances = (centres - (torch.arange(self.window_segments)[:, None] + 0.5) * SEGMENT_FRAMES).abs()
        is_in_segment = (distances <= distances.amin(dim=1, keepdim=True).clamp(min=SEGMENT_FRAMES / 2)).float()
        self._pooling_weights = is_in_segment / is_in_segment.sum(dim=1, keepdim=True)

    def __call__(self, windows: Tensor) -> Tensor:
        inputs = self._extractor(list(windows.cpu().numpy()), sampling_rate=SAMPLE_RATE, return_tensors="pt")[
            "input_values"
        ]
        patches = self.network(inputs.to(windows.device)).last_hidden_state[:, 2:]  # after the two class tokens
        patches_by_time = patches.unflatten(1, (-1, self._pooling_weights.shape[1])).mean(dim=1)
        return self._pooling_weights[: windows.shape[1] // SEGMENT_SAMPLES].to(windows.device) @ patches_by_time
