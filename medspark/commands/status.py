"""Inspect a workspace: `status`, `config`, and its tables for Python callers. Nothing here starts a JVM."""

from statistics import mean
from typing import TYPE_CHECKING, TypedDict, Unpack, cast

import pyarrow as pa

from medspark.config import Options, load_settings
from medspark.core.credentials import redact_credentials
from medspark.core.errors import UserError
from medspark.core.location import PathLike
from medspark.core.results import ModelStatus, SettingsTree, StatusResult
from medspark.indexing.derived_tables import count_derived_rows
from medspark.scoring.model_selection import load_served_model
from medspark.workspace import models
from medspark.workspace.integrity import verify_table
from medspark.workspace.runs import load_run
from medspark.workspace.statistics import compute_index_totals
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    import pyarrow.dataset

_VIDEO_COLUMNS = ["id", "uri", "status", "reason", "duration_s", "music_ratio"]


class _DerivedRowCounts(TypedDict):
    embedded: int | None


def status(workspace: PathLike) -> StatusResult:
    """Return the video counts by status, the hours of audio, and a description of each model."""
    active_workspace = Workspace.open(workspace)
    snapshot = active_workspace.index.load_snapshot()
    model_ids_by_role = {
        role: model.id for role in ("current", "served") if (model := models.load_model_by_role(active_workspace, role))
    }
    return {
        **compute_index_totals(active_workspace, snapshot),
        "index_files": len(snapshot.files),
        "index_bytes": sum(file.size for file in snapshot.files),
        "features": active_workspace.features.model_dump(),
        **cast("_DerivedRowCounts", count_derived_rows(active_workspace)),
        "current_model": model_ids_by_role.get("current"),
        "served_model": model_ids_by_role.get("served"),
        "models": [_describe_model(active_workspace, model) for model in models.list_models(active_workspace)],
    }


def _describe_model(workspace: Workspace, model: models.ModelRecord) -> ModelStatus:
    return {
        "id": model.id,
        "detectors": list(model.rankings),
        "events": model.events,
        "encoder": model.encoder,
        "prior": model.prior or mean(model.priors),
        "expected": model.forecasts_by_event,
        "thresholds": {
            name: dict(zip(model.events, calibrator["thresholds"], strict=True))
            for name, calibrator in model.rankings.items()
        },
        "scored": models.open_scores_table(workspace, model).load_snapshot().row_count,
    }


def settings(workspace: PathLike | None = None, **options: Unpack[Options]) -> SettingsTree:
    """Return the effective settings for `options`. With `workspace`, the feature settings are the workspace's."""
    effective_settings = load_settings(options)
    if workspace is not None:
        features = Workspace.open(workspace, effective_settings.features).override_features(effective_settings.features)
        effective_settings = effective_settings.model_copy(update={"features": features})
    return effective_settings.model_dump(mode="json")


def index_table(workspace: PathLike) -> pyarrow.dataset.Dataset:
    """Return the index's live rows, including the features, as a lazy dataset."""
    return Workspace.open(workspace).index.to_dataset()


def videos(workspace: PathLike) -> pa.Table:
    """Return one row per video: its id, URI, status, reason, duration in seconds and music ratio."""
    rows = index_table(workspace).to_table(columns=_VIDEO_COLUMNS).sort_by("id")
    # Releases up to 0.2.0 stored storage errors verbatim.
    reasons = [reason and redact_credentials(reason) for reason in rows["reason"].to_pylist()]
    return rows.set_column(_VIDEO_COLUMNS.index("reason"), "reason", pa.array(reasons, pa.string()))


def scores_table(workspace: PathLike, *, model: str | None = None) -> pyarrow.dataset.Dataset:
    """Return the live scores of `model` (by default the served one) as a lazy dataset with one row per video."""
    active_workspace = Workspace.open(workspace)
    selected_model = load_served_model(active_workspace, model)
    table = models.open_scores_table(active_workspace, selected_model)
    verify_table(active_workspace, selected_model, table)
    return table.to_dataset()


def metrics_table(workspace: PathLike, *, run: str | None = None) -> pa.Table:
    """Return the metrics of `run` (by default the latest evaluation), with one row per detector and event."""
    active_workspace = Workspace.open(workspace)
    metrics = (
        (active_workspace.get_directory("metrics") / "latest.json").read_json()
        if run is None
        else load_run(active_workspace, run)
    )
    if "detectors" not in (metrics or {}):
        subject = "The workspace" if run is None else f"Run {run}"
        raise UserError(f"{subject} has no metrics: `medspark evaluate` writes them.")
    return pa.Table.from_pylist(
        [
            {"detector": name, "event": event, **measures}
            for name, detector in metrics["detectors"].items()
            for event, measures in detector["events"].items()
        ]
    )
