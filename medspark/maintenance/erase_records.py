"""Remove deleted videos from the workspace's records: reports, metrics, run summaries and front-end metadata."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from markupsafe import escape

from medspark.maintenance.video_lookup import DeletedVideos, list_files
from medspark.workspace.safetensors_io import load_intact_state, save_state
from medspark.workspace.workspace import Workspace

_REDACTED = "[deleted]"


def _list_file_names(videos: DeletedVideos) -> set[str]:
    """Return each file's name, as it is shown and as it is percent-encoded in a URI."""
    return {text.rpartition("/")[2] for location in videos.locations for text in (str(location), location.uri)}


def _compile_pattern(file_names: Collection[str], phrases: Collection[str]) -> re.Pattern[str]:
    """Return a pattern for the `phrases`, and for the `file_names` where they are not part of a longer name."""
    alternatives = [*map(re.escape, phrases), *(rf"(?<![\w.%-]){re.escape(name)}(?![\w%-])" for name in file_names)]
    return re.compile("|".join(sorted(alternatives, key=len, reverse=True)) or "(?!)")


def delete_reports(workspace: Workspace, videos: DeletedVideos, old_event_names: Collection[str]) -> list[str]:
    """Delete the HTML reports that name one of the videos, since they may embed its audio. Return their names.

    A report shows paths and not ids, so all of them are deleted if a video's path is unknown.
    """
    has_unknown_path = not all(videos.uris_by_id.values())
    pattern = _compile_pattern(
        [str(escape(name)) for name in _list_file_names(videos)], list(map(escape, old_event_names))
    )
    reports = [
        file
        for file in list_files(workspace.get_directory("metrics"), ".html")
        if has_unknown_path or pattern.search(file.read().decode())
    ]
    for report in reports:
        report.delete_recursively()
    return sorted(report.name for report in reports)


def redact_summaries(workspace: Workspace, videos: DeletedVideos, renamed_events: Mapping[str, str]) -> int:
    """Replace the videos' ids and file names in the runs' summaries and the metrics. Return the number of files."""
    paths = {text for location in videos.locations for text in (str(location), location.uri)}
    # An id can be a small number, so inside a message only its quoted form is replaced.
    pattern = _compile_pattern(_list_file_names(videos), [*paths, *map(repr, videos.ids), *renamed_events])

    def redact_value(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {renamed_events.get(name, name): redact_value(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [redact_value(item) for item in value]
        if not isinstance(value, str):
            return value
        if key == "id" and value in videos.ids:
            return _REDACTED
        return pattern.sub(lambda match: renamed_events.get(match[0], _REDACTED), value)

    redacted_count = 0
    for directory in ("runs", "metrics"):
        for file in list_files(workspace.get_directory(directory), ".json"):
            if (redacted := redact_value(document := file.read_json())) != document:
                file.write_json(redacted)
                redacted_count += 1
    return redacted_count


def redact_front_ends(workspace: Workspace, videos: DeletedVideos) -> int:
    """Remove the videos' ids from each front end's record of its input videos. Return the number of changed files."""
    deleted_ids, file_names, changed_count = videos.ids, _list_file_names(videos), 0

    def is_deleted(video_id: str) -> bool:
        # A test video that has moved is recorded under its old URI. Without its entry, a front end is fitted again.
        return video_id in deleted_ids or ("://" in video_id and video_id.rpartition("/")[2] in file_names)

    for file in list_files(workspace.get_directory("bases"), ".safetensors"):
        if (state := load_intact_state(file)) is None:
            file.delete_recursively()
            continue
        arrays, record = state
        redacted = {
            "left_out": [video_id for video_id in record["left_out"] if not is_deleted(video_id)],
            "research_set": record["research_set"]
            and [video_id for video_id in record["research_set"] if video_id not in deleted_ids],
        }
        if redacted != record:
            save_state(file, arrays, redacted)
            changed_count += 1
    return changed_count
