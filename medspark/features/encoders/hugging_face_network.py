"""Load a Whisper or AST model, and embed batches of windows with it."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn

from medspark.core.arrays import Array
from medspark.core.errors import UserError
from medspark.core.gpus import select_device
from medspark.features.encoders.ast import Ast
from medspark.features.encoders.spec import EncoderSpec
from medspark.features.encoders.whisper import Whisper

_BATCH_SIZES = {"cpu": 2, "cuda": 32}  # In windows. The CPU's batch fits in its cache.


class ModelAdapter(Protocol):
    network: nn.Module
    window_segments: int
    """The number of segments in one input window."""

    def __init__(self, model: Any, extractor: Any) -> None: ...

    def __call__(self, windows: Tensor) -> Tensor:
        """Return (window_count, segment_count, width) for (window_count, sample_count), in whole segments."""


_FAMILIES: dict[str, type[ModelAdapter]] = {"whisper": Whisper, "audio-spectrogram-transformer": Ast}


class HuggingFaceEncoder:
    margin_samples = 0

    def __init__(self, spec: EncoderSpec, gpu_index: int) -> None:
        self.spec = spec
        model, extractor = _load_checkpoint(spec)
        self._adapter = _FAMILIES[model.config.model_type](model, extractor)
        weight_hash = hashlib.blake2b(digest_size=8)
        for tensor in self._adapter.network.parameters():
            weight_hash.update(tensor.detach().contiguous().numpy().data)
        self.fingerprint = weight_hash.hexdigest()
        self._device = torch.device(select_device(gpu_index))
        self._adapter.network.to(self._device).eval()
        self.batch_size, self.window_segments = _BATCH_SIZES[self._device.type], self._adapter.window_segments

    @torch.inference_mode()
    def embed_batch(self, windows: Array) -> Array:
        embeddings = self._adapter(torch.from_numpy(windows).to(self._device))
        # Values that are rounded to half precision take less than half the space in Parquet.
        return embeddings.nan_to_num().clamp(-6e4, 6e4).half().float().cpu().contiguous().numpy()


def export_checkpoint(spec: EncoderSpec) -> dict[str, bytes]:
    """Return the checkpoint files of the model and its feature extractor, by file name, without any decoder."""
    model, extractor = _load_checkpoint(spec)
    weights = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith("decoder.")}
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory, state_dict=weights)
        extractor.save_pretrained(directory)
        return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


def _load_checkpoint(spec: EncoderSpec) -> tuple[Any, Any]:
    """Return the model and its feature extractor."""
    name, sample_rate = spec.name, spec.sample_rate
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if os.path.isabs(name) and not os.path.isdir(name):
        raise UserError(f"features.encoder: the directory {name} does not exist.")
    try:
        model_type = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
        if model_type not in _FAMILIES:
            raise UserError(f"features.encoder: {name} is a {model_type} model; it must be Whisper or AST.")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
        model, loading_info = transformers.AutoModel.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise UserError(f"features.encoder: {name} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.startswith("decoder.")):
        raise UserError(f"features.encoder: {name} is missing weights, such as {missing_keys[0]}.")
    if extractor.sampling_rate != sample_rate:
        raise UserError(f"features.encoder: {name} expects audio at {extractor.sampling_rate} Hz, not {sample_rate}.")
    return model, extractor
