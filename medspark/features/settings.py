"""The settings that determine the stored features. A workspace retains those of its first run."""

from typing import Literal

from pydantic import Field, field_validator

from medspark.core.settings_base import SettingsModel
from medspark.features.encoders import resolve_spec


class FeatureSettings(SettingsModel):
    music_segments: Literal["spread", "all"] = Field(
        "spread", description="Detect music in a sample of segments, with early stopping, or in all of them."
    )
    music_verdict: float = Field(0.5, gt=0, lt=1, description="A video whose `music_ratio` is above this is music.")
    encoder: str | None = Field(
        None,
        description="A pretrained model: `yamnet` or its `.tflite` file, the Hugging Face name or the directory of "
        "a Whisper or AST model, or `none`.",
    )

    @field_validator("encoder")
    @classmethod
    def _normalise_encoder(cls, name: str | None) -> str | None:
        if not name or name.lower() == "none":
            return None
        return resolve_spec(name).normalize_setting(name)
