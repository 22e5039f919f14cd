"""Settings of the `dnn` detector."""

from typing import Literal

from pydantic import Field, PositiveInt

from medspark.ml.settings import OptimiserSettings


class Settings(OptimiserSettings):
    frames: int = Field(100, ge=0, description="Evenly spaced frames taken from each video; 0 takes them all.")
    quiet_db: float = Field(6, ge=0, description="Skip frames this far below the video's mean energy; 0 skips none.")
    layers: tuple[PositiveInt, ...] = Field((128, 128), min_length=1, description="The hidden layers' widths.")
    networks: Literal["shared", "per_event"] = Field(
        "shared", description="One network with a class per event and one for background, or a detector per event."
    )
    rbm_epochs: int = Field(0, ge=0, description="Epochs of RBM pre-training for each hidden layer.")
    noise: float = Field(0.15, ge=0, lt=1, description="The fraction of inputs that are masked in training.")
    pooling: float = Field(
        2, ge=1, le=8, description="The power of the mean over a video's posteriors; above 1 favours brief evidence."
    )
    memory_mb: float = Field(
        128, gt=0, description="Megabytes of examples that a rank buffers; larger shards are streamed."
    )
    epochs: int = Field(20, ge=1, description="The maximum number of passes over the data.")
    steps: int = Field(600, ge=0, description="Limit the epochs to about this many optimiser steps; 0 is no limit.")
    batch: int = Field(256, ge=1, description="Mean number of frames per step and network, over all ranks.")
    weight_decay: float = Field(0.1, ge=0, description="Decoupled weight decay.")
    rate: float = Field(1e-2, gt=0, description="Adam's initial learning rate.")
    annealed: bool = Field(True, description="Also decay the rate linearly, to zero after the last epoch.")
    patience: int = Field(
        0, ge=0, description="Stop after this many epochs without improvement on held-out videos; 0 holds none out."
    )
