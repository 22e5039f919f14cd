"""`delete-videos`: erase videos from the whole workspace, as a takedown requires."""

import os
from collections.abc import Mapping, Sequence
from typing import Unpack

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.core.results import DeletedVideo, DeleteVideosResult, DeletionCounts
from medspark.engine.repair import repair_results
from medspark.engine.run import RunContext, start_run
from medspark.maintenance.erase_records import delete_reports, redact_front_ends, redact_summaries
from medspark.maintenance.erase_tables import delete_rows
from medspark.maintenance.model_edits import has_any_event, replace_model
from medspark.maintenance.retention import remove_models
from medspark.maintenance.video_lookup import DeletedVideos, find_videos
from medspark.workspace.archive import delete_archives
from medspark.workspace.change_log import record_drop
from medspark.workspace.label_edits import delete_video_labels
from medspark.workspace.models import list_models


def delete_videos(
    videos: PathLike | Sequence[PathLike], workspace: PathLike, **options: Unpack[Options]
) -> DeleteVideosResult:
    """Erase the videos' audio, features, scores, labels, verdicts and names from every file of the workspace.

    Each of `videos` is an id, a URI or a path. A video that was pruned earlier can be named too. The models stay
    usable, and the source's files are not touched. Returns what was removed; the run's record gets only the counts.
    Raises `UserError` for a name that the workspace has no record of, after it has deleted the other videos.
    """
    names = [os.fspath(name) for name in ([videos] if isinstance(videos, str | os.PathLike) else videos)]
    if not names or not all(names):
        raise UserError("`videos` must have at least one id or path, and no empty one.")
    with start_run("delete-videos", workspace, options) as run:
        run.check_exclusive()
        run.workspace.prepare_index_update()
        for model in list_models(run.workspace):
            run.add_warnings(repair_results(run.cluster, run.workspace, model))
        deleted_videos = find_videos(run, names)
        counts, renamed_events = _delete_video_data(run, deleted_videos) if deleted_videos.uris_by_id else (None, {})
        summary = run.record_result(counts or {})
    if deleted_videos.unmatched_names or counts is None:
        raise UserError(
            f"The workspace has no record of {', '.join(map(repr, deleted_videos.unmatched_names))}. "
            f"`medspark status --videos` lists the ids and paths. Videos deleted: {len(deleted_videos.uris_by_id)}."
        )
    rows: list[DeletedVideo] = [
        {"id": video_id, "uri": uri or None, "still_in_source": _is_in_source(uri)}
        for video_id, uri in sorted(deleted_videos.uris_by_id.items())
    ]
    return {"videos": rows, **summary, **counts, "renamed_events": dict(renamed_events)}


def _delete_video_data(run: RunContext, videos: DeletedVideos) -> tuple[DeletionCounts, Mapping[str, str]]:
    """Return the counts of what was removed, and the new names of the events that were named after a video."""
    workspace = run.workspace
    label_changes = delete_video_labels(workspace, {*videos.ids, *filter(None, videos.uris_by_id.values())})
    renamed_events = label_changes.renamed_events
    if models := [model for model in list_models(workspace) if has_any_event(model, renamed_events)]:
        for model in models:
            replace_model(run, model, renamed_events)
            record_drop(workspace, model.id)
        remove_models(workspace, models)
    delete_archives(workspace, lambda archive: has_any_event(archive.model, renamed_events))
    reports = delete_reports(workspace, videos, renamed_events)
    redacted_count = redact_summaries(workspace, videos, renamed_events) + redact_front_ends(workspace, videos)
    counts: DeletionCounts = {
        "rows": delete_rows(run, videos),
        "verdicts": label_changes.verdict_count,
        "labels": label_changes.stored_label_count,
        "searches": label_changes.query_count,
        "clips": label_changes.clip_count,
        "reports": reports,
        "redacted_files": redacted_count,
    }
    return counts, renamed_events


def _is_in_source(uri: str | None) -> bool | None:
    """Return whether the video's file exists, or None if its URI is unknown or its store cannot be reached."""
    try:
        return Location.parse(uri).is_file() if uri else None
    except OSError:
        return None
