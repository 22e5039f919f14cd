"""Settings of the `mil` detector."""

from pydantic import Field

from medspark.ml.settings import OptimiserSettings


class Settings(OptimiserSettings):
    networks: int = Field(1, ge=1, le=64, description="Networks whose outputs are averaged.")
    width: int = Field(128, ge=1, description="Units in each of a network's two hidden layers.")
    context: int = Field(4, ge=0, le=40, description="Segments on each side in the second layer's input.")
    dropout: float = Field(
        0.2, ge=0, lt=1, description="The fraction of inputs and units that are dropped for a video."
    )
    steps: int = Field(900, ge=1, description="The approximate number of optimiser steps, in 8 to `epochs` passes.")
    memory_mb: float = Field(
        1024, gt=0, description="Megabytes of examples that a rank buffers; larger shards are streamed."
    )
    batch: int = Field(16, ge=1, description="Mean number of videos per step, over all ranks.")
    rate: float = Field(5e-3, gt=0, description="Adam's initial learning rate.")
    annealed: bool = Field(True, description="Also decay the rate linearly, to zero after the last epoch.")
    weight_decay: float = Field(0.2, ge=0, description="Decoupled weight decay.")
    patience: int = Field(
        0, ge=0, description="Stop after this many epochs without improvement on held-out videos; 0 holds none out."
    )
