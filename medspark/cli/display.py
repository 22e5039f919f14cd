"""Format the results of commands as lines of text."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

from medspark.core.formatting import format_timestamp
from medspark.core.location import Location
from medspark.core.measures import EventForecast, OperatingPoint
from medspark.core.results import (
    CompactResult,
    DemoResult,
    ExportResult,
    IndexCounts,
    IndexResult,
    Metrics,
    PartialPipelineResult,
    PipelineResult,
    RunResult,
    SaveModelResult,
    ScoreCounts,
    SettingsTree,
    StatusResult,
    TrainedModel,
    VideoRow,
)

_THRESHOLD_HEADERS = {"recall": "recall", "false_alarms_per_hour": "false alarms/h"}
_DETECTOR_HEADERS = {
    "map": "MAP",
    "map_interval": "95% interval",
    "auc": "AUC",
    "accuracy": "accuracy",
    **_THRESHOLD_HEADERS,
}
_OCCURRENCE_HEADERS = {"map": "MAP", "f1": "F1", "median_iou": "median IoU", **_THRESHOLD_HEADERS}
_EVENT_HEADERS = {"positives": "positives", "ap": "AP", "threshold": "threshold", **_THRESHOLD_HEADERS}


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so that it cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield the lines of a table, with numeric columns right-aligned and text columns left-aligned."""
    values = list(rows)
    formatted_rows = [list(header), *([_format_value(value) for value in row] for row in values)]
    widths = [max(map(len, column)) for column in zip(*formatted_rows, strict=True)]
    is_text = [any(isinstance(row[column_index], str) for row in values) for column_index in range(len(header))]
    for row in formatted_rows:
        padded = (
            field.ljust(width) if is_left_aligned else field.rjust(width)
            for field, width, is_left_aligned in zip(row, widths, is_text, strict=True)
        )
        yield "  ".join(padded).rstrip()


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return " to ".join(map(_format_value, value))
    return (
        "-" if value is None else f"{value:.3f}" if isinstance(value, float) else escape_control_characters(str(value))
    )


def format_video_name(uri: str, video_id: str | None = None) -> str:
    """Return the video's path, preceded by `video_id` if that differs from `uri`."""
    path = str(Location.parse(uri))
    return path if video_id in (None, uri) else f"{video_id} ({path})"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count)


def format_index_result(result: IndexCounts) -> Iterator[str]:
    other_counts = _format_counts(
        {"pruned": result["pruned"], "moved": result["moved"], "embedded": result.get("embedded", 0)}
    )
    yield f"{result['indexed']:,} indexed, {result['unchanged']:,} unchanged, {result['failed']:,} failed" + (
        f"; {other_counts}" if other_counts else ""
    )
    if result["indexed"] or result["failed"]:
        yield f"By status: {_format_counts(result['statuses'])}. {result['hours']:,.2f} hours of sound."
    if result["passed_over"]:
        yield f"Passed over as not media: {result['passed_over']:,}"
    if skipped := _format_counts(result["skipped"]):
        yield f"Skipped files and directories: {skipped}"
    for failure in result["failures"]:
        yield escape_control_characters(f"  failed: {format_video_name(failure['uri'])}: {failure['reason']}")
    if result["failed"] > len(result["failures"]):
        yield "  `medspark status --videos` lists the other failures."


def format_train_result(result: TrainedModel) -> Iterator[str]:
    yield escape_control_characters(
        f"Model {result['model']} is current: {', '.join(result['trained'])} for {', '.join(result['events'])}"
    )
    yield from _format_forecasts(result["expected"])
    yield "Run `medspark score` to search with it."


def _format_forecasts(forecasts: Mapping[str, EventForecast]) -> Iterator[str]:
    """Yield a table of the expected results at each event's threshold, and then the advice on missing labels."""

    def format_estimate(estimate: float, interval: Sequence[float]) -> str:
        return f"{estimate:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"

    rows = [
        [
            event,
            _format_percentage(forecast["prior"]),
            _format_min_score(forecast["threshold"]),
            format_estimate(forecast["precision"], forecast["precision_interval"]),
            format_estimate(forecast["recall"], forecast["recall_interval"]),
            forecast["detections"],
        ]
        for event, forecast in forecasts.items()
    ]
    if rows:
        yield "\nExpected at each event's threshold. Precision assumes the prior; the count is for this collection."
        yield from format_table(["event", "prior", "threshold", "precision", "recall", "videos detected"], rows)
        yield from (
            escape_control_characters(f"{event}: {row['advice']}") for event, row in forecasts.items() if row["advice"]
        )
        yield ""


def _format_percentage(fraction: float) -> str:
    return f"{float(f'{100 * fraction:.2g}'):g}%"


def _format_min_score(score: float) -> str:
    from medspark.evaluation.operating_points import round_score_down  # NumPy is not imported for --help

    return f"{round_score_down(score):<05}"


def format_metrics(result: Metrics) -> Iterator[str]:
    name, default_ranking = next(iter(result["detectors"].items()))
    yield f"\n{name}, on {result['examples']:,} examples ({result['protocol']})"
    formatted = {
        event: {**row, "threshold": _format_min_score(row["threshold"])}
        for event, row in default_ranking["events"].items()
    }
    events = ([event, *(measures[key] for key in _EVENT_HEADERS)] for event, measures in formatted.items())
    yield from format_table(["event", *_EVENT_HEADERS.values()], events)
    yield "\nThe --min-score to ask for, if the share of the videos that have the event is its prior"
    header = [
        f"{point['precision']:.0%} precision"
        for point in next(iter(default_ranking["events"].values()))["operating_points"]
    ]
    points = (
        [event, _format_percentage(measures["prior"]), *map(_format_operating_point, measures["operating_points"])]
        for event, measures in default_ranking["events"].items()
    )
    yield from format_table(["event", "prior", *header], points)
    if occurrences := result.get("occurrences"):
        measures = ", ".join(
            f"{label} {_format_value(occurrences.get(key))}" for key, label in _OCCURRENCE_HEADERS.items()
        )
        yield f"\nOccurrences: {measures}"
    yield ""
    detectors = (
        [name, *(measures.get(key) for key in _DETECTOR_HEADERS)] for name, measures in result["detectors"].items()
    )
    yield from format_table(["detector", *_DETECTOR_HEADERS.values()], detectors)
    yield escape_control_characters(f"Chance MAP is {_format_value(default_ranking['chance_map'])}.")
    yield escape_control_characters(f"The report: {result['report']}")


def _format_operating_point(point: OperatingPoint) -> str:
    from medspark.evaluation.operating_points import TOO_FEW_LABELS, format_missing_labels

    if point["reason"]:
        return (
            f"{TOO_FEW_LABELS}: needs {format_missing_labels(point)}"
            if point["reason"] == TOO_FEW_LABELS
            else point["reason"]
        )
    assert point["score"] is not None
    rates = f"recall {point['recall']:.2f}, {point['false_alarms_per_hour']:.1f} false alarms/h"
    return f"{_format_min_score(point['score'])} ({rates})"


def format_score_result(result: ScoreCounts) -> Iterator[str]:
    skipped = f", {result['no_sound']:,} without usable sound" if result["no_sound"] else ""
    yield f"{result['scored']:,} scored, {result['unchanged']:,} unchanged{skipped}, by model {result['model']}"


def format_partial_run(summary: IndexResult | PartialPipelineResult) -> Iterator[str]:
    """Yield the index stage's counts, from the `summary` of a `TooManyFailuresError`."""
    return format_index_result(cast(IndexCounts, summary.get("index", summary)))


def format_run_result(result: PipelineResult) -> Iterator[str]:
    yield from format_index_result(result["index"])
    yield from format_metrics(result)
    yield from _format_forecasts(result["expected"])
    yield from format_score_result(result["score"])


def format_demo_result(result: DemoResult) -> Iterator[str]:
    yield from format_run_result(result)
    yield f"\nNext, hear what it found and what it missed: medspark serve -w {shlex.quote(result['workspace'])}"


def format_export_result(result: ExportResult) -> Iterator[str]:
    details = (
        f"thresholds in {Location.parse(result['thresholds'])}"
        if "thresholds" in result
        else f"last run: {result['last_run']}"
    )
    yield escape_control_characters(f"{result['rows']:,} rows in {Location.parse(result['out'])}; {details}")


def format_toml(settings: SettingsTree, section: str = "") -> Iterator[str]:
    """Yield the lines of a file that `--config` reads. A key with no value becomes a comment."""
    if section:
        yield f"\n[{section[:-1]}]"
    for key, value in settings.items():
        if not isinstance(value, dict):
            yield f"# {key} =" if value is None else f"{key} = {json.dumps(value, ensure_ascii=False)}"
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from format_toml(value, f"{section}{key}.")


def format_save_model_result(result: SaveModelResult) -> Iterator[str]:
    yield escape_control_characters(
        f"Model {result['model']} is in {Location.parse(result['out'])} ({result['bytes'] / 1e6:,.1f} MB)."
    )


def format_compact_result(result: CompactResult) -> Iterator[str]:
    yield f"{result['merged']:,} files merged into {result['into']:,}; {result['deleted']:,} dead ones deleted"


def format_stage_result(result: RunResult) -> Iterator[str]:
    yield f"Run {result['run']} is done."


def format_videos(rows: Iterable[VideoRow]) -> Iterator[str]:
    yield from format_table(
        ["status", "length", "music", "video", "reason"],
        (
            [
                row["status"],
                row["duration_s"] and format_timestamp(round(row["duration_s"])),
                row["music_ratio"],
                format_video_name(row["uri"], row["id"]),
                row["reason"] or "",
            ]
            for row in rows
        ),
    )


def format_status_result(result: StatusResult) -> Iterator[str]:
    status_counts = _format_counts(result["statuses"]) or "none"
    yield f"{result['videos']:,} videos: {status_counts}; {result['music']:,} mostly music"
    storage_summary = f"{result['index_bytes'] / 1e6:,.1f} MB in {result['index_files']:,} files"
    yield f"{result['hours']:,.2f} hours of sound, {storage_summary}"
    if result["features"]["encoder"]:
        yield escape_control_characters(f"{result['embedded']:,} videos embedded by {result['features']['encoder']}")
    for model in result["models"]:
        roles = [role for role in ("current", "served") if result.get(f"{role}_model") == model["id"]]
        yield escape_control_characters(
            f"Model {model['id']}{' (' + ', '.join(roles) + ')' if roles else ''}: {', '.join(model['detectors'])}; "
            f"{model['scored']:,} videos scored; events: {', '.join(model['events'])}"
        )
        if "current" in roles:
            yield from _format_forecasts(model["expected"])
