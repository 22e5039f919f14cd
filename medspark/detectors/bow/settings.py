"""Settings of the `bow` detector."""

from typing import Literal

from pydantic import Field, PositiveInt

from medspark.core.settings_base import SettingsModel
from medspark.ml.settings import KMeansSettings, OptimiserSettings


class SdaeSettings(OptimiserSettings):
    enabled: bool = Field(True, description="If false, the standardised features are clustered.")
    layers: tuple[PositiveInt, ...] = Field((200, 64), min_length=1, description="The encoder's widths.")
    noise: float = Field(0.2, ge=0, lt=1, description="The fraction of inputs that are masked.")
    segments: int = Field(100_000, ge=100, description="The size of the training sample.")
    pretrain_epochs: int = Field(10, ge=0, description="The maximum number of pretraining epochs for each layer.")
    steps: int = Field(
        500, ge=0, description="The approximate step limit for each layer and for the whole stack; 0 is no limit."
    )
    rate: float = Field(3e-3, gt=0, description="Adam's initial learning rate.")


class SvrSettings(SettingsModel):
    models: int = Field(30, ge=1, description="SVRs for each event.")
    cost: float = Field(1.0, gt=0, description="C, the bound on each coefficient.")
    epsilon: float = Field(0.1, ge=0, lt=1, description="The largest error that has zero loss.")
    divergence: Literal["wjsd", "jsd"] = Field(
        "wjsd", description="Jensen-Shannon with or without the event's weights."
    )


class Settings(SettingsModel):
    sdae: SdaeSettings = SdaeSettings()
    binary: bool = Field(False, description="Threshold the bottleneck at one half before clustering.")
    codebook: KMeansSettings = KMeansSettings()
    neighbours: int = Field(4, ge=1, description="The nearest words that share a segment's count.")
    svr: SvrSettings = SvrSettings()
