"""Read TRECVID MED's tables, which reference each other by clip, event and trial id."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.core.option_names import format_option
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.value_parsing import RELATIONS, parse_enum, parse_event_name
from medspark.inputs.tables.reader import read_header, read_rows

KEY_COLUMNS = ("clipid", "eventid", "trialid")
_COLUMNS = {
    "JudgementMD": ("clipid", "eventid", "instance_type"),
    "Ref": ("trialid", "targ"),
    "TrialIndex": ("trialid", "clipid", "eventid"),
    "ClipMD": ("clipid", "media_file"),
    "EventDB": ("eventid", "eventname"),
}
_NO_EVENT = ("", "null")
_MAX_SIBLING_FILES = 50


class Trial(NamedTuple):
    clip: str
    event_id: str


def detect_table_type(header: set[str]) -> str | None:
    return next((table_type for table_type, columns in _COLUMNS.items() if header.issuperset(columns)), None)


def _read_table_type(location: Location) -> str | None:
    with suppress(UserError):  # An unreadable sibling file is not a TRECVID table.
        return detect_table_type(read_header(location, KEY_COLUMNS))
    return None


def is_metadata_table(location: Location) -> bool:
    """Return whether the table only describes clips, events or trials, and has no labels."""
    return _read_table_type(location) in ("TrialIndex", "ClipMD", "EventDB")


def _find_related_table(location: Location, table_type: str, label_sources: Sequence[Location]) -> Location | None:
    """Return the table of `table_type` whose path shares the longest prefix with `location`, or None.

    `label_sources` are searched first, and then the directory of `location`.
    """

    def compute_prefix_length(other: Location) -> int:
        return len(os.path.commonprefix([other.path, location.path]))  # noqa: RUF071 (by character)

    names = (child.base_name for child in location.parent.list_directory() if child.base_name.lower().endswith(".csv"))
    sibling_files = sorted((location.parent / name for name in names), key=compute_prefix_length, reverse=True)
    for files in (label_sources, sibling_files[:_MAX_SIBLING_FILES]):
        candidates = sorted(
            (file for file in files if _read_table_type(file) == table_type), key=compute_prefix_length, reverse=True
        )
        if len(candidates) > 1 and compute_prefix_length(candidates[0]) == compute_prefix_length(candidates[1]):
            raise UserError(
                f"{candidates[0]} and {candidates[1]} could both be the {table_type} of {location.name}: remove one."
            )
        if candidates:
            return candidates[0]
    return None


class TrecvidMetadata:
    """The clip file names (ClipMD) and event names (EventDB) that belong to one table."""

    def __init__(self, location: Location, label_sources: Sequence[Location] = ()) -> None:
        self._file_names, self._event_names = (
            {
                row[_COLUMNS[table_type][0]]: row[_COLUMNS[table_type][1]]
                for _, row in read_rows(file, _COLUMNS[table_type])
            }
            if file
            else {}
            for table_type in ("ClipMD", "EventDB")
            for file in [_find_related_table(location, table_type, label_sources)]
        )

    def create_clip_label(self, source_position: str, clip_id: str) -> Label:
        """Return a background label for the clip. Without a ClipMD, the file name is the id or `HVC` and the id."""
        return Label(
            source_position=source_position,
            path="",
            id=clip_id,
            aliases=(self._file_names.get(clip_id, f"HVC{clip_id}"),),
        )

    def get_event_name(self, event_id: str) -> str:
        return parse_event_name(self._event_names.get(event_id) or event_id)


def read_trials(trial_index: Location) -> dict[str, Trial]:
    """Return the trials of a TrialIndex table, by trial id."""
    trials: dict[str, Trial] = {}
    for source_position, row in read_rows(trial_index, _COLUMNS["TrialIndex"]):
        trial = Trial(clip=row["clipid"], event_id=row["eventid"])
        if trials.setdefault(row["trialid"], trial) != trial:
            raise UserError(f"{source_position}: the trial {row['trialid']!r} is listed twice.")
    return trials


def read_labels(
    location: Location, table_type: str, label_sources: Sequence[Location], *, needs_event: bool
) -> Iterator[Label]:
    """Yield the labels of a TRECVID table.

    Args:
        table_type: The result of `detect_table_type`.
        label_sources: All label sources, which are searched for the related tables.
        needs_event: If false, a ClipMD or TrialIndex yields a background label for each clip.
    """
    if table_type == "JudgementMD":
        yield from _read_judgements(location, TrecvidMetadata(location, label_sources))
    elif table_type == "Ref":
        yield from _read_reference(location, label_sources)
    elif not needs_event and table_type != "EventDB":
        metadata = TrecvidMetadata(location, label_sources)
        clips = {row["clipid"]: source_position for source_position, row in read_rows(location, ("clipid",))}
        yield from (metadata.create_clip_label(source_position, clip) for clip, source_position in clips.items())
    elif len(label_sources) == 1:
        raise UserError(f"{location} is TRECVID's {table_type}, which has no labels: pass the JudgementMD or the Ref.")


def _read_judgements(location: Location, metadata: TrecvidMetadata) -> Iterator[Label]:
    for source_position, row in read_rows(location, _COLUMNS["JudgementMD"]):
        label = metadata.create_clip_label(source_position, row["clipid"])
        if row["eventid"].lower() not in _NO_EVENT and row["instance_type"].lower() not in _NO_EVENT:
            relation = parse_enum(
                row["instance_type"], {**RELATIONS, "not_sure": "near"}, f"{source_position}: INSTANCE_TYPE"
            )
            if relation != "is not":
                label = replace(label, event=metadata.get_event_name(row["eventid"]), relation=relation)
        yield label


def _read_reference(location: Location, label_sources: Sequence[Location]) -> Iterator[Label]:
    """Yield the labels of a Ref table (the answer key). If there are other labels, it is the test split."""
    trial_index = _find_related_table(location, "TrialIndex", label_sources)
    if trial_index is None:
        raise UserError(
            f"{location} needs its TrialIndex (TrialID, ClipID, EventID), "
            f"in the same directory or in {format_option('labels')}."
        )
    metadata, trials = TrecvidMetadata(location, label_sources), read_trials(trial_index)
    targets_by_clip: dict[str, dict[str, bool]] = defaultdict(dict)
    for source_position, row in read_rows(location, _COLUMNS["Ref"]):
        if row["trialid"] not in trials:
            raise UserError(f"{source_position}: {trial_index.name} has no trial {row['trialid']!r}.")
        clip, event_id = trials[row["trialid"]]
        targets_by_clip[clip][event_id] = parse_enum(row["targ"], {"y": True, "n": False}, f"{source_position}: Targ")
    events = {event_id for is_target in targets_by_clip.values() for event_id in is_target}
    is_test = any(_read_table_type(other) in (None, "JudgementMD") for other in label_sources)
    for clip, is_target in targets_by_clip.items():
        label = replace(metadata.create_clip_label(f"{location}, clip {clip}", clip), split="test" if is_test else "")
        if len(is_target) == len(events):  # The clip has a trial for every event, so negatives are implied.
            yield from [
                replace(label, event=metadata.get_event_name(event_id)) for event_id in is_target if is_target[event_id]
            ] or [label]
        else:
            for event_id, is_positive in is_target.items():
                yield replace(
                    label, event=metadata.get_event_name(event_id), relation="is" if is_positive else "is not"
                )
