"""`search`: rank the videos by a trained event, a sound name or example clips. It starts no JVM."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import pyarrow as pa

from medspark.config import Options
from medspark.core.errors import UserError
from medspark.core.location import Location, PathLike
from medspark.core.option_names import format_option
from medspark.inputs.labels.reading import Labels
from medspark.retrieval.clips import Like
from medspark.retrieval.searchers.protocol import Query
from medspark.retrieval.searchers.registry import open_searcher
from medspark.scoring.hit_filter import TRUNCATION_KEY, HitFilter

log = logging.getLogger(__name__)

DEFAULT_TOP = 20


def search(
    workspace: PathLike,
    *,
    event: str | None = None,
    sound: str | Sequence[str] | None = None,
    like: Like | None = None,
    start_s: float | None = None,
    end_s: float | None = None,
    name: str | None = None,
    labels: Labels | None = None,
    top: int | None = None,
    all: bool = False,
    min_score: float | None = None,
    occurrences: bool = False,
    detected: bool = False,
    unlabelled: bool = False,
    uncertain: bool = False,
    video: str | None = None,
    model: str | None = None,
    **options: Unpack[Options],
) -> pa.Table:
    """Return the videos that best match one of `event`, `sound` and `like`, in descending order of score.

    A truncated result has the key `truncated` in its schema's metadata, and logs a warning unless `top` is set.

    Args:
        workspace: The path or URI of the workspace.
        event: The name of a trained event.
        sound: One or more class names of the encoder, as `sounds` lists them.
        like: One or more example clips, each a file or the id or name of an indexed video.
        start_s: The start of the span to use of a single clip, in seconds.
        end_s: The end of that span, in seconds.
        name: The event name of the hits and the verdicts of a `sound` or `like` query.
        labels: Verdicts or labels that rerank a `sound` or `like` query.
        top: The maximum number of rows, 20 by default.
        all: Return every row.
        min_score: Keep only the hits with at least this score.
        occurrences: Return one row per occurrence instead of one per video.
        detected: Keep only the hits whose score reaches the threshold.
        unlabelled: Omit labelled hits, and add the columns `file` (to play) and `verdict` (empty, to fill in).
        uncertain: Return the hits that are nearest to the threshold.
        video: Return only the hits in the video with this id.
        model: The id of the model whose stored scores are searched for `event`.
    """
    if top is not None and all:
        raise UserError(f"{format_option('top', top)} cannot be combined with {format_option('all', True)}.")
    hit_filter = HitFilter(
        occurrences=occurrences,
        min_score=min_score,
        detected=detected,
        video_id=video,
        uncertain=uncertain,
        top=DEFAULT_TOP if top is None and not all else top,
    )
    query = Query(
        event=event,
        sound=sound,
        like=like,
        start_s=start_s,
        end_s=end_s,
        name=name,
        labels=labels,
        unlabelled=unlabelled,
        model=model,
        options=options,
    )
    searcher = open_searcher(workspace, query)
    if unlabelled:
        hit_filter = replace(hit_filter, excluded_spans=searcher.find_labelled_spans().spans)
    hits = hit_filter.select_hits(searcher.iter_hits(hit_filter))
    if top is None:
        warn_if_truncated(hits)
    return _append_review_columns(hits, hit_filter) if unlabelled else hits


def warn_if_truncated(hits: pa.Table) -> None:
    if message := (hits.schema.metadata or {}).get(TRUNCATION_KEY):
        log.warning("%s", message.decode())


def _append_review_columns(hits: pa.Table, hit_filter: HitFilter) -> pa.Table:
    if not len(hits):
        is_limited = hit_filter.min_score is not None or hit_filter.detected or hit_filter.occurrences
        log.warning("There is nothing to review: every scored video has a label%s.", " or scores too low" * is_limited)
    files = pa.array([str(Location.parse(uri)) for uri in hits["uri"].to_pylist()], pa.string())
    return hits.append_column("file", files).append_column("verdict", pa.nulls(len(hits), pa.string()))
