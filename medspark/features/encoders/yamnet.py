"""YAMNet (Plakal and Ellis, 2020): its spec, its classes, and the quantisation of its embeddings.

`model` is always the content of Google's TensorFlow Lite file. Only `YamnetNetwork` starts an interpreter.
"""

import io
import zipfile
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from medspark.core.arrays import Array
from medspark.core.location import Location
from medspark.features.encoders.spec import Encoder, EncoderSpec
from medspark.features.encoders.tflite import Graph

NAME = "yamnet"
SHA256 = "10c95ea3eb9a7bb4cb8bddf6feb023250381008177ac162ce169694d05c317de"
"""The hash of `yamnet/classification-tflite/1`, the only accepted file. The constants below come from it."""

EMBEDDING_DIM = 1024
SCALE, ZERO_POINT = 0.022328350692987442, -128
"""An int8 value q of the embedding represents SCALE × (q - ZERO_POINT), which is never negative."""


class ClassLayer(NamedTuple):
    """The classes' log-odds are `dequantise(embeddings) @ weights.T + biases`."""

    weights: Array
    """(521, 1024)"""
    biases: Array
    """(521,)"""

    def compute_log_odds(self, embeddings: Array) -> Array:
        """Return (521, segment_count) for (segment_count, 1024) square roots of dequantised embeddings."""
        log_odds: Array = self.weights @ np.square(embeddings).T + self.biases[:, None]
        return log_odds


class YamnetClassHead:
    """YAMNet's last layer. `model_file` is read on first use, so a new instance is cheap to send to executors."""

    def __init__(self, model_file: Location) -> None:
        self._model_file = model_file

    def read_class_names(self) -> tuple[str, ...]:
        return _read_class_names(self._model_file)

    def compute_log_odds(self, embeddings: Array) -> Array:
        return self._layer.compute_log_odds(embeddings)

    @cached_property
    def _layer(self) -> ClassLayer:
        return parse_class_layer(self._model_file.read())


@dataclass(frozen=True, kw_only=True)
class YamnetSpec(EncoderSpec):
    def match_setting(self, setting: str) -> Self | None:
        """Match the name or the path of a `.tflite` file. Every copy of the file is the same encoder."""
        return self if setting.lower() == self.name or setting.lower().endswith(".tflite") else None

    def normalize_setting(self, setting: str) -> str:
        return self.name if setting.lower() == self.name else str(Location.parse(setting))

    def install_model_file(self, setting: str, model_file: Location) -> None:
        from medspark.features.encoders.yamnet_download import install_model

        install_model(None if setting == self.name else Location.parse(setting), model_file)

    def load_encoder(self, device: int, model_file: Location | None = None) -> Encoder:
        from medspark.features.encoders.yamnet_download import read_model
        from medspark.features.encoders.yamnet_network import YamnetNetwork

        assert model_file is not None
        return YamnetNetwork(self, read_model(model_file))

    def convert_for_detectors(self, stored: Array) -> Array:
        """Return the square roots of the dequantised values: these are heavy-tailed, and roots train better."""
        values = dequantise(stored)
        return np.sqrt(values, out=values)


SPEC = YamnetSpec(
    name=NAME,
    output_widths={"embeddings": EMBEDDING_DIM},
    storage_type=np.int8,
    file_name="yamnet.tflite",
    is_single_file=True,
    pinned_fingerprint=SHA256,
    class_head=YamnetClassHead,
)


def parse_class_names(model: bytes) -> list[str]:
    """Return the 521 names, in the order of the class layer. The model's file is also a zip archive."""
    with zipfile.ZipFile(io.BytesIO(model)) as archive:
        return archive.read("yamnet_label_list.txt").decode().splitlines()


@lru_cache(maxsize=1)
def _read_class_names(model_file: Location) -> tuple[str, ...]:
    return tuple(parse_class_names(model_file.read()))


def parse_class_layer(model: bytes) -> ClassLayer:
    graph = Graph(model)
    return ClassLayer(
        weights=graph.read_constant("tower0/network/layer29/fc/MatMul"),
        biases=graph.read_constant("network/layer29/fc/biases"),
    )


def dequantise(embeddings: Array) -> Array:
    """Return the float32 values that int8 embeddings represent."""
    values = embeddings.astype(np.float32)
    values -= ZERO_POINT
    values *= SCALE
    return values


def embed_waveform(model: bytes, samples: Array) -> Array:
    """Return the int8 embeddings (segment_count, 1024) of float32 `samples` at 16 kHz, as `index` stores them."""
    from medspark.features.encoders.embedder import embed_blocks
    from medspark.features.encoders.yamnet_network import YamnetNetwork

    return embed_blocks(YamnetNetwork(SPEC, model), [samples])
