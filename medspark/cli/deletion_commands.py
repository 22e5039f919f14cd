"""The commands that delete videos, and delete or rename events."""

from collections.abc import Iterator

import click

import medspark
from medspark.cli.command import Command
from medspark.cli.display import escape_control_characters, format_video_name
from medspark.cli.options import WORKSPACE
from medspark.core.results import DeleteVideosResult, EventChangeResult

_SOURCE_STATES = {
    True: "The source still has this file, so the next `index` adds it again unless you delete it or pass --exclude.",
    False: "The source no longer has this file.",
    None: "Whether the source still has this file could not be checked.",
}


def _format_deleted_videos(result: DeleteVideosResult) -> Iterator[str]:
    for video in result["videos"]:
        yield escape_control_characters(
            f"Deleted {format_video_name(video['uri'], video['id']) if video['uri'] else video['id']}"
        )
        yield f"  {_SOURCE_STATES[video['still_in_source']]}"
    counts = {f"rows of {table}": count for table, count in result["rows"].items()}
    counts |= {name: result[name] for name in ("verdicts", "labels", "searches", "clips")}
    counts["mentions in other files"] = result["redacted_files"]
    yield f"Removed: {', '.join(f'{name} ({count:,})' for name, count in counts.items() if count) or 'no rows'}."
    if result["reports"]:
        yield f"Reports deleted: {', '.join(result['reports'])}. `medspark evaluate` writes a new one."
    for old_name, new_name in result["renamed_events"].items():
        yield escape_control_characters(
            f"The event {old_name!r} was named after a deleted video, and is now {new_name!r}."
        )
    if result["renamed_events"]:
        yield "Rows exported under the old name cannot be retracted: export everything again, without --since."
    if "scores" in result["rows"]:
        yield "The ids remain in the history that `export --since` reads, until `compact --keep-days` drops it."


def _format_event_change(result: EventChangeResult) -> Iterator[str]:
    change = f"renamed to {result['new_name']!r}" if "new_name" in result else "deleted"
    counts = f"{result['verdicts']:,} verdicts and {result['labels']:,} label rows of the stored models"
    yield escape_control_characters(f"The event {result['event']!r} is {change}, with {counts}.")
    yield f"Model {result['model']} is current." if result["model"] else "The workspace has no current model."


COMMANDS = (
    Command(
        "delete-videos",
        "Erase videos from the whole workspace",
        details="Each of VIDEOS is an id or a path. The source files are not modified.",
        options=[click.Argument(["videos"], nargs=-1, required=True), WORKSPACE],
        examples=["videos/private.mp4 -w ws"],
        load_function=lambda: medspark.delete_videos,
        format_result=_format_deleted_videos,
    ),
    Command(
        "delete-event",
        "Remove an event, with its verdicts and labels, without training again",
        options=[click.Argument(["event"]), WORKSPACE],
        examples=["siren -w ws"],
        load_function=lambda: medspark.delete_event,
        format_result=_format_event_change,
    ),
    Command(
        "rename-event",
        "Rename an event in the model, its verdicts and its labels",
        options=[click.Argument(["old_name"]), click.Argument(["new_name"]), WORKSPACE],
        examples=["siren 'police siren' -w ws"],
        load_function=lambda: medspark.rename_event,
        format_result=_format_event_change,
    ),
)
