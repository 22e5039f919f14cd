"""Write WebVTT subtitles for each video, with a cue for each occurrence."""

import html
from collections.abc import Iterable

from medspark.exporting.directory import OutputDirectory
from medspark.exporting.writers import Hit, write_tracks
from medspark.inputs.settings import IndexSettings
from medspark.workspace.workspace import Workspace


def write_subtitles(
    directory: OutputDirectory, videos: Iterable[list[Hit]], workspace: Workspace, index_settings: IndexSettings
) -> int:
    """Write a `.vtt` file per video. This is a `registry.FormatWriter`."""
    return write_tracks(directory, videos, ".vtt", _format_subtitles)


def _format_subtitles(hits: list[Hit]) -> str:
    cues = (
        f"{_format_timestamp(hit['start_s'])} --> {_format_timestamp(hit['end_s'])}\n"
        f"{html.escape(hit['event'], quote=False)} ({hit['score']:.2f})\n"
        for hit in hits
    )
    return "\n".join(["WEBVTT\n", *cues])


def _format_timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
