"""Model records and their roles, and each model's scores and occurrences tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pyarrow as pa
from pydantic import Field

from medspark.core.errors import UserError
from medspark.core.hashing import compute_digest
from medspark.core.location import Location
from medspark.core.measures import EventForecast, Forecast
from medspark.core.records import dump_record, parse_record
from medspark.workspace.runs import iter_runs
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace

Role = Literal["current", "served"]
"""`current` is the most recently trained model. `served` is the most recent one whose scoring finished."""

OCCURRENCE_TYPE = pa.struct({"score": pa.float64(), "start_s": pa.float32(), "end_s": pa.float32()})
_FORMAT_2_DEFAULT_PRIOR = 0.01
_RESULT_FIELDS = {
    **dict.fromkeys(("id", "uri", "revision", "run"), pa.string()),
    "scored_at": pa.timestamp("us", "UTC"),
}
_EventValues = Annotated[list[float], Field(fail_fast=True)]


class Ranking(TypedDict):
    """A stored `Calibrator`. Each list has one value per event. Formats 1 and 2 have no `scales` and no `priors`."""

    weights: dict[str, float]
    scales: NotRequired[_EventValues]
    biases: _EventValues
    priors: NotRequired[_EventValues]
    thresholds: _EventValues


class _RoleRecord(TypedDict):
    """The content of `current.json` and `served.json`."""

    model: str
    index_version: NotRequired[int]


@dataclass(frozen=True)
class ModelRecord:
    """An immutable set of fitted detectors for one list of events."""

    events: Annotated[list[str], Field(alias="events")]
    fits: Annotated[dict[str, str], Field(alias="fits")]
    """Maps each detector to the stem of the file in `fits/` that contains its learned state."""
    settings: Annotated[dict[str, Any], Field(alias="settings")]
    """Each detector's settings, which scoring also requires."""
    encoder: Annotated[str | None, Field(alias="encoder")]
    prior: Annotated[float | None, Field(alias="prior")]
    """The `prior` setting. None means that each event's prior was estimated from the collection."""
    rankings: Annotated[dict[str, Ranking], Field(alias="rankings")]
    """The calibrators, by name. The first is the default."""
    window_s: Annotated[float, Field(alias="window_s")] = 0
    """The duration of the windows in which a long video is scored. 0 scores every video as one window."""
    trained_at: Annotated[str | None, Field(alias="trained_at")] = None
    """The ISO 8601 time of the first training. Models of workspace formats 1 and 2 have none."""
    collection_size: Annotated[int | None, Field(alias="collection_size")] = None
    """The number of videos with audio that the thresholds were computed for. None in formats 1 and 2."""
    forecasts: Annotated[list[Forecast | None] | None, Field(alias="forecasts")] = None
    """One per event, for the default ranking. None for an event that was not trained."""
    training_settings: Annotated[dict[str, Any] | None, Field(alias="training_settings")] = None
    """The settings that `train --add` inherits, other than the detectors' own."""
    output_indices: Annotated[list[int] | None, Field(alias="output_indices")] = None
    """Each event's index among the fits' outputs. None unless an event has been deleted."""

    @property
    def id(self) -> str:
        optional_keys = (key for key in (self.collection_size, self.output_indices) if key is not None)
        return compute_digest(self.events, list(self.fits.items()), self.prior, *optional_keys)

    @property
    def inherited_settings(self) -> dict[str, Any]:
        """The settings that `train --add` inherits. An older model does not record if its prior was the default."""
        legacy_settings = {"prior": None if self.prior == _FORMAT_2_DEFAULT_PRIOR else self.prior}
        legacy_settings |= {} if self.window_s else {"window_s": 0}
        return {"detectors": list(self.fits), **self.settings, **(self.training_settings or legacy_settings)}

    @property
    def priors(self) -> list[float]:
        """Each event's prior, by the default ranking."""
        return next(iter(self.rankings.values())).get(
            "priors", [self.prior or _FORMAT_2_DEFAULT_PRIOR] * len(self.events)
        )

    @property
    def forecasts_by_event(self) -> dict[str, EventForecast]:
        """The forecast of each event that has one, with its `prior` and `threshold`."""
        thresholds = next(iter(self.rankings.values()))["thresholds"]
        return {
            self.events[index]: {"prior": self.priors[index], "threshold": thresholds[index], **forecast}
            for index, forecast in enumerate(self.forecasts or ())
            if forecast
        }


@dataclass(frozen=True)
class LabelledVideoIds:
    """The ids of the videos that had a label when a model was last trained."""

    for_all: Annotated[list[str], Field(alias="for_all")]
    """The videos whose label applies to every event."""
    by_event: Annotated[dict[str, list[str]], Field(alias="by_event")]
    positive_counts: Annotated[list[int], Field(alias="positives")]
    """The number of positive training examples of each event."""
    background_count: Annotated[int, Field(alias="background")]
    intervals: Annotated[Mapping[str, Mapping[str, list[tuple[float, float]]]], Field(alias="stretches")] = field(
        default_factory=dict
    )
    """The labelled (start_s, end_s) intervals, by event and then by id, of videos without a video-level label."""


def get_fit_path(workspace: Workspace, fit: str) -> Location:
    return workspace.get_directory("fits") / f"{fit}.safetensors"


def save_model(workspace: Workspace, model: ModelRecord, labelled: LabelledVideoIds) -> None:
    """Write `labelled`, and the model's record unless it already exists."""
    (workspace.get_directory("models") / f"{model.id}.labelled.json").write_json(dump_record(labelled))
    if not (file := workspace.get_directory("models") / f"{model.id}.json").is_file():
        file.write_json(dump_record(model))


def load_model(workspace: Workspace, model_id: str) -> ModelRecord:
    is_id = re.fullmatch(r"[0-9a-f]{16}", model_id)
    record = (workspace.get_directory("models") / f"{model_id}.json").read_json() if is_id else None
    if record is None:
        raise UserError(f"Model {model_id!r} does not exist. `medspark status` lists the model ids.")
    return parse_record(ModelRecord, record)


def load_labelled(workspace: Workspace, model: ModelRecord) -> LabelledVideoIds:
    return parse_record(LabelledVideoIds, (workspace.get_directory("models") / f"{model.id}.labelled.json").read_json())


def list_models(workspace: Workspace) -> list[ModelRecord]:
    """Return the workspace's models, oldest first.

    Models without `trained_at` are older than the rest. They are ordered by the first run that recorded them, which
    survives a copy of the workspace, and by file time if `compact` has deleted that record.
    """
    files = sorted(workspace.get_directory("models").list_directory(), key=lambda info: info.mtime_ns or 0)
    names = (info.base_name for info in files)
    models = [load_model(workspace, name[:16]) for name in names if re.fullmatch(r"[0-9a-f]{16}\.json", name)]
    first_run_times: dict[str, str] = {}
    if sum(model.trained_at is None for model in models) > 1:
        for run in sorted(iter_runs(workspace), key=lambda run: run["started"]):
            if "trained" in run:
                first_run_times.setdefault(run["model"], run["started"])
    return sorted(models, key=lambda model: (model.trained_at or "", first_run_times.get(model.id, "")))


def load_model_by_role(workspace: Workspace, role: Role) -> ModelRecord | None:
    record = (workspace.get_directory("models") / f"{role}.json").read_json()
    return None if record is None else load_model(workspace, record["model"])


def load_current_model(workspace: Workspace) -> ModelRecord:
    model = load_model_by_role(workspace, "current")
    if model is None:
        raise UserError(f"{workspace.root} has no model yet: run `medspark train --labels LABELS` first.")
    return model


def set_current_model(workspace: Workspace, model: ModelRecord) -> None:
    (workspace.get_directory("models") / "current.json").write_json(_RoleRecord(model=model.id))


def set_served_model(workspace: Workspace, model: ModelRecord, index_version: int) -> None:
    """Record that `model` has scored every video in version `index_version` of the index."""
    (workspace.get_directory("models") / "served.json").write_json(
        _RoleRecord(model=model.id, index_version=index_version)
    )


def move_roles(workspace: Workspace, model: ModelRecord, successor: ModelRecord | None) -> None:
    """Reassign the roles of `model` to `successor`, or unassign them if `successor` is None."""
    for role in ("served", "current"):
        file = workspace.get_directory("models") / f"{role}.json"
        if (record := file.read_json()) and record["model"] == model.id:
            if successor:
                file.write_json({**record, "model": successor.id})
            else:
                file.delete_recursively()


def read_served_index_version(workspace: Workspace) -> int | None:
    """Return the index version that was last scored, or None for a workspace of medspark 0.1."""
    return (workspace.get_directory("models") / "served.json").read_json().get("index_version")


def get_score_column_name(ranking: str, event_index: int) -> str:
    """Return the name of a result column. It uses `event_index`, since an event's name may contain any character."""
    return f"{ranking}_{event_index}"


def open_scores_table(workspace: Workspace, model: ModelRecord) -> Table:
    """Return the table with one row per video: for each event, every ranking's score and the hit's interval."""
    # Scores are float64, because probabilities near 1 would tie in float32.
    column_types = {**dict.fromkeys(model.rankings, pa.float64()), "start_s": pa.float32(), "end_s": pa.float32()}
    columns = {
        get_score_column_name(column_prefix, event_index): column_types[column_prefix]
        for event_index in range(len(model.events))
        for column_prefix in column_types
    }
    return Table(
        workspace.get_directory("scores") / model.id,
        pa.schema({**_RESULT_FIELDS, **columns}),
        keeps_history=True,
        rebuilt_by="score",
    )


def open_occurrences_table(workspace: Workspace, model: ModelRecord) -> Table:
    """Return the table with one row per video: for each event, a list of the default ranking's occurrences."""
    column_type = pa.list_(pa.field("element", OCCURRENCE_TYPE))
    columns = {
        get_score_column_name("occurrences", event_index): column_type for event_index in range(len(model.events))
    }
    return Table(
        workspace.get_directory("occurrences") / model.id,
        pa.schema({**_RESULT_FIELDS, **columns}),
        keeps_history=True,
        rebuilt_by="score",
    )
