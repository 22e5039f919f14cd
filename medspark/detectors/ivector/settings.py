"""Settings of the `ivector` detector."""

from pydantic import Field

from medspark.core.settings_base import SettingsModel


class UbmSettings(SettingsModel):
    components: int = Field(64, ge=1, le=8192, description="Gaussians in the universal background model.")
    frames: int = Field(300_000, ge=100, description="The size of the sample that it is fitted to.")
    iterations: int = Field(10, ge=1, description="EM iterations.")


class VariabilitySettings(SettingsModel):
    rank: int = Field(64, ge=1, le=1000, description="The length of an i-vector; at most a fifth of the videos.")
    videos: int = Field(50_000, ge=100, description="The size of the sample that the matrix is fitted to.")
    iterations: int = Field(6, ge=1, description="EM iterations.")


class Settings(SettingsModel):
    ubm: UbmSettings = UbmSettings()
    variability: VariabilitySettings = VariabilitySettings()
    shrinkage: float = Field(
        0.6, gt=0, le=1, description="Shrinkage of WCCN's covariance towards a multiple of the identity."
    )
