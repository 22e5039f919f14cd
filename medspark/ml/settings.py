"""Settings of the training loop and of k-means."""

from math import ceil
from typing import Literal, Self

from pydantic import Field

from medspark.core.settings_base import SettingsModel


class TrainingSettings(SettingsModel):
    """How training is distributed. These settings change the learned weights only by rounding errors."""

    ranks: int | None = Field(None, ge=1, description="Processes that train together: by default one per GPU, or one.")
    backend: Literal["auto", "horovod", "ddp"] = Field(
        "auto", description="The allreduce backend. `auto` is Horovod where it is installed, and otherwise `ddp`."
    )


class OptimiserSettings(SettingsModel):
    epochs: int = Field(100, ge=1, description="The maximum number of passes over the data.")
    steps: int = Field(0, ge=0, description="Limit the epochs to about this many optimiser steps; 0 is no limit.")
    batch: int = Field(256, ge=1, description="Mean number of examples per step, over all ranks.")
    rate: float = Field(1e-3, gt=0, description="Adam's initial learning rate.")
    rate_decay: float = Field(5000, gt=0, description="The rate is divided by 1 + steps / this.")
    annealed: bool = Field(False, description="Also decay the rate linearly, to zero after the last epoch.")
    weight_decay: float = Field(0, ge=0, description="Decoupled weight decay.")
    patience: int = Field(
        3,
        ge=0,
        description="Stop after this many epochs without improvement on held-out data; 0 never stops early.",
    )
    min_gain: float = Field(
        0.005, ge=0, lt=1, description="The relative decrease in held-out loss that is an improvement."
    )

    def limit_epochs(self, example_count: int, min_epochs: int = 1) -> Self:
        """Return a copy whose `epochs` take about `steps` steps, clamped to [`min_epochs`, `epochs`]."""
        epoch_count = round(self.steps / max(ceil(example_count / self.batch), 1)) if self.steps else self.epochs
        return self.model_copy(update={"epochs": min(max(epoch_count, min_epochs), self.epochs)})


class KMeansSettings(SettingsModel):
    words: int = Field(256, ge=2, le=65_536, description="The number of clusters.")
    seeding: Literal["sample", "exact"] = Field(
        "sample", description="k-means++ on a sample, or over all of the data at one Spark job per word."
    )
    sample: int = Field(100_000, ge=100, description="Points in that sample.")
    iterations: int = Field(50, ge=0, description="The maximum number of Lloyd iterations over all of the data.")
    tolerance: float = Field(
        1e-3, ge=0, description="Stop when an iteration lowers the cost by less than this fraction."
    )
