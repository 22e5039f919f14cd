"""Scores and occurrences as a Spark DataFrame, which the caller's executors read from the workspace."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from medspark.config import Options
from medspark.core.location import PathLike
from medspark.scoring.hit_filter import HitFilter
from medspark.scoring.hits import HIT_SCHEMA
from medspark.scoring.model_selection import (
    create_result_reader,
    get_event_indices,
    load_results_snapshot,
    load_served_model,
)
from medspark.scoring.result_reader import ResultReader
from medspark.spark.dataframes import create_dataframe
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def scores_frame(
    spark: SparkSession,
    workspace: PathLike,
    *,
    event: str | None = None,
    detected: bool = False,
    min_score: float | None = None,
    model: str | None = None,
    detectors: Sequence[str] | None = None,
) -> DataFrame:
    """Return a lazy DataFrame with a row for each video and event, and the columns of `search`.

    Args:
        event: The only event to include. The default is all.
        detected: Include only the rows that reach the event's detection threshold.
        min_score: Include only the rows with at least this score.
        model: The model whose scores are read. The default is the served model.
        detectors: The detectors whose scores are used, as in `search`.
    """
    hit_filter = HitFilter(detected=detected, min_score=min_score)
    return _build_dataframe(spark, workspace, event, model, Options(detectors=detectors), hit_filter)


def occurrences_frame(
    spark: SparkSession,
    workspace: PathLike,
    *,
    event: str | None = None,
    detected: bool = False,
    min_score: float | None = None,
    model: str | None = None,
) -> DataFrame:
    """Return a lazy DataFrame with a row for each occurrence, including weak ones unless `detected` is set.

    `event`, `min_score` and `model` are as in `scores_frame`.
    """
    hit_filter = HitFilter(occurrences=True, detected=detected, min_score=min_score)
    return _build_dataframe(spark, workspace, event, model, Options(), hit_filter)


def _build_dataframe(
    spark: SparkSession,
    workspace_path: PathLike,
    event: str | None,
    model: str | None,
    options: Options,
    hit_filter: HitFilter,
) -> DataFrame:
    workspace = Workspace.open(workspace_path)
    reader = create_result_reader(load_served_model(workspace, model), options, hit_filter)
    reader.verify_table(workspace)
    read_hits = partial(_read_hits, reader.get_table(workspace), reader, get_event_indices(reader.model, event))
    return create_dataframe(spark, load_results_snapshot(workspace, reader).files, read_hits, HIT_SCHEMA)


def _read_hits(table: Table, reader: ResultReader, event_indices: Sequence[int], file: DataFile) -> Iterator[pa.Table]:
    for rows in table.read(
        file, ["id", "uri", *(name for event_index in event_indices for name in reader.list_columns(event_index))]
    ):
        yield from (reader.extract_hits(rows, event_index) for event_index in event_indices)
