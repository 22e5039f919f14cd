"""The types of the accuracy measures in results. A measure is None where the test set cannot determine it."""

from typing import NotRequired, TypedDict


class OperatingPoint(TypedDict):
    """Either `score`, `recall` and `false_alarms_per_hour` are set, or `reason` is."""

    precision: float
    score: float | None
    recall: float | None
    false_alarms_per_hour: float | None
    reason: str | None
    missing_positives: int
    missing_negatives: int
    """With the reason `TOO_FEW`, the minimum numbers of additional test examples that could show the precision."""


class DecisionMeasures(TypedDict):
    """The measures that one event and the mean over events both have. `best_` and `min_` are over all thresholds."""

    auc: float | None
    f1: float | None
    best_f1: float | None
    r0: float | None
    best_r0: float | None
    ndc: float | None
    min_ndc: float | None
    accuracy: float | None
    recall: float | None
    false_alarms_per_hour: float | None


class EventMeasures(DecisionMeasures):
    ap: float | None
    chance_ap: float | None
    positives: int
    prior: float
    operating_points: list[OperatingPoint]
    threshold: NotRequired[float]
    """The final model's threshold, which every command's result has."""


class RankingMeasures(DecisionMeasures):
    map: float | None
    chance_map: float | None
    map_interval: list[float] | None
    """The bounds of the 95% bootstrap interval."""
    events: dict[str, EventMeasures]


class EventOccurrenceMeasures(TypedDict):
    labelled: int
    ap: float
    precision: float | None
    recall: float
    f1: float
    median_iou: float | None
    false_alarms_per_hour: float | None


class OccurrenceMeasures(TypedDict):
    """The means over `events`."""

    map: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    median_iou: float | None
    false_alarms_per_hour: float | None
    events: dict[str, EventOccurrenceMeasures]


class Forecast(TypedDict):
    """The expected results of one event at its threshold, in the collection as it was at training."""

    precision: float
    recall: float
    precision_interval: list[float]
    recall_interval: list[float]
    """80% credible intervals."""
    detections: int
    """The expected number of detected videos."""
    advice: str | None
    """The labels that are missing for a reliable decision, if any are."""


class EventForecast(Forecast):
    prior: float
    threshold: float
