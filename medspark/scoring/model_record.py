"""The schema of `model.json` in a model file."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from medspark.detectors import registry
from medspark.features.settings import FeatureSettings
from medspark.workspace.models import ModelRecord


class RecordHeader(BaseModel):
    """The keys that every format has."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    format: int = Field(alias="format", ge=1)
    medspark: str = Field(alias="medspark", max_length=100)


class ModelFileRecord(RecordHeader):
    model_config = ConfigDict(extra="forbid")

    model: Annotated[ModelRecord, Field(alias="model")]
    features: Annotated[FeatureSettings, Field(alias="features")]
    encoder_fingerprint: Annotated[str | None, Field(alias="encoder_fingerprint")]

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        model = self.model
        _check_condition(0 < len(set(model.events)) == len(model.events), "model.events must be unique and not empty")
        _check_condition(min(model.output_indices or [0]) >= 0, "model.output_indices must not be negative")
        _check_condition(model.window_s >= 0, "model.window_s must not be negative")
        _check_condition(model.prior is None or 0 < model.prior < 1, "model.prior must be between 0 and 1")
        _check_condition(
            model.fits and model.fits.keys() <= set(registry.DETECTOR_NAMES),
            f"model.fits must be of {registry.DETECTOR_NAMES}",
        )
        _check_condition(model.settings.keys() == model.fits.keys(), "model.settings must have the keys of model.fits")
        _check_condition(
            model.encoder is None or self.encoder_fingerprint, "model.encoder needs an encoder_fingerprint"
        )
        for name, settings in model.settings.items():
            registry.load_settings_class(name).model_validate(settings)
        _check_condition(
            model.rankings and model.rankings.keys() <= {registry.FUSED, *model.fits},
            f"the keys of model.rankings must be {registry.FUSED!r} or keys of model.fits",
        )
        for name, ranking in model.rankings.items():
            weighted_names, priors = ranking["weights"].keys(), ranking.get("priors")
            _check_condition(weighted_names, f"ranking {name} has no weights")
            _check_condition(weighted_names <= model.fits.keys(), f"ranking {name} weights a detector without a fit")
            _check_condition(priors or model.prior, f"ranking {name} has no priors, and model.prior is null")
            _check_condition(
                all(
                    values is None or len(values) == len(model.events)
                    for values in (ranking.get("scales"), ranking["biases"], ranking["thresholds"], priors)
                ),
                f"the lists of ranking {name} must have one value for each of the {len(model.events)} events",
            )
            _check_condition(
                all(0 < value < 1 for value in ranking["thresholds"] + (priors or [])),
                f"the thresholds and the priors of ranking {name} must be between 0 and 1",
            )
        return self


def _check_condition(condition: Any, message: str) -> None:
    if not condition:
        raise ValueError(message)
