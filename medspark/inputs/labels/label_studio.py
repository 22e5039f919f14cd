"""Label Studio's exports: CSV, whose cells contain JSON, and the JSON and JSON-MIN formats."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.dataframes import TableSource, wrap_table
from medspark.inputs.labels.columns import COLUMN_ALIASES

_JSON_CELL = re.compile(r"""\{\s*["']""")
# The server prefixes an uploaded file's name with 8 hex digits, and replaces its spaces with underscores.
_UPLOAD_PATH = re.compile(r"(?:https?://[^/]+)?/data/upload/\d+/(?:[0-9a-f]{8}-)?([^/]+)")
_LOCAL_FILES_URL = re.compile(r"(https?://[\w.:-]+)?/data/local-files/?\?")
_MEDIA_KEYS = (*COLUMN_ALIASES["path"], "audio_url", "video_url", "url")
_LABEL_KEYS = ("labels", "choices", "taxonomy")
_FRAME_KEYS = ("ranges", "sequence")
_COPIED_KEYS = ("split", "fold", "group")
_METADATA_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}


class Region(NamedTuple):
    """An event with its start and end in seconds, as cell text. The times are empty for the whole file."""

    event: str
    start_s: str = ""
    end_s: str = ""


def is_json_cell(text: str) -> bool:
    """Return whether the cell contains a JSON object, as opposed to event names."""
    return bool(_JSON_CELL.search(text))


def parse_cell(text: str, source_position: str) -> list[Region]:
    """Return the regions and choices of a JSON cell. A region without a label is omitted."""
    document = _parse_json(text, f"{source_position}: the label cell")
    items = document if isinstance(document, list) else [document]
    return [region for item in items for region in _parse_item(item, source_position)]


def _parse_json(text: str | bytes, subject: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{subject} is not valid JSON ({error}).") from None


def _parse_item(item: Any, source_position: str) -> Iterator[Region]:
    if isinstance(item, str):
        item = {"choices": [item]}
    if isinstance(item, dict) and any(key in item for key in _FRAME_KEYS):
        raise UserError(
            f"{source_position}: the region is measured in video frames, and the export has no frame rate. "
            "Pass a table with `start_s` and `end_s` in seconds."
        )
    names = next((item[key] for key in _LABEL_KEYS if key in item), None) if isinstance(item, dict) else None
    if not isinstance(names, list):
        raise UserError(f"{source_position}: {json.dumps(item)[:80]} has no list of `labels`, `choices` or `taxonomy`.")
    times = (
        [_format_time(item.get(key), key, source_position) for key in ("start", "end")]
        if item.keys() & {"start", "end"}
        else []
    )
    for name in names:
        event = name[-1] if isinstance(name, list) and name else name  # A taxonomy value is a path to a leaf.
        if not isinstance(event, str) or re.search("[\ud800-\udfff]", event):
            raise UserError(f"{source_position}: the label {json.dumps(name)[:80]} is not text.")
        yield Region(event, *times)


def _format_time(value: Any, key: str, source_position: str) -> str:
    """Format a time in seconds, clamped to 0: a region dragged to the file's start can begin slightly before it."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1 < value < 1e9:
        raise UserError(
            f"{source_position}: the region's `{key}` is {json.dumps(value)[:80]}; it must be a number of seconds."
        )
    return f"{max(0, value):.6f}"


def get_file_names(path: str) -> tuple[str, ...]:
    """Return the candidate file names for a Label Studio server URL, most likely first, or () for other paths."""
    if match := _UPLOAD_PATH.fullmatch(path):
        name = unquote(match[1])
        return name, path, unquote(path.rpartition("/")[2]), name.replace("_", " ")
    if _LOCAL_FILES_URL.match(path):
        relative_path = parse_qs(urlsplit(path).query).get("d", [""])[0]
        return (relative_path, f"/{relative_path}") if relative_path else ()
    return ()


def read_json_export(location: Location) -> TableSource:
    """Convert a JSON or JSON-MIN export to a table in the CSV export's layout, with a row per annotation."""
    if not location.is_file():
        raise UserError(f"{location}: no such file.")
    tasks = _parse_json(location.read(), str(location))
    try:
        rows = [row for task in tasks for row in _convert_task(task)]
        table = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(("path", "event", *_COPIED_KEYS), pa.string())))
    except TypeError, KeyError, AttributeError, ValueError:
        raise UserError(
            f"{location} is not a Label Studio export: expected a list of tasks, each with an `audio` or `video` "
            "path and either `annotations` or one `label` field."
        ) from None
    return replace(wrap_table(table, str(location)), base_directory=location.parent)


def _convert_task(task: dict[str, Any]) -> Iterator[dict[str, str]]:
    is_full_format = "data" in task and "annotations" in task
    data = task["data"] if is_full_format else task
    media_key, *_ = [key for key in _MEDIA_KEYS if key in data]
    row = {"path": data[media_key], **{key: str(data[key]) for key in _COPIED_KEYS if data.get(key) is not None}}
    if is_full_format:
        for annotation in task["annotations"]:
            if not annotation.get("was_cancelled"):
                yield {**row, "event": json.dumps(_select_label_values(annotation["result"]))}
        return
    fields = [key for key in task if key not in (media_key, *_METADATA_KEYS, *_COPIED_KEYS)]
    if fields:
        (field,) = [key for key in fields if key in COLUMN_ALIASES["event"]] or fields
        value = task[field] or ""
        yield {**row, "event": value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}
    elif task.get("annotation_id"):  # An empty annotation denotes background.
        yield {**row, "event": ""}


def _select_label_values(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Omit transcriptions, ratings, relations, and choices that are attributes of a labelled region."""
    values = [(result.get("id"), result.get("value", {})) for result in results]
    region_ids = {result_id for result_id, value in values if "labels" in value} - {None}
    return [
        value
        for result_id, value in values
        if value.keys() & {*_LABEL_KEYS, *_FRAME_KEYS} and ("labels" in value or result_id not in region_ids)
    ]
