"""Read and write a review's CSV file. It is also valid input for `--labels`, and may be saved by a spreadsheet."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pyarrow as pa

from medspark.core.errors import UserError
from medspark.core.location import Location
from medspark.inputs.labels.label import VideoReference
from medspark.inputs.labels.value_parsing import VERDICTS, parse_enum, parse_event_name, parse_seconds
from medspark.inputs.tables.reader import escape_formula, unescape_formula

_COLUMNS = ("id", "uri", "event", "start_s", "end_s", "verdict", "recorded_at", "video_revision", "audio_signature")
_SEPARATORS = ",;\t|"


@dataclass(frozen=True, kw_only=True)
class Verdict:
    reference: VideoReference
    event: str
    start_s: float | None
    end_s: float | None
    answer: str
    """`yes` or `no`. It is empty in a row whose verdict was cleared in a spreadsheet."""
    recorded_at: datetime
    user_cells: Mapping[int, str] = field(default_factory=dict)
    """The values of the columns that a user added, by index into `ReviewFile.user_columns`."""


@dataclass(frozen=True)
class ReviewFile:
    verdicts: tuple[Verdict, ...] = ()
    user_columns: tuple[str, ...] = ()


def read_review_file(location: Location) -> ReviewFile:
    """Parse the file. A missing file is empty, and a row without a valid `recorded_at` gets the file's mtime."""
    info = location.get_file_info()
    if not info.is_file:
        return ReviewFile()
    try:
        text = location.read().decode("utf-8-sig")
        separator = max(_SEPARATORS, key=text.partition("\n")[0].count)
        header, *rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)) or [[]]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{location} cannot be read ({error}): save it as CSV UTF-8.") from None
    if not header and not rows:
        return ReviewFile()
    header += [""] * (max(map(len, rows), default=0) - len(header))
    names = [name.strip().lower() for name in header]
    if "verdict" not in names or {"id", "uri"}.isdisjoint(names):
        raise UserError(f"{location} needs a header with a column 'verdict', and a column 'id' or 'uri'.")
    column_indices = {name: names.index(name) for name in _COLUMNS if name in names}
    user_column_indices = [index for index in range(len(header)) if index not in column_indices.values()]
    verdicts = []
    for row_number, row in enumerate(rows, start=2):
        if "".join(row).strip():
            row += [""] * (len(header) - len(row))
            values = {name: row[column_indices[name]] if name in column_indices else "" for name in _COLUMNS}
            user_values = dict(enumerate(row[index] for index in user_column_indices))
            verdicts.append(_parse_row(values, user_values, f"{location}, line {row_number}", info.mtime))
    return ReviewFile(tuple(verdicts), tuple(header[index] for index in user_column_indices))


def _parse_row(
    values: Mapping[str, str], user_values: Mapping[int, str], source_position: str, mtime: datetime
) -> Verdict:
    start_s, end_s = (
        parse_seconds(values[name].strip(), f"{source_position}: {name}") for name in ("start_s", "end_s")
    )
    if end_s is not None and end_s <= (start_s or 0):
        raise UserError(f"{source_position}: end_s must come after start_s, got start_s={start_s} and end_s={end_s}.")
    answer = values["verdict"].strip()
    if answer:
        answer = "yes" if parse_enum(answer, VERDICTS, f"{source_position}: the verdict") == "is" else "no"
    try:
        timestamp = datetime.fromisoformat(values["recorded_at"]).astimezone(UTC)
    except ValueError:
        timestamp = mtime
    video_id, uri, revision, event = (
        unescape_formula(values[name]) for name in ("id", "uri", "video_revision", "event")
    )
    return Verdict(
        reference=VideoReference(video_id, uri, revision, values["audio_signature"]),
        event=parse_event_name(event),
        start_s=start_s,
        end_s=end_s,
        answer=answer,
        recorded_at=timestamp,
        user_cells=user_values,
    )


def write_review_file(location: Location, review_file: ReviewFile) -> None:
    """Replace the file atomically. The user's columns follow the standard ones, with their values unchanged."""
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_STRINGS)
    writer.writerow([*_COLUMNS, *review_file.user_columns])
    for verdict in review_file.verdicts:
        texts = pa.chunked_array([[*verdict.reference, verdict.event]], pa.string())
        video_id, uri, revision, signature, event = escape_formula(texts).to_pylist()
        timestamp = verdict.recorded_at.astimezone(UTC).isoformat(timespec="microseconds")
        values = [video_id, uri, event, verdict.start_s, verdict.end_s, verdict.answer, timestamp, revision, signature]
        writer.writerow(
            [*values, *(verdict.user_cells.get(index, "") for index in range(len(review_file.user_columns)))]
        )
    location.write(output.getvalue().encode())
