"""Write a label track for each video, which Audacity reads with File > Import > Labels."""

from collections.abc import Iterable

from medspark.exporting.directory import OutputDirectory
from medspark.exporting.writers import Hit, write_tracks
from medspark.inputs.settings import IndexSettings
from medspark.workspace.workspace import Workspace


def write_label_tracks(
    directory: OutputDirectory, videos: Iterable[list[Hit]], workspace: Workspace, index_settings: IndexSettings
) -> int:
    """Write a `.txt` file per video. This is a `registry.FormatWriter`."""
    return write_tracks(directory, videos, ".txt", _format_label_track)


def _format_label_track(hits: list[Hit]) -> str:
    """Return a tab-separated line per hit. Event names need no escaping: their whitespace is normalised on input."""
    return "".join(f"{hit['start_s']:.2f}\t{hit['end_s']:.2f}\t{_format_label_text(hit)}\n" for hit in hits)


def _format_label_text(hit: Hit) -> str:
    return hit["event"] if hit["detected"] else f"{hit['event']} (weak, {hit['score']:.2f})"
