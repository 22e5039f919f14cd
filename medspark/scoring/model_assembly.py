"""Build a `FusedModel` from a stored model, and convert its predictions to table columns."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from medspark.detectors import registry
from medspark.detectors.fitted import FittedDetector
from medspark.ml.calibrator import Calibrator
from medspark.scoring.fused_model import FusedModel, Prediction
from medspark.workspace.models import (
    OCCURRENCE_TYPE,
    ModelRecord,
    Ranking,
    get_fit_path,
    get_score_column_name,
    load_model,
)
from medspark.workspace.safetensors_io import decode_state
from medspark.workspace.workspace import Workspace


@lru_cache(maxsize=1)
def load_fused_model(workspace: Workspace, model_id: str) -> FusedModel:
    """Load a model's detectors and calibrators. Models are immutable, so each process caches the last one."""
    model = load_model(workspace, model_id)
    return assemble_fused_model(model, read_fits(workspace, model))


def read_fits(workspace: Workspace, model: ModelRecord) -> dict[str, bytes]:
    return {name: get_fit_path(workspace, fit).read() for name, fit in model.fits.items()}


def assemble_fused_model(model: ModelRecord, fits: Mapping[str, bytes]) -> FusedModel:
    """Build the model from each detector's serialised state."""
    detectors = {
        name: FittedDetector.from_arrays(
            registry.build_detector(name, model.settings[name], 0), decode_state(state)[0], model.output_indices
        )
        for name, state in fits.items()
    }
    return FusedModel(detectors=detectors, calibrators=load_calibrators(model), window_s=model.window_s)


def load_calibrators(model: ModelRecord) -> dict[str, Calibrator]:
    return {
        name: Calibrator(
            weights=ranking["weights"],
            scales=ranking.get("scales", [1.0] * len(model.events)),
            biases=ranking["biases"],
            priors=ranking.get("priors", model.priors),
            thresholds=ranking["thresholds"],
        )
        for name, ranking in model.rankings.items()
    }


def dump_calibrator(calibrator: Calibrator) -> Ranking:
    """Return the record that a `ModelRecord` stores for `calibrator`."""
    return {
        "weights": calibrator.weights,
        "scales": calibrator.scales,
        "biases": calibrator.biases,
        "priors": calibrator.priors,
        "thresholds": calibrator.thresholds,
    }


def build_score_columns(predictions: Sequence[Prediction]) -> dict[str, pa.Array]:
    """Return the predictions as the columns of a table of scores. NaN becomes null."""
    rows = [
        {**prediction.scores, "start_s": prediction.start_s, "end_s": prediction.end_s} for prediction in predictions
    ]
    return {
        get_score_column_name(column_kind, event_index): pa.array(values, mask=np.isnan(values))
        for column_kind in rows[0]
        for event_index, values in enumerate(np.array([row[column_kind] for row in rows]).T)
    }


def build_occurrence_columns(predictions: Sequence[Prediction]) -> dict[str, pa.Array]:
    """Return the predictions as the columns of a table of occurrences."""
    columns = {}
    for event_index, occurrences_by_video in enumerate(
        zip(*(prediction.occurrences for prediction in predictions), strict=True)
    ):
        fields = [
            pa.array(np.concatenate(values), field.type)
            for field, values in zip(OCCURRENCE_TYPE, zip(*occurrences_by_video, strict=True), strict=True)
        ]
        offsets = np.cumsum([0, *(len(occurrences.score) for occurrences in occurrences_by_video)])
        items = pa.StructArray.from_arrays(fields, fields=list(OCCURRENCE_TYPE))
        columns[get_score_column_name("occurrences", event_index)] = pa.ListArray.from_arrays(offsets, items)
    return columns
