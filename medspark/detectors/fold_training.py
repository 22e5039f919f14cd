"""What the trained networks share: the example buffer, the held-out examples and the loop over the folds."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.detectors.protocol import concatenate_examples
from medspark.inputs.labels.targets import Targets
from medspark.ml.folds import build_validation_mask
from medspark.ml.settings import OptimiserSettings


class ExampleBuffer:
    """The examples of some blocks, concatenated in memory.

    Video i of the buffer is `rows[starts[i]:ends[i]]`, and `examples[i]` is its row in the Targets.
    """

    def __init__(self, blocks: Sequence[Arrays]) -> None:
        block = concatenate_examples(blocks)
        self.examples, self.lengths, self.rows = block["examples"], block["lengths"], block["rows"]
        self.ends = np.cumsum(self.lengths)
        self.starts = self.ends - self.lengths


def build_held_out_mask(targets: Targets, settings: OptimiserSettings, seed: int) -> Array:
    """Return the mask (examples,) of the examples for early stopping. It is all false if `settings.patience` is 0."""
    return build_validation_mask(targets, seed) if settings.patience else np.zeros(len(targets.examples), bool)


class TrainFold(Protocol):
    def __call__(self, targets: Targets, *, name: str, progress_description: str) -> Arrays: ...


def train_folds(
    train_fold: TrainFold, folds: Sequence[Targets], *, name: str, progress_description: str
) -> list[Arrays]:
    """Return `train_fold`'s model for each fold, trained sequentially.

    Each call gets `name` and `progress_description` with the fold's number appended, for `train_module`.
    """
    fold_count = len(folds)
    return [
        train_fold(
            targets,
            name=f"{name}-{fold_number}-of-{fold_count}",
            progress_description=f"{progress_description} (fit {fold_number} of {fold_count})",
        )
        for fold_number, targets in enumerate(folds, start=1)
    ]
