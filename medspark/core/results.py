"""The types of the dictionaries that the public functions return, and that `--json` prints."""

from typing import Any, NotRequired, TypedDict

from medspark.core.measures import EventForecast, OccurrenceMeasures, RankingMeasures

type SettingsTree = dict[str, Any]
"""Settings by section, as in a TOML file. The detector registry determines the keys."""


class RunResult(TypedDict):
    """The keys of every command that writes a run record."""

    run: str
    stage_seconds: dict[str, float]
    """The wall time of `index`, `train` and `score`."""
    notes: NotRequired[list[str]]


class VideoLocation(TypedDict):
    id: str
    uri: str


class IndexFailure(TypedDict):
    uri: str
    reason: str


class IndexCounts(TypedDict):
    """The numbers of videos in one run of the index stage."""

    indexed: int
    unchanged: int
    failed: int
    failed_again: int
    """Those of `failed` that had failed in an earlier run."""
    passed_over: int
    """Files whose names show that they are not media."""
    moved: int
    pruned: int
    embedded: NotRequired[int]
    """Only with an encoder."""
    skipped: dict[str, int]
    """Files and directories, by the reason for skipping them."""
    statuses: dict[str, int]
    hours: float
    failures: list[IndexFailure]
    """The first few of `failed`."""


class IndexResult(RunResult, IndexCounts):
    """The result of `index`."""


class TrainedModel(TypedDict):
    model: str
    trained: list[str]
    """The detectors' names."""
    events: list[str]
    expected: dict[str, EventForecast]


class TrainResult(RunResult, TrainedModel):
    """The result of `train`."""


class TrainDnnResult(RunResult):
    """The result of `train_dnn`."""

    fits: list[str]


class Metrics(TypedDict):
    model: str
    protocol: str
    examples: int
    prior: float
    detectors: dict[str, RankingMeasures]
    """By ranking. The first is the default."""
    occurrences: NotRequired[OccurrenceMeasures]
    """Only if the test labels have times."""
    report: str
    """The path or URI of the HTML report."""


class MetricsDocument(Metrics):
    """The content of a file in a workspace's `metrics/`."""

    run: str
    notes: list[str]


class EvaluateResult(RunResult, Metrics):
    """The result of `evaluate`."""


class FitEventsResult(TrainResult, Metrics):
    """The result of `fit_events`."""


class ScoreCounts(TypedDict):
    model: str
    scored: int
    unchanged: int
    no_sound: int


class ScoreResult(RunResult, ScoreCounts):
    """The result of `score`."""


class PartialPipelineResult(RunResult):
    """The result of `run` after its index stage."""

    index: IndexCounts


class PipelineResult(PartialPipelineResult, FitEventsResult):
    """The result of `run`."""

    score: ScoreCounts


class DemoResult(PipelineResult):
    """The result of `demo`."""

    workspace: str


class ExportResult(TypedDict):
    """The result of `export`. It has `thresholds`, a file's URI, with `trials`, and `last_run` otherwise."""

    out: str
    rows: int
    model: str
    last_run: NotRequired[str]
    thresholds: NotRequired[str]


class SaveModelResult(TypedDict):
    """The result of `save_model`."""

    out: str
    model: str
    events: list[str]
    bytes: int


class CompactCounts(TypedDict):
    """`merged` files became `into` files, and `deleted` unreferenced ones were removed."""

    merged: int
    into: int
    deleted: int
    dropped_models: list[str]


class CompactResult(RunResult, CompactCounts):
    """The result of `compact`."""


class DeletedVideo(TypedDict):
    id: str
    uri: str | None
    still_in_source: bool | None
    """None if the URI is unknown or its store is unreachable."""


class DeletionCounts(TypedDict):
    rows: dict[str, int]
    """By table."""
    verdicts: int
    labels: int
    searches: int
    clips: int
    reports: list[str]
    redacted_files: int


class DeleteVideosResult(RunResult, DeletionCounts):
    """The result of `delete_videos`."""

    videos: list[DeletedVideo]
    renamed_events: dict[str, str]
    """The new name of each event that was named after a deleted video."""


class EventChange(TypedDict):
    event: str
    new_name: NotRequired[str]
    model: str | None
    """The current model after the change."""
    verdicts: int
    labels: int


class EventChangeResult(RunResult, EventChange):
    """The result of `delete_event` and `rename_event`."""


class IndexTotals(TypedDict):
    videos: int
    statuses: dict[str, int]
    hours: float
    music: int
    """The number of videos that are mostly music."""


class ModelStatus(TypedDict):
    id: str
    detectors: list[str]
    events: list[str]
    encoder: str | None
    prior: float
    expected: dict[str, EventForecast]
    thresholds: dict[str, dict[str, float]]
    """By ranking, and then by event."""
    scored: int


class StatusResult(IndexTotals):
    """The result of `status`."""

    index_files: int
    index_bytes: int
    features: SettingsTree
    embedded: int | None
    current_model: str | None
    served_model: str | None
    models: list[ModelStatus]


class VideoRow(VideoLocation):
    """A row of the table that `videos` returns."""

    status: str
    reason: str | None
    duration_s: float | None
    music_ratio: float | None


class HitRow(VideoLocation):
    """A row of the table that `search` and `detect` return."""

    event: str
    score: float
    start_s: float
    end_s: float
    detected: bool | None
    """None for a similarity, which has no threshold."""
    model: str | None


class SoundRow(TypedDict):
    """A row of the table that `sounds` returns."""

    sound: str
    videos: int
    share: float
