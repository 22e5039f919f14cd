"""The base class of each section of the settings."""

from pydantic import BaseModel, ConfigDict


class SettingsModel(BaseModel):
    """One section of the settings. It is immutable, and rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
