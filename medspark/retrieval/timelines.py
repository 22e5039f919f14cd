"""Compute a query's score over time in selected videos, for plotting."""

from collections.abc import Collection, Sequence
from typing import Unpack

from medspark.config import Options
from medspark.core.location import PathLike
from medspark.inputs.labels.reading import Labels
from medspark.retrieval.clips import Like
from medspark.retrieval.rankers import Timeline
from medspark.retrieval.searchers.protocol import Query
from medspark.retrieval.searchers.registry import open_searcher


def compute_timelines(
    workspace: PathLike,
    ids: Collection[str],
    *,
    event: str | None = None,
    sound: Sequence[str] | None = None,
    like: Like | None = None,
    name: str | None = None,
    labels: Labels | None = None,
    **options: Unpack[Options],
) -> dict[str, Timeline]:
    """Return the timeline of each video in `ids`, by id. Videos without audio are omitted.

    The keywords specify the query, as in `search`.
    """
    labels = labels if event is None else None  # Verdicts do not change the scores of a trained event.
    query = Query(event=event, sound=sound, like=like, name=name, labels=labels, options=options)
    return open_searcher(workspace, query).get_timelines(ids)
