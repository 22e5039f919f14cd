"""Settings for indexing a source and for selecting the training data."""

from typing import Literal

from pydantic import Field

from medspark.core.settings_base import SettingsModel


class IndexSettings(SettingsModel):
    max_hours: float = Field(12, gt=0, description="Maximum duration of a recording; a longer one fails.")
    stall_s: int = Field(120, ge=1, description="A file fails if decoding yields no audio for this many seconds.")
    attempts: int = Field(
        4, ge=1, description="Consecutive runs that retry a transient failure before exponential backoff starts."
    )
    max_failed_share: float = Field(
        0.5, ge=0, le=1, description="The run fails if a larger fraction of the new files, and more than one, fails."
    )
    task_videos: int = Field(128, ge=1, description="Approximate maximum number of videos per task and Parquet file.")
    wave_tasks: int = Field(4, ge=1, description="Tasks per core between two commits.")


class CorpusSettings(SettingsModel):
    leave_out_music: bool = Field(False, description="Exclude videos classified as music from training.")
    research_set: str | None = Field(
        None, description="A table of indexed videos (`path` or `id`); unsupervised models train only on these."
    )
    background: int = Field(
        200, ge=0, description="Target background count; below half of it, unlabelled videos are added."
    )
    events_only: bool = Field(False, description="Exclude background from training and testing (classification).")
    test_negatives: Literal["all", "background"] = Field(
        "all", description="Whether other events' videos count as an event's negatives in the metrics."
    )
    inner_folds: int = Field(3, ge=2, le=100, description="Folds inside a training split, for fusion and calibration.")
    folds: int = Field(
        5, ge=2, le=100, description="Cross-validation folds, if the labels have no test split or folds."
    )
