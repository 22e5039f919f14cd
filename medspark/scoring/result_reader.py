"""Convert rows of a model's scores table or occurrences table to hits."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from medspark.scoring.hit_filter import HitFilter
from medspark.scoring.hits import HIT_SCHEMA
from medspark.workspace.integrity import verify_table
from medspark.workspace.models import (
    OCCURRENCE_TYPE,
    ModelRecord,
    get_score_column_name,
    open_occurrences_table,
    open_scores_table,
)
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class ResultReader:
    """Reads the hits that pass `hit_filter` from the results of one of the model's rankings."""

    model: ModelRecord
    ranking: str
    hit_filter: HitFilter

    def get_table(self, workspace: Workspace) -> Table:
        return (open_occurrences_table if self.hit_filter.occurrences else open_scores_table)(workspace, self.model)

    def verify_table(self, workspace: Workspace) -> None:
        """Raise `DamagedFileError` if the table that the hits come from has lost rows."""
        verify_table(workspace, self.model, self.get_table(workspace))

    def get_threshold(self, event_index: int) -> float:
        return self.model.rankings[self.ranking]["thresholds"][event_index]

    def list_columns(self, event_index: int) -> list[str]:
        """Return the names of the columns that `extract_hits` reads for the event, besides `id` and `uri`."""
        column_kinds = ("occurrences",) if self.hit_filter.occurrences else (self.ranking, "start_s", "end_s")
        return [get_score_column_name(column_kind, event_index) for column_kind in column_kinds]

    def extract_hits(
        self, rows: pa.RecordBatch | pa.Table, event_index: int, extra_columns: Sequence[str] = ()
    ) -> pa.Table:
        """Return the event's hits in `rows` of the table, with the columns of `HIT_SCHEMA` and then `extra_columns`."""
        values = [rows[name] for name in self.list_columns(event_index)]
        if self.hit_filter.occurrences:
            row_indices, items = pc.list_parent_indices(values[0]), pc.list_flatten(values[0])
            values = [pc.struct_field(items, field.name) for field in OCCURRENCE_TYPE]
        else:
            row_indices = pa.arange(0, rows.num_rows)
        is_detected = pc.greater_equal(values[0], self.get_threshold(event_index))
        # The string columns dominate the cost, so they are built only for the scores that pass.
        mask = self.hit_filter.match_scores(values[0], is_detected)
        scores, starts, ends, is_detected, row_indices = (
            pc.filter(column, mask) for column in (*values, is_detected, row_indices)
        )
        ids, uris, *extra_values = rows.select(["id", "uri", *extra_columns]).take(row_indices).columns
        span = (pc.round(times.cast(pa.float64()), 2) for times in (starts, ends))
        event, model_id = (pa.repeat(text, len(scores)) for text in (self.model.events[event_index], self.model.id))
        columns = [ids, uris, event, scores, *span, is_detected, model_id, *extra_values]
        return self.hit_filter.filter_hits(pa.table(columns, [*HIT_SCHEMA.names, *extra_columns]))
