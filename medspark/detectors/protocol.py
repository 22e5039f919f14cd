"""The `Detector` protocol. Its callers handle persistence, folds and videos that cannot be scored."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.inputs.labels.targets import Targets
from medspark.ml.partitioned_dataset import PartitionedDataset
from medspark.workspace.index_table import VideoFeatures

Corpus = PartitionedDataset[Iterable[VideoFeatures]]


class PretrainingStep(NamedTuple):
    """One label-free step of a detector's front end. Detectors that start with the same steps share them."""

    name: str
    settings: Any
    """JSON that, with the previous steps, determines the result."""
    fit: Callable[[Corpus, Arrays], Arrays]
    """Returns the step's arrays from the corpus and the previous steps' arrays, which have their names as prefixes."""
    progress_description: str
    """The message that is logged when the step is fitted, such as "Building the codebook"."""


class RawScores(NamedTuple):
    scores: Array
    """(events,); higher is more likely. Calibration treats them as log-odds, up to a scale and an offset."""
    timeline: Array | None = None
    """(segments, events): the raw score of the interval around each segment, from a detector that `scores_segments`."""


class Detector(Protocol):
    version: int
    """Part of the key of its stored fits and front ends. Increase it whenever its steps or `fit` learn differently."""
    uses_context_features: bool
    """Whether it reads `features.context`, whose version is then part of that key too."""
    columns: tuple[str, ...]
    """The index's columns that it reads; and `embeddings`, which a video has when an encoder is in use."""
    is_network: bool
    """Whether `fit` trains a network, and so belongs to the `train_dnn` job."""
    scores_segments: bool
    """Whether `encode` gives a row for each segment, and `score` a timeline whose maximum is the score."""
    fusion_prior_weight: float
    """Its relative weight in the fused ranking, where the labels are too few to estimate the weights."""
    is_slow: bool
    """Whether its training is scheduled before that of the other detectors, because it takes longest."""

    def list_pretraining_steps(self) -> list[PretrainingStep]:
        """Return the steps that fit the front end, in order."""

    def encode(self, front_end: Arrays, video: VideoFeatures) -> Array:
        """Return one video's representation, (rows, width). The width is the same for every video."""

    def fit(self, examples: PartitionedDataset[Arrays], folds: Sequence[Targets]) -> list[Arrays]:
        """Return a model for each of `folds`, trained on blocks from `pack_examples`.

        Every labelled example is in the blocks, and every event has a positive and a negative.
        """

    def score(self, model: Arrays, encoded: Array) -> RawScores:
        """Return one video's raw scores for each of the model's events."""


def pack_examples(encoded: Iterable[tuple[int, Array]]) -> Arrays:
    """Return one block of the encoded examples, which are pairs of a row index in the Targets and a matrix."""
    pairs = list(encoded)
    return {
        "examples": np.array([example_index for example_index, _ in pairs], np.int64),
        "lengths": np.array([len(rows) for _, rows in pairs], np.int64),
        "rows": np.concatenate([rows for _, rows in pairs]) if pairs else np.empty((0, 0), np.float32),
    }


def unpack_examples(block: Arrays) -> Iterator[tuple[int, Array]]:
    """Yield the pairs that `pack_examples` packed into `block`."""
    ends = np.cumsum(block["lengths"])
    for example_index, length, end in zip(block["examples"], block["lengths"], ends, strict=True):
        yield int(example_index), block["rows"][end - length : end]


def concatenate_examples(blocks: Iterable[Arrays]) -> Arrays:
    return pack_examples(pair for block in blocks for pair in unpack_examples(block))


def collect_example_matrix(examples: PartitionedDataset[Arrays], example_count: int) -> Array:
    """Return one-row representations as (example_count, width), on the driver. A missing example's row is zero."""
    block = concatenate_examples(examples.collect())
    matrix = np.zeros((example_count, block["rows"].shape[1]), block["rows"].dtype)
    matrix[block["examples"]] = block["rows"]
    return matrix
