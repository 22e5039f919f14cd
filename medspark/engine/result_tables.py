"""The registry entry for every model's scores and occurrences. `scoring.score` adds `compute_rows`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from medspark.core.location import Location
from medspark.engine.derived_table import DerivedTable, TableUpdate
from medspark.workspace.integrity import find_table_corruption
from medspark.workspace.models import ModelRecord, list_models, open_occurrences_table, open_scores_table
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    from medspark.engine.run import RunContext


@dataclass(frozen=True, kw_only=True)
class ResultTables(DerivedTable):
    name = "scores"
    progress_title = "Scoring"

    model: ModelRecord

    @property
    def tables(self) -> Sequence[Table]:
        # Occurrences are committed first, so that every scored video has them.
        return open_occurrences_table(self.workspace, self.model), open_scores_table(self.workspace, self.model)

    @classmethod
    def list_tables(cls, workspace: Workspace) -> list[Table]:
        return [table for _, table in _iter_model_tables(workspace)]

    @classmethod
    def list_directories(cls, workspace: Workspace) -> list[Location]:
        return [workspace.get_directory("scores"), workspace.get_directory("occurrences")]

    @classmethod
    def repair_before_index(cls, run: RunContext) -> None:
        """Do nothing: `score` repairs these tables."""

    @classmethod
    def update_after_index(cls, run: RunContext, upstream: Mapping[str, TableUpdate]) -> None:
        """Do nothing: `score` updates these tables."""

    @classmethod
    def find_damaged_tables(cls, workspace: Workspace) -> dict[Table, str]:
        return {
            table: corruption.message
            for model, table in _iter_model_tables(workspace)
            if (corruption := find_table_corruption(workspace, model, table))
        }


def _iter_model_tables(workspace: Workspace) -> Iterator[tuple[ModelRecord, Table]]:
    for model in list_models(workspace):
        yield model, open_scores_table(workspace, model)
        yield model, open_occurrences_table(workspace, model)
