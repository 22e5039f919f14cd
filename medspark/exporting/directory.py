"""The output directory of `export --format`, and the manifest of the files that exports wrote there.

An export replaces the earlier exports of its format, except that exports of different single events accumulate.
A file is deleted only if the manifest lists it and its content is unchanged.
"""

import hashlib
import io
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from medspark.core.errors import DamagedFileError
from medspark.core.location import Location
from medspark.inputs.labels.label import normalise_name

log = logging.getLogger(__name__)


class _Entry(BaseModel):
    """One line of the manifest."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str = Field(alias="name", pattern=r"^[^/\\.][^/\\]*$")
    sha256: Annotated[str | None, Field(alias="sha256")]
    """None for a clip that could not be cut."""
    event_filter: Annotated[str | None, Field(alias="event_filter")]
    """The normalised `event` of the export that wrote the file."""
    row: Annotated[dict[str, Any] | None, Field(alias="row")] = None
    """The file's row in `clips.csv`."""


class OutputDirectory:
    """The files of one export. The manifest is held in a temporary SQLite database, as it grows with the index."""

    def __init__(self, location: Location, event: str | None, database: sqlite3.Connection) -> None:
        self.location, self._event_filter, self._database = location, event and normalise_name(event), database
        database.execute("CREATE TABLE entries (name TEXT PRIMARY KEY, is_stale INTEGER, json TEXT)")

    def write_file(self, name: str, content: bytes) -> None:
        (self.location / name).write(content)
        self.register_file(name, content)

    def register_file(self, name: str, content: bytes | None, row: dict[str, Any] | None = None) -> None:
        """Record that this export wrote the file. With `content` None, record only its `row`."""
        if content is None and (entry := self._get_entry(name)):
            self._delete_if_unchanged(entry)
        sha256 = None if content is None else _compute_sha256(content)
        self._insert_entry(_Entry(name=name, sha256=sha256, event_filter=self._event_filter, row=row), is_stale=False)

    def get_earlier_row(self, name: str) -> dict[str, Any] | None:
        """Return the `row` of the file that an earlier export wrote under `name`, if that file is unchanged."""
        entry, file = self._get_entry(name), self.location / name
        return entry.row if entry and file.is_file() and _compute_sha256(file.read()) == entry.sha256 else None

    def delete_stale_files(self) -> None:
        """Delete the files of the replaced exports that this export did not write again."""
        lines = self._database.execute("SELECT json FROM entries WHERE is_stale")
        if deleted_count := sum(self._delete_if_unchanged(_Entry.model_validate_json(line)) for (line,) in lines):
            log.info("Deleted %d files of an earlier export from %s.", deleted_count, self.location)
        self._database.execute("DELETE FROM entries WHERE is_stale")

    def iter_rows(self) -> Iterator[dict[str, Any]]:
        """Yield the `row` of each entry that has one, in the order of writing."""
        return filter(None, (_Entry.model_validate_json(line).row for line in self._iter_lines()))

    def load_manifest(self, manifest: Location) -> None:
        with manifest.open() as file, io.TextIOWrapper(file, "utf-8", "replace") as lines:
            for line_number, line in enumerate(lines, start=1):
                try:
                    entry = _Entry.model_validate_json(line)
                except ValidationError:
                    raise DamagedFileError(
                        f"{manifest} is damaged at line {line_number}. Export to an empty directory."
                    ) from None
                is_stale = self._event_filter is None or entry.event_filter in (None, self._event_filter)
                self._insert_entry(entry, is_stale=is_stale)

    def save_manifest(self, manifest: Location) -> None:
        with manifest.open_atomic_writer() as file:
            for line in self._iter_lines():
                file.write(f"{line}\n".encode())

    def _get_entry(self, name: str) -> _Entry | None:
        record = self._database.execute("SELECT json FROM entries WHERE name = ?", [name]).fetchone()
        return _Entry.model_validate_json(record[0]) if record else None

    def _iter_lines(self) -> Iterator[str]:
        return (line for (line,) in self._database.execute("SELECT json FROM entries ORDER BY rowid"))

    def _insert_entry(self, entry: _Entry, *, is_stale: bool) -> None:
        self._database.execute("REPLACE INTO entries VALUES (?, ?, ?)", [entry.name, is_stale, entry.model_dump_json()])

    def _delete_if_unchanged(self, entry: _Entry) -> bool:
        file = self.location / entry.name
        if entry.sha256 is None or not file.is_file():
            return False
        if _compute_sha256(file.read()) != entry.sha256:
            log.warning("%s is no longer in the export, but is kept because it was edited.", file)
            return False
        file.delete_recursively()
        return True


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def open_output_directory(location: Location, format_name: str, event: str | None) -> Iterator[OutputDirectory]:
    """Yield the directory for an export of `event`, or of all events. The manifest is saved after an error too."""
    manifest = location / f".medspark-{format_name}.jsonl"
    with closing(sqlite3.connect("")) as database:  # An empty name gives a temporary file.
        directory = OutputDirectory(location, event, database)
        if manifest.is_file():
            directory.load_manifest(manifest)
        try:
            yield directory
        finally:
            directory.save_manifest(manifest)
