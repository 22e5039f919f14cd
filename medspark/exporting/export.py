"""The `export` command, which writes hits to files. It starts no JVM."""

import os
from dataclasses import replace
from typing import Unpack

from medspark.config import Options, load_settings
from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.core.results import ExportResult
from medspark.exporting.change_feed import FEED_SCHEMA, ChangeFeed, read_cursor
from medspark.exporting.directory import open_output_directory
from medspark.exporting.nist import write_submission
from medspark.exporting.registry import FORMATS
from medspark.exporting.writers import group_hits_by_video, write_table
from medspark.scoring.hit_filter import HitFilter
from medspark.scoring.model_selection import (
    create_result_reader,
    get_event_index,
    load_results_snapshot,
    load_served_model,
    resolve_ranking,
)
from medspark.workspace.workspace import Workspace


def export(
    workspace: PathLike,
    *,
    out: PathLike,
    since: str | None = None,
    occurrences: bool = False,
    detected: bool = False,
    min_score: float | None = None,
    event: str | None = None,
    model: str | None = None,
    format: str | None = None,
    trials: PathLike | None = None,
    layout: str | None = None,
    **options: Unpack[Options],
) -> ExportResult:
    """Atomically write a row per video and event, or per occurrence, to a .csv or .parquet file.

    Args:
        out: The output file, the output directory for a `format`, or the file name stem for `trials`.
        since: The `last_run` of an earlier export's result. Only the changes since then are written, and a row with no
            score retracts an earlier row.
        occurrences: Write a row per occurrence.
        detected: Write only the rows that reach the event's detection threshold.
        min_score: Write only the rows with at least this score.
        event: The only event to export. The default is all.
        model: The model whose scores are read. The default is the served model.
        format: `audacity`, `vtt` or `clips`. The detected occurrences are written to files that replace those of an
            earlier export. `occurrences` or `min_score` includes weak occurrences too.
        trials: A TRECVID trial index. NIST's `OUT.detection.csv` and `OUT.threshold.csv` are written instead.
        layout: The columns of NIST's files: `plain` (the default), `med13` or `med14`.
    """
    hit_filter = HitFilter(occurrences=occurrences, min_score=min_score, detected=detected)
    settings = load_settings(options)
    source_workspace, output_location = Workspace.open(workspace, settings.features), Location.parse(out)
    if trials is not None:
        if (since, min_score, event, format) != (None,) * 4 or occurrences or detected:
            filters = ("since", "min_score", "event", "format", "occurrences", "detected")
            raise UserError(
                f"{format_option('trials')} writes a score for every trial, so it cannot be combined with "
                f"{', '.join(map(format_option, filters))}."
            )
        is_directory = os.fspath(out).endswith("/") or output_location.is_directory()
        stem = (
            output_location / "medspark"
            if is_directory
            else output_location.parent / output_location.name.removesuffix(".csv")
        )
        selected_model = load_served_model(source_workspace, model)
        return write_submission(
            source_workspace,
            selected_model,
            resolve_ranking(selected_model, options),
            Location.parse(trials),
            stem,
            layout or "plain",
        )
    _check_destination(output_location, format, since, layout)
    if format is not None:
        hit_filter = replace(
            hit_filter, occurrences=True, detected=detected or not (occurrences or min_score is not None)
        )
    selected_model = load_served_model(source_workspace, model)
    reader = create_result_reader(selected_model, options, hit_filter)
    reader.verify_table(source_workspace)
    feed = ChangeFeed(
        workspace=source_workspace,
        reader=reader,
        snapshot=load_results_snapshot(source_workspace, reader),
        event=None if event is None else selected_model.events[get_event_index(selected_model, event)],
    )
    if format is None:
        tables = feed.iter_hits() if since is None else feed.iter_changes(read_cursor(source_workspace, since, reader))
        row_count = write_table(output_location, tables, FEED_SCHEMA)
    else:
        videos = group_hits_by_video(feed.iter_hits(extra_columns=["revision"]))
        with open_output_directory(output_location, format, feed.event) as directory:
            row_count = FORMATS[format](directory, videos, source_workspace, settings.index)
    return {"out": output_location.uri, "rows": row_count, "model": selected_model.id, "last_run": str(feed.cursor)}


def _check_destination(output_location: Location, format: str | None, since: str | None, layout: str | None) -> None:
    if layout is not None:
        raise UserError(f"{format_option('layout', layout)} requires {format_option('trials')}.")
    if format is None and not output_location.name.lower().endswith((".csv", ".parquet")):
        raise UserError(
            f"{format_option('out')} is {output_location}; it must end in .csv or .parquet, "
            f"or be a directory for a {format_option('format')} ({', '.join(FORMATS)})."
        )
    if format not in (None, *FORMATS):
        raise UserError(f"{format_option('format')} is {format!r}; it must be one of {', '.join(FORMATS)}.")
    if format is not None and since is not None:
        raise UserError(
            f"{format_option('since')} cannot be combined with {format_option('format', format)}: "
            "only a table can retract rows."
        )
    if format is not None and output_location.is_file():
        raise UserError(f"{output_location} is a file, and {format_option('format')} writes to a directory.")
