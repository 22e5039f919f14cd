"""The change feed of `export`: the hits that are new or changed since a cursor, and those that are retracted."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.errors import DamagedFileError, UserError
from medspark.core.option_names import format_option
from medspark.scoring.hits import HIT_SCHEMA
from medspark.scoring.model_selection import get_event_indices
from medspark.scoring.result_reader import ResultReader
from medspark.workspace.archive import TableVersion, load_archive
from medspark.workspace.change_log import get_oldest_version, load_drop_times, read_changes_between
from medspark.workspace.models import ModelRecord, load_model
from medspark.workspace.runs import RUN_ID_PATTERN
from medspark.workspace.table import Snapshot
from medspark.workspace.workspace import Workspace

FEED_SCHEMA = HIT_SCHEMA.append(pa.field("run", pa.string()))


def _format_restart_advice() -> str:
    return f"Export everything, without {format_option('since')}, and replace your copy of the rows with the result."


@dataclass(frozen=True)
class Cursor:
    """A position in the change log of one model's scores or occurrences."""

    model: ModelRecord
    version: int
    occurrences: bool
    drop_count: int
    """The number of times that the model's results had been dropped or rebuilt. Versions may restart each time."""
    archived: TableVersion | None = None
    """The archived table, if the results have been dropped since."""

    def __str__(self) -> str:
        suffix = f"-{self.drop_count}" if self.drop_count else ""
        return f"{self.model.id}-{'o' if self.occurrences else 'v'}{self.version}{suffix}"


def read_cursor(workspace: Workspace, text: str, reader: ResultReader) -> Cursor:
    """Parse `text`, the `last_run` of an earlier export. Raise `UserError` if the changes since then are unknown."""
    match = re.fullmatch(r"([0-9a-f]{16})-([ov])(\d+)(?:-(\d+))?", text)
    option = format_option("since", text)
    if match is None:
        problem = "is the id of a run, not" if re.fullmatch(RUN_ID_PATTERN, text) else "is not"
        raise UserError(
            f"{option} {problem} an export cursor. "
            f"Export everything once, without {format_option('since')}, and then pass that export's `last_run`."
        )
    occurrences, drop_count = reader.hit_filter.occurrences, int(match[4] or 0)
    if (match[2] == "o") != occurrences:
        raise UserError(
            f"{option} is from an export {'without' if occurrences else 'with'} {format_option('occurrences', True)}."
        )
    model, archived = _load_generation(workspace, text, match[1], drop_count, reader)
    cursor = Cursor(
        model=model, version=int(match[3]), occurrences=occurrences, drop_count=drop_count, archived=archived
    )
    table, _, latest_version = archived or _read_live_table(workspace, replace(reader, model=model))
    if cursor.version > latest_version:
        raise UserError(f"{option} is newer than this workspace's scores: it is from another copy of the workspace.")
    if cursor.version < get_oldest_version(table):
        raise UserError(
            f"{option} is older than the changes that `medspark compact --keep-days` retained. "
            f"{_format_restart_advice()}"
        )
    return cursor


def _load_generation(
    workspace: Workspace, since: str, model_id: str, drop_count: int, reader: ResultReader
) -> tuple[ModelRecord, TableVersion | None]:
    """Return the cursor's model, and its archived table if the results were dropped more than `drop_count` times."""
    if drop_count == len(load_drop_times(workspace, model_id)):
        model = load_model(workspace, model_id)
        try:
            replace(reader, model=model).verify_table(workspace)
        except DamagedFileError as error:
            raise DamagedFileError(
                f"{error} {format_option('since', since)} cannot be used. {_format_restart_advice()}"
            ) from None
        return model, None
    if archive := load_archive(workspace, model_id, drop_count):
        live_table = replace(reader, model=archive.model).get_table(workspace)
        if archived := archive.get_table_version(workspace, live_table):
            return archive.model, archived
    raise UserError(
        f"{format_option('since', since)} is from model {model_id}, whose scores have been dropped or rebuilt. "
        f"{_format_restart_advice()}"
    )


def _read_live_table(workspace: Workspace, reader: ResultReader) -> TableVersion:
    table = reader.get_table(workspace)
    snapshot = table.load_snapshot()
    return TableVersion(table, snapshot, snapshot.version)


@dataclass(frozen=True, kw_only=True)
class ChangeFeed:
    """The hits that one export selects, read from one snapshot of the model's results."""

    workspace: Workspace
    reader: ResultReader
    snapshot: Snapshot
    event: str | None
    """The only event to export, as the model spells it."""

    @property
    def cursor(self) -> Cursor:
        model = self.reader.model
        drop_count = len(load_drop_times(self.workspace, model.id))
        return Cursor(
            model=model,
            version=self.snapshot.version,
            occurrences=self.reader.hit_filter.occurrences,
            drop_count=drop_count,
        )

    def iter_hits(
        self, condition: pc.Expression | None = None, extra_columns: Sequence[str] = ("run",)
    ) -> Iterator[pa.Table]:
        """Yield the hits of the videos whose rows satisfy `condition`, or of all. A video's hits are in one table."""
        event_indices = self._get_event_indices(self.reader.model)
        for batch in self.reader.get_table(self.workspace).iter_batches(self.snapshot, condition=condition):
            if batch.num_rows:
                yield pa.concat_tables(
                    self.reader.extract_hits(batch, event_index, extra_columns) for event_index in event_indices
                )

    def iter_changes(self, cursor: Cursor) -> Iterator[pa.Table]:
        """Yield the hits that are new or changed since `cursor`, and then a row with no score per retracted hit."""
        is_same_table = cursor.model.id == self.reader.model.id and cursor.archived is None
        rankings = cursor.model.rankings
        ranking = self.reader.ranking if self.reader.ranking in rankings else next(iter(rankings))
        earlier_reader = replace(self.reader, model=cursor.model, ranking=ranking)
        if is_same_table:
            table, snapshot, version = earlier_reader.get_table(self.workspace), self.snapshot, self.snapshot.version
        else:
            table, snapshot, version = cursor.archived or _read_live_table(self.workspace, earlier_reader)
        event_indices = self._get_event_indices(cursor.model)
        columns = [
            "id",
            "uri",
            *(name for event_index in event_indices for name in earlier_reader.list_columns(event_index)),
        ]
        old_rows = read_changes_between(table, cursor.version, version, columns)
        has_changed = pc.field("id").isin(old_rows["id"].combine_chunks())
        yield from self.iter_hits(has_changed if is_same_table else None)
        for event_index in event_indices:
            earlier_hits = [earlier_reader.extract_hits(old_rows, event_index)]
            if not is_same_table:
                batches = table.iter_batches(
                    snapshot, ["id", "uri", *earlier_reader.list_columns(event_index)], ~has_changed
                )
                earlier_hits += (earlier_reader.extract_hits(batch, event_index) for batch in batches)
            yield self._build_retractions(pa.concat_tables(earlier_hits), cursor.model.events[event_index])

    def _get_event_indices(self, model: ModelRecord) -> Sequence[int]:
        """Return the indices of the exported events. `model` may spell `self.event` differently."""
        try:
            return get_event_indices(model, self.event)
        except UserError:  # An earlier model lacks the event.
            return []

    def _build_retractions(self, earlier_hits: pa.Table, event: str) -> pa.Table:
        """Return a row with no score for each of the event's `earlier_hits` that is no longer a hit."""
        model, keys = self.reader.model, ["id", "start_s", "end_s"] if self.reader.hit_filter.occurrences else ["id"]
        if event in model.events and earlier_hits.num_rows:
            event_index, table = model.events.index(event), self.reader.get_table(self.workspace)
            has_earlier_hit = pc.field("id").isin(earlier_hits["id"].combine_chunks())
            with table.translate_read_errors(self.snapshot):
                rows = table.to_dataset(self.snapshot).to_table(
                    ["id", "uri", *self.reader.list_columns(event_index)], has_earlier_hit
                )
            current_hits = self.reader.extract_hits(rows, event_index)
            earlier_hits = earlier_hits.join(current_hits.select(keys), keys, join_type="left anti")
        row_count = earlier_hits.num_rows
        columns = {name: earlier_hits[name] for name in ("uri", "event", *keys)}
        columns |= {"detected": pa.repeat(False, row_count), "model": pa.repeat(model.id, row_count)}
        return pa.table(
            [columns.get(field.name, pa.nulls(row_count, field.type)) for field in FEED_SCHEMA], schema=FEED_SCHEMA
        )
