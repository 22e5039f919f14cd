"""Read labels from tables in any supported layout, or from directories with a subdirectory per event."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.inputs.dataframes import (
    TableLike,
    is_spark_dataframe,
    is_table_like,
    list_parquet_files,
    wrap_parquet_directory,
    wrap_table,
)
from medspark.inputs.datasets import audioset, freesound, trecvid
from medspark.inputs.labels import label_studio, table_formats
from medspark.inputs.labels.columns import COLUMN_ALIASES, YOUTUBE_ID_COLUMNS, choose_columns
from medspark.inputs.labels.directories import read_directory_labels
from medspark.inputs.labels.label import Label, normalise_name
from medspark.inputs.labels.multilabel_parsing import split_event_lists
from medspark.inputs.tables.reader import read_header

log = logging.getLogger(__name__)

MAX_ROWS = 2_000_000
MAX_EVENTS = 1_000

_KNOWN_HEADERS = {
    *chain(*COLUMN_ALIASES.values()),
    *table_formats.YLI_MED_COLUMNS,
    *trecvid.KEY_COLUMNS,
    *audioset.CLASS_COLUMNS,
}

Labels = PathLike | TableLike | Sequence[PathLike | TableLike]
"""A file, directory or table, or a sequence of them in which later ones override earlier ones."""


def read_labels(sources: Labels, *, needs_event: bool = True) -> list[Label]:
    """Return the labels of all `sources`, with one event per label and one spelling per event.

    If `needs_event` is false, the sources only identify videos, and need no event column.
    """
    source_list: list[Any] = (
        list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    )
    locations = [
        _open_label_source(source, f" {source_number}" * (len(source_list) > 1))
        for source_number, source in enumerate(source_list, start=1)
    ]
    labels: list[Label] = []
    empty_sources = []
    for source_index, location in enumerate(locations):
        source_labels = list(islice(_read_source(location, locations, needs_event), MAX_ROWS + 1 - len(labels)))
        labels += (
            [replace(label, source_index=source_index) for label in source_labels] if source_index else source_labels
        )
        empty_sources += [] if source_labels or _is_metadata_table(location) else [location]
        if len(labels) > MAX_ROWS:
            raise UserError(f"{location}: the total number of label rows exceeds the limit of {MAX_ROWS:,}.")
    source_names = ", ".join(map(str, locations))
    if not labels:
        raise UserError(f"{source_names} names no videos, or has no verdict filled in.")
    for location in empty_sources:
        log.warning("%s names no videos, or has no verdict filled in.", location)
    labels = _normalise_event_spelling(list(_expand_event_lists(labels)))
    events = {label.event for label in labels} - {""}
    if needs_event and not events:
        raise UserError(f"{source_names} names no event: every video in it is background.")
    if len(events) > MAX_EVENTS:
        raise UserError(f"{source_names} has {len(events):,} events; the limit is {MAX_EVENTS:,}.")
    return labels


def _open_label_source(source: PathLike | TableLike, name_suffix: str) -> Location:
    if isinstance(source, str | os.PathLike):
        location = Location.parse(source)
        if location.name.lower().endswith(".json") and not location.is_directory():
            return label_studio.read_json_export(location)
        files = list_parquet_files(location) if location.is_directory() else []
        return wrap_parquet_directory(location, files) if files else location
    if not is_table_like(source):
        raise UserError(f"Labels must be a path, a DataFrame or an Arrow table, not {type(source).__name__}.")
    dataframe: Any = source
    if is_spark_dataframe(source) and dataframe.limit(MAX_ROWS + 1).count() > MAX_ROWS:
        raise UserError(f"Labels table{name_suffix} has more than {MAX_ROWS:,} rows, which is the limit.")
    return wrap_table(source, f"Labels table{name_suffix}")


def _expand_event_lists(labels: Sequence[Label]) -> Iterator[Label]:
    """Yield a label for each event in a list of events. A verdict's event is a single name, and is never split."""
    events = split_event_lists({label.event for label in labels if not label.is_verdict})
    for label in labels:
        if label.is_verdict or not label.event or events[label.event] == [label.event]:
            yield label
        else:
            yield from (replace(label, event=event) for event in events[label.event] or [""])


def _normalise_event_spelling(labels: Sequence[Label]) -> list[Label]:
    """Return the labels with one spelling per event, taken from the earliest source that has the event."""
    first_spellings: dict[str, str] = {}
    spellings = {
        event: first_spellings.setdefault(normalise_name(event), event)
        for _, event in sorted({(label.source_index, label.event) for label in labels})
    }
    return [
        label if spellings[label.event] == label.event else replace(label, event=spellings[label.event])
        for label in labels
    ]


def _is_metadata_table(location: Location) -> bool:
    return trecvid.is_metadata_table(location) or audioset.is_class_table(read_header(location, audioset.CLASS_COLUMNS))


def _read_source(location: Location, label_sources: Sequence[Location], needs_event: bool) -> Iterable[Label]:
    if location.is_directory():
        return read_directory_labels(location, label_sources, MAX_ROWS + 1)
    header = read_header(location, _KNOWN_HEADERS)
    if table_formats.is_yli_med(header):
        return table_formats.read_yli_med(location)
    if header.isdisjoint(("path", "id", "uri", "filename")):
        if table_type := trecvid.detect_table_type(header):
            return trecvid.read_labels(location, table_type, label_sources, needs_event=needs_event)
        if audioset.is_class_table(header) and len(label_sources) > 1:
            return []
    return _read_generic_table(location, header, label_sources, needs_event)


def _read_generic_table(
    location: Location, header: Set[str], label_sources: Sequence[Location], needs_event: bool
) -> Iterable[Label]:
    columns = choose_columns(location, freesound.drop_recording_times(header), needs_event=needs_event)
    recording_column = freesound.find_recording_column(header)
    if recording_column:
        columns = freesound.group_by_recording(columns, recording_column)
    labels: Iterable[Label] = table_formats.read_labels(location, columns, needs_event=needs_event)
    if recording_column and columns.selected["group"] == recording_column:
        labels = freesound.keep_published_folds(labels)
    labels = freesound.add_extensionless_aliases(labels, is_known_dataset=bool(recording_column))
    labels = map(_add_symlink_target, labels)
    return audioset.read_segments(
        labels, location, label_sources, has_youtube_ids=not header.isdisjoint(YOUTUBE_ID_COLUMNS)
    )


def _add_symlink_target(label: Label) -> Label:
    """Add a symlink's target to the label's aliases, since `index` skips a symlink whose target it lists."""
    if label.base_directory is None or not label.base_directory.is_local:
        return label
    path = os.path.join(label.base_directory.path, label.path)
    if not os.path.islink(path):
        return label
    return replace(label, aliases=(*label.aliases, Location.parse(path).resolve_symlinks().uri))
