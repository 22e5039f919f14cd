"""The registry of derived tables."""

from medspark.engine.derived_table import DerivedTable
from medspark.engine.result_tables import ResultTables
from medspark.indexing.embeddings import EmbeddingsTable
from medspark.indexing.moments import MomentsTable
from medspark.workspace.table import Table
from medspark.workspace.workspace import Workspace

DERIVED_TABLES: list[type[DerivedTable]] = [
    ResultTables,  # type: ignore[type-abstract]  # Only class methods are called on an entry.
    EmbeddingsTable,
    MomentsTable,
]
"""The table types in update order: each follows those that it reads."""


def list_derived_tables(workspace: Workspace) -> list[Table]:
    """Return the stored tables of every registered type."""
    return [table for table_type in DERIVED_TABLES for table in table_type.list_tables(workspace)]


def count_derived_rows(workspace: Workspace) -> dict[str, int | None]:
    """Return the row count of each type's current table by `count_key`, or None if that table does not exist."""
    tables = {
        table_type.count_key: table_type.get_current_table(workspace)
        for table_type in DERIVED_TABLES
        if table_type.count_key
    }
    return {key: table.load_snapshot().row_count if table else None for key, table in tables.items()}
