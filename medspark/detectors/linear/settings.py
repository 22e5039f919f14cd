"""Settings of the `linear` detector."""

from pydantic import Field

from medspark.core.settings_base import SettingsModel


class Settings(SettingsModel):
    width: int = Field(192, ge=1, le=256, description="The dimension of a window's vector.")
    penalty: float = Field(0.1, gt=0, description="L2 regularisation: the loss includes penalty × |weights|² / 2.")
    iterations: int = Field(50, ge=1, description="The maximum number of L-BFGS iterations.")
    memory_mb: float = Field(
        1024, gt=0, description="Megabytes of examples that a rank buffers; larger shards are streamed."
    )
