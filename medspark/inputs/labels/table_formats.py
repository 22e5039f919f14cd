"""Parse tables with a label per row: generic tables, completed reviews, DCASE and YLI-MED."""

import re
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

import pyarrow as pa

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels import label_studio
from medspark.inputs.labels.columns import COLUMN_ALIASES, ColumnMapping
from medspark.inputs.labels.label import Label, normalise_name
from medspark.inputs.labels.value_parsing import (
    RELATIONS,
    SPLITS,
    VERDICTS,
    parse_enum,
    parse_event_name,
    parse_fold_name,
    parse_seconds,
    strip_placeholder,
)
from medspark.inputs.tables.reader import read_rows, read_table, unescape_formula

YLI_MED_COLUMNS = ("video_identifier", "relation_to_event")

_YLI_NON_EVENT = "ev100"
_DCASE_LIST_COLUMN = "event_labels"
_DCASE_EVENT_COLUMN = "event_label"
_COMMENT = re.compile(r"#(\s|$)")


def read_labels(location: Location, columns: ColumnMapping, *, needs_event: bool) -> Iterator[Label]:
    """Yield the labels of the table at `location`. A table with a `verdict` column is a review.

    Args:
        columns: The table's header for each canonical column.
        needs_event: Whether the table must have an event column, and each verdict an event.
    """
    base_directory, headers = location.parent.resolve_symlinks(), columns.selected
    is_review, has_comments = "verdict" in headers, headers.get("id", "").startswith("#")
    first_labels: dict[tuple[object, ...], Label] = {}
    for row in _expand_json_cells(location, _iter_rows(location, columns, needs_event)):
        if (is_review and not row["verdict"]) or (has_comments and _COMMENT.match(row["id"])):
            continue
        if headers.get("event") == _DCASE_EVENT_COLUMN and row["event"] and row["start_s"] == row["end_s"] != "":
            continue  # Users cannot fix a published table, and a zero-length event is not an example.
        label = _parse_label(row, f"{location}, line {row['line']}", base_directory, headers)
        if label.is_verdict and needs_event and not label.event:
            raise UserError(
                f"{label.source_position}: the row has a verdict but no event. "
                "Fill in the `event` column, or run `medspark search` with --name."
            )
        first_label = first_labels.setdefault((label.path, label.id, label.start_s, label.end_s), label)
        if bool(first_label.event) != bool(label.event):
            event = first_label.event or label.event
            raise UserError(
                f"{label.source_position}: this video is both background and {event!r} "
                f"(see {first_label.source_position})."
            )
        if headers.get("event") == _DCASE_LIST_COLUMN and "," in label.event:
            names = map(parse_event_name, re.split(",(?! )", label.event))
            yield from (replace(label, event=name) for name in names if name)
        else:
            yield label


def _expand_json_cells(location: Location, rows: Iterator[dict[str, str]]) -> Iterator[dict[str, str]]:
    """Yield a row for each region of a Label Studio cell. A task without an annotation is not background."""
    for row in rows:
        if label_studio.is_json_cell(row["event"]):
            for region in label_studio.parse_cell(row["event"], f"{location}, line {row['line']}"):
                yield {**row, **region._asdict()} if region.end_s else {**row, "event": region.event}
        elif row["event"] or row.get("annotation_id") != "":
            yield row


def _iter_rows(location: Location, columns: ColumnMapping, needs_event: bool) -> Iterator[dict[str, str]]:
    """Yield the non-empty rows, keyed by canonical column name, with their `line`."""
    headers = columns.selected
    required_columns: list[Sequence[str]] = [(name,) for name in headers.values()]
    video_headers = [headers[canonical_name] for canonical_name in ("path", "uri", "id") if canonical_name in headers]
    if not video_headers or (needs_event and "event" not in headers):  # `read_table` reports the missing column.
        required_columns = [video_headers or ("path", "id")]
        required_columns += [(headers.get("event", "event"),)] if needs_event else []
    alias_columns = {
        name: canonical_name
        for canonical_name in ("event", "split")
        for name in columns.ignored.get(canonical_name, ())
    }
    empty_row = dict.fromkeys(COLUMN_ALIASES, "")
    for batch in read_table(location, (*headers.values(), *alias_columns), required_columns):
        for name, canonical_name in alias_columns.items():
            _check_alias_column(location, batch, canonical_name, name)
        rows = batch.select([*headers.values(), "line"]).rename_columns([*headers, "line"])
        times = " ".join(time for name in ("start_s", "end_s") if name in headers for time in rows[name].to_pylist())
        if "," in times and re.search(r"\d\.|\.\d", times):
            raise UserError(f"{location}: its times have both commas and points. Write them as 1200.5 or as 1200,5.")
        yield from ({**empty_row, **row} for row in rows.to_pylist() if any(map(row.get, headers)))


def _check_alias_column(location: Location, rows: pa.Table, canonical_name: str, alias: str) -> None:
    """Raise `UserError` if the ignored column `alias` gives a row a different known event, or a different split."""
    canonical_values, alias_values = (
        [normalise_name(value) for value in rows[name].to_pylist()] for name in (canonical_name, alias)
    )
    known_values = {value for value in canonical_values if parse_event_name(value)}
    if canonical_name == "split":
        canonical_values = [SPLITS.get(value, value) or "train" for value in canonical_values]
        alias_values, known_values = [SPLITS.get(value, value) for value in alias_values], {"train", "test"}
    for line, canonical_value, alias_value in zip(
        rows["line"].to_pylist(), canonical_values, alias_values, strict=True
    ):
        if alias_value in known_values and alias_value != canonical_value:
            raise UserError(
                f"{location}, line {line}: the columns '{canonical_name}' and '{alias}' "
                f"could both be the {canonical_name}, and they disagree. Remove or rename one."
            )


def _parse_label(row: dict[str, str], source_position: str, base_directory: Location, headers: dict[str, str]) -> Label:
    path, video_id, event = row["path"] or row["uri"], row["id"], row["event"]
    if not path and not video_id:
        raise UserError(f"{source_position}: the row has no path and no id.")
    if row["uri"]:  # The table was written by `search` or `export`.
        video_id, event = unescape_formula(video_id), unescape_formula(event)
    path, *aliases = label_studio.get_file_names(path) or [path]
    event, (start, end) = parse_event_name(event), _parse_interval(row, source_position, headers)
    if row["verdict"]:
        relation = parse_enum(row["verdict"], VERDICTS, f"{source_position}: the verdict")
        return Label(
            source_position=source_position,
            path=path,
            id=video_id,
            event=event,
            start_s=start,
            end_s=end,
            base_directory=base_directory,
            relation=relation,
            is_verdict=True,
            aliases=tuple(aliases),
        )
    return Label(
        source_position=source_position,
        path=path,
        id=video_id,
        event=event,
        split=parse_enum(strip_placeholder(row["split"]), SPLITS, f"{source_position}: the {headers.get('split')}"),
        fold=parse_fold_name(row["fold"]),
        group=normalise_name(strip_placeholder(row["group"])),
        start_s=start,
        end_s=end,
        base_directory=base_directory,
        aliases=tuple(aliases),
    )


def _parse_interval(
    row: dict[str, str], source_position: str, headers: dict[str, str]
) -> tuple[float | None, float | None]:
    start, end, duration = (
        parse_seconds(row[canonical_name], f"{source_position}: {headers.get(canonical_name, canonical_name)}")
        if row[canonical_name]
        else None
        for canonical_name in ("start_s", "end_s", "duration_s")
    )
    if start is not None and duration:  # If `duration` is the full video's, the interval still ends with the video.
        end = round(start + duration, 6)
    if end is not None and end <= (start or 0):
        raise UserError(
            f"{source_position}: {headers.get('end_s', 'the end')} must come after "
            f"{headers.get('start_s', 'the start')}."
        )
    return start, end


def is_yli_med(header: Set[str]) -> bool:
    return header >= set(YLI_MED_COLUMNS)


def read_yli_med(location: Location) -> Iterator[Label]:
    for source_position, row in read_rows(location, YLI_MED_COLUMNS, ("event_number", "event_category", "set")):
        split = parse_enum(row["set"], SPLITS, f"{source_position}: SET")
        label = Label(source_position=source_position, path="", id=row["video_identifier"], split=split)
        if row["event_number"].lower() != _YLI_NON_EVENT:
            relation = parse_enum(row["relation_to_event"], RELATIONS, f"{source_position}: RELATION_TO_EVENT")
            if relation != "is not":
                label = replace(
                    label, event=parse_event_name(row["event_category"] or row["event_number"]), relation=relation
                )
        yield label
