"""The interface of a pretrained encoder: its specification, its loaded network and its optional class head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from medspark.core.arrays import Array
from medspark.core.location import Location
from medspark.features.layout import SAMPLE_RATE, SEGMENT_S


class Encoder(Protocol):
    """A loaded network. It returns one embedding per segment, and a segment is `spec.hop_samples` long."""

    spec: EncoderSpec
    fingerprint: str
    """A hash of the weights."""
    window_segments: int
    """The maximum number of segments in a window."""
    margin_samples: int
    """The number of context samples that a window has before its first segment and after its last."""
    batch_size: int
    """The preferred number of windows per call of `embed_batch`."""

    def embed_batch(self, windows: Array) -> Array:
        """Embed independent windows, which may come from different recordings.

        Args:
            windows: float32 (window_count, segment_count * spec.hop_samples + 2 * margin_samples).

        Returns:
            (window_count, segment_count, width), of `spec.storage_type`.
        """


class Classifier(Protocol):
    def compute_log_odds(self, embeddings: Array) -> Array:
        """Return (class_count, segment_count) log-odds for the result of `EncoderSpec.convert_for_detectors`."""


class ClassHead(Classifier, Protocol):
    """An encoder's own classifier, whose classes have names."""

    def read_class_names(self) -> Sequence[str]:
        """Return the class names in output order, without importing an inference runtime."""


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(ABC):
    """The properties of an encoder that are known without loading it.

    A subclass imports its inference runtime only inside `load_encoder` and `export_files`.
    """

    name: str
    """The name that workspaces and models record. It determines the directory of the embeddings table."""
    sample_rate: int = SAMPLE_RATE
    hop_size_s: float = SEGMENT_S
    """The interval between consecutive embeddings."""
    output_widths: Mapping[str, int | None]
    """The width of each output, by column name. None means that the checkpoint determines the width."""
    storage_type: type[np.int8 | np.float32] = np.float32
    """int8 requires a fixed `name` and fixed `output_widths`."""
    file_name: str
    """The file that every copy of the model contains."""
    is_single_file: bool = False
    """Whether `file_name` is the whole model. A workspace then stores a copy, which is passed as `model_file`."""
    pinned_fingerprint: str | None = None
    """The fingerprint of the weights, if only one set of weights is accepted."""
    class_head: Callable[[Location], ClassHead] | None = None
    """Creates the class head from `model_file`. It is None for an encoder without named classes."""

    @property
    def hop_samples(self) -> int:
        return round(self.hop_size_s * self.sample_rate)

    @property
    def is_quantized(self) -> bool:
        return self.storage_type is np.int8

    @abstractmethod
    def match_setting(self, setting: str) -> Self | None:
        """Return the spec that a `features.encoder` value or a recorded name selects, or None for another encoder."""

    def normalize_setting(self, setting: str) -> str:
        """Return the canonical form of a matching `setting`, which does not depend on the working directory."""
        return setting

    def install_model_file(self, setting: str, model_file: Location) -> None:
        """Ensure that `model_file` is a valid copy of the model. Only called if `is_single_file` is set."""
        if not model_file.is_file():
            model_file.write(Location.parse(setting).read())

    @abstractmethod
    def load_encoder(self, device: int, model_file: Location | None = None) -> Encoder:
        """Load the network onto the GPU with index `device`, or onto the CPU if it cannot use a GPU."""

    def export_files(self, model_file: Location | None) -> dict[str, bytes]:
        """Return the contents of the files that a saved model needs to load this encoder, by file name."""
        if model_file is None:
            raise NotImplementedError(f"{type(self).__name__} must override export_files, or set is_single_file.")
        return {self.file_name: model_file.read()}

    def convert_for_detectors(self, stored: Array) -> Array:
        """Return the float32 values that detectors take, with the shape of the `stored` embeddings."""
        return stored
