"""Write NIST's detection and threshold files for a trial index, in the format that F4DE reads."""

import csv
import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.core.results import ExportResult
from medspark.inputs.datasets.trecvid import TrecvidMetadata, Trial, read_trials
from medspark.inputs.labels.label import Label, normalise_name
from medspark.inputs.labels.matching import match_labels_to_videos, report_unmatched
from medspark.scoring.model_selection import get_event_index
from medspark.workspace.integrity import verify_table
from medspark.workspace.models import ModelRecord, get_score_column_name, load_labelled, open_scores_table
from medspark.workspace.runs import iter_runs
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

_TIME_COLUMNS = ("DetectionTPT", "EAGTPT", "EMDTPT", "EBGMDTPT", "SEARCHMDTPT")
LAYOUTS = {
    "plain": (("TrialID", "Score"), ("EventID", "DetectionThreshold", _TIME_COLUMNS[0])),
    "med13": (("TrialID", "Score"), ("EventID", "DetectionThreshold", *_TIME_COLUMNS)),
    "med14": (("TrialID", "Score", "Rank"), ("EventID", "DetectionThreshold", "RankThreshold", *_TIME_COLUMNS)),
}


def write_submission(
    workspace: Workspace, model: ModelRecord, ranking: str, trial_index: Location, output_stem: Location, layout: str
) -> ExportResult:
    """Write `OUT.detection.csv` and `OUT.threshold.csv`. A trial whose clip has no score gets 0.

    Args:
        ranking: The key in `model.rankings` whose scores and thresholds are written.
        trial_index: The TRECVID TrialIndex table.
        output_stem: The path `OUT`.
        layout: A key of `LAYOUTS`.
    """
    if layout not in LAYOUTS:
        raise UserError(f"{format_option('layout')} is {layout!r}; it must be one of {', '.join(LAYOUTS)}.")
    verify_table(workspace, model, open_scores_table(workspace, model))
    trials, metadata = read_trials(trial_index), TrecvidMetadata(trial_index)
    if not trials:
        raise UserError(f"{trial_index} has no trials.")
    trials_by_event: dict[str, dict[str, Trial]] = defaultdict(dict)
    for trial_id, trial in trials.items():
        trials_by_event[trial.event_id][trial_id] = trial
    model_events = {normalise_name(event) for event in model.events}
    event_indices = {
        event_id: get_event_index(
            model, event_id if normalise_name(event_id) in model_events else metadata.get_event_name(event_id)
        )
        for event_id in trials_by_event
    }
    clips = list(dict.fromkeys(trial.clip for trial in trials.values()))
    columns = [get_score_column_name(ranking, event_index) for event_index in set(event_indices.values())]
    scores = _read_clip_scores(
        workspace, model, [metadata.create_clip_label(str(trial_index), clip) for clip in clips], columns
    )
    clip_indices = {clip: index for index, clip in enumerate(clips)}

    detections, thresholds, hours = [], [], _estimate_processing_hours(workspace, model, len(clips))
    for event_id, event_trials in trials_by_event.items():
        event_index = event_indices[event_id]
        clip_scores = scores[get_score_column_name(ranking, event_index)].fill_null(0).to_pylist()
        threshold = model.rankings[ranking]["thresholds"][event_index]
        ranked_trials = sorted(
            (-clip_scores[clip_indices[trial.clip]], trial_id) for trial_id, trial in event_trials.items()
        )
        detections += [
            {"TrialID": trial_id, "Score": -score, "Rank": rank}
            for rank, (score, trial_id) in enumerate(ranked_trials, start=1)
        ]
        detected_count = sum(-score >= threshold for score, _ in ranked_trials)
        thresholds.append(
            {
                "EventID": event_id,
                "DetectionThreshold": threshold,
                "RankThreshold": detected_count + 1,
                **hours[event_index],
            }
        )
    if "Rank" not in LAYOUTS[layout][0]:
        trial_indices = {trial_id: index for index, trial_id in enumerate(trials)}
        detections.sort(key=lambda row: trial_indices[str(row["TrialID"])])
    files = [output_stem.parent / f"{output_stem.name}.{file_type}.csv" for file_type in ("detection", "threshold")]
    for file, header, rows in zip(files, LAYOUTS[layout], (detections, thresholds), strict=True):
        _write_csv(file, header, rows)
    return {"out": files[0].uri, "thresholds": files[1].uri, "rows": len(detections), "model": model.id}


def _read_clip_scores(workspace: Workspace, model: ModelRecord, clips: Sequence[Label], columns: list[str]) -> pa.Table:
    """Return `id` and the score `columns`, with a row per clip. The row of a clip without scores is null."""
    videos = match_labels_to_videos(
        clips, (row for rows in workspace.index.scan_columns(["id", "uri"]) for row in rows.to_pylist())
    )
    report_unmatched(clips, videos, "clips of the trials")
    ids = pa.array([video and video["id"] for video in videos], pa.string())
    table = open_scores_table(workspace, model)
    with table.translate_read_errors():
        scored_rows = table.to_dataset().to_table(["id", *columns], pc.field("id").isin(ids))
    scored_rows = scored_rows.take(pc.index_in(ids, scored_rows["id"].combine_chunks()))
    if missing_count := scored_rows["id"].null_count:
        log.warning(
            "%d of the %d clips are not indexed, have no audio or are not scored: their score is 0.",
            missing_count,
            len(ids),
        )
    return scored_rows


def _estimate_processing_hours(workspace: Workspace, model: ModelRecord, clip_count: int) -> list[dict[str, str]]:
    """Return each event's share of the wall-clock hours that the workspace's runs recorded, by `_TIME_COLUMNS`."""
    seconds_by_stage: dict[str, float] = defaultdict(float)
    for run in iter_runs(workspace):
        for stage, elapsed_s in run.get("stage_seconds", {}).items():
            seconds_by_stage[stage] += elapsed_s if stage == "index" or run.get("model", model.id) == model.id else 0
    labelled = load_labelled(workspace, model)
    event_count, video_count = len(model.events), workspace.index.load_snapshot().row_count
    index_s_per_video = seconds_by_stage["index"] / video_count
    scoring_s = seconds_by_stage["score"] / video_count * clip_count / event_count
    seconds_by_event = [
        (
            scoring_s,
            seconds_by_stage["train"] / event_count,
            index_s_per_video * positive_count,
            index_s_per_video * labelled.background_count,
            index_s_per_video * clip_count,
        )
        for positive_count in labelled.positive_counts
    ]
    return [
        {name: f"{value / 3600:.6f}" for name, value in zip(_TIME_COLUMNS, times, strict=True)}
        for times in seconds_by_event
    ]


def _write_csv(file: Location, header: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    with io.StringIO() as text:
        writer = csv.DictWriter(text, header, extrasaction="ignore", quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        file.write(text.getvalue().encode())
