"""The registry of the formats of `export --format`."""

from collections.abc import Callable, Iterable

from medspark.exporting import audacity, vtt
from medspark.exporting.directory import OutputDirectory
from medspark.exporting.writers import Hit
from medspark.inputs.settings import IndexSettings
from medspark.workspace.workspace import Workspace

type FormatWriter = Callable[[OutputDirectory, Iterable[list[Hit]], Workspace, IndexSettings], int]
"""Writes the files of a format, given each video's occurrences in time order, and returns the occurrence count."""


def _write_clips(
    directory: OutputDirectory, videos: Iterable[list[Hit]], workspace: Workspace, index_settings: IndexSettings
) -> int:
    from medspark.exporting.clips import write_clips  # Deferred: only this format needs the decoding client.

    return write_clips(directory, videos, workspace, index_settings)


FORMATS: dict[str, FormatWriter] = {
    "audacity": audacity.write_label_tracks,
    "vtt": vtt.write_subtitles,
    "clips": _write_clips,
}
"""The writers by format name. The name is stored in the output directory, in the manifest's file name."""
