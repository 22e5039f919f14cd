"""The filter and top-k stage that follows every source of hits: a searcher, stored results or scored files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from numbers import Real

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.errors import UserError
from medspark.core.option_names import format_option
from medspark.scoring.hits import DESCENDING_SCORE_ORDER, HIT_SCHEMA, select_top_k

TRUNCATION_KEY = b"truncated"
"""The schema metadata key of a result that `top` truncated. Its value is the message for the user."""

_ASCENDING_DISTANCE_ORDER = [("distance", "ascending"), ("id", "ascending")]

type Column = pa.Array | pa.ChunkedArray


@dataclass(frozen=True)
class HitStream:
    """Unordered hits, in batches of bounded size with the schema `HIT_SCHEMA`. It can be consumed once."""

    batches: Iterable[pa.Table]
    threshold: float | None = None
    """The minimum score of a detected hit, if it is the same for all hits."""
    is_exhaustive: bool = True
    """False if the batches cover only a shortlist of the videos, so that more hits may pass the filter."""


@dataclass(frozen=True, kw_only=True)
class HitFilter:
    """The conditions, the order and the row limit of a result."""

    occurrences: bool = False
    """Whether a row is an occurrence. Otherwise it is a video's best span for one event."""
    min_score: float | None = None
    detected: bool = False
    """Keep only the hits that reach their event's threshold."""
    video_id: str | None = None
    excluded_spans: Mapping[str, Sequence[tuple[float, float]]] = field(default_factory=dict)
    """Spans in seconds, by video id. They exclude the occurrences that overlap them, or else the whole video."""
    uncertain: bool = False
    """Order by the distance from the threshold in log-odds, instead of by descending score."""
    top: int | None = None
    """The maximum row count, or None for no limit."""

    def __post_init__(self) -> None:
        for keyword, value in (("top", self.top), ("min_score", self.min_score)):
            if not isinstance(value, Real | None):
                raise UserError(f"{format_option(keyword)} must be a number, not {value!r}.")
        if self.top is not None and self.top < 1:
            raise UserError(f"{format_option('top')} must be at least 1, not {self.top}.")
        if self.min_score is not None and not -1 <= self.min_score <= 1:
            raise UserError(f"{format_option('min_score')} is {self.min_score:g}, but no score is above 1 or below -1.")

    def match_scores(self, scores: Column, is_detected: Column) -> Column:
        """Return a mask of the scores that pass. A scan may apply it early, to avoid building rows that would fail."""
        mask = pc.greater_equal(scores, -inf if self.min_score is None else float(self.min_score))
        return pc.and_(mask, is_detected) if self.detected else mask

    def filter_hits(self, hits: pa.Table) -> pa.Table:
        """Return the rows of `hits` that meet every condition. `hits` may have more columns than `HIT_SCHEMA`."""
        mask = self.match_scores(hits["score"], hits["detected"])
        if self.video_id is not None:
            mask = pc.and_(mask, pc.equal(hits["id"], self.video_id))
        if not pc.all(mask, skip_nulls=False).as_py():  # `filter` copies the columns even if every row passes.
            hits = hits.filter(mask)
        return self._drop_excluded_hits(hits) if self.excluded_spans else hits

    def select_hits(self, stream: HitStream) -> pa.Table:
        """Return the first `top` hits that pass, in order. Memory is bounded by `top`, not by the stream's length.

        A truncated result has `TRUNCATION_KEY` in its schema metadata.
        """
        match_count = 0

        def iter_matches() -> Iterator[pa.Table]:
            nonlocal match_count
            yield HIT_SCHEMA.empty_table()
            for hits in map(self.filter_hits, stream.batches):
                match_count += len(hits)
                yield hits

        batches, order = iter_matches(), DESCENDING_SCORE_ORDER
        if self.uncertain and (threshold := stream.threshold):
            batches, order = (_append_distance(hits, threshold) for hits in batches), _ASCENDING_DISTANCE_ORDER
        rows = pa.concat_tables(batches).sort_by(order) if self.top is None else select_top_k(batches, self.top, order)
        rows = rows.select(HIT_SCHEMA.names)
        if match_count == len(rows):
            return rows
        total = f"{match_count:,}" if stream.is_exhaustive else f"at least {match_count:,}"
        message = (
            f"Showing {len(rows):,} of {total} rows. "
            f"Use {format_option('all', True)} for every row, or increase {format_option('top')}."
        )
        return rows.replace_schema_metadata({TRUNCATION_KEY: message})

    def _drop_excluded_hits(self, hits: pa.Table) -> pa.Table:
        has_excluded_span = pc.is_in(hits["id"], pa.array(self.excluded_spans, pa.string()))
        other_hits = hits.filter(pc.invert(has_excluded_span))
        if not self.occurrences:
            return other_hits
        candidates = hits.filter(has_excluded_span)
        is_disjoint = [
            not any(start < hit["end_s"] and hit["start_s"] < end for start, end in self.excluded_spans[hit["id"]])
            for hit in candidates.select(["id", "start_s", "end_s"]).to_pylist()
        ]
        return pa.concat_tables([other_hits, candidates.filter(pa.array(is_disjoint, pa.bool_()))])


def _append_distance(hits: pa.Table, threshold: float) -> pa.Table:
    """Return `hits` with the column `distance`: the absolute log-odds ratio of `score` and `threshold`."""
    scores = hits["score"].to_numpy()
    with np.errstate(divide="ignore"):
        odds_ratios = scores * (1 - threshold) / (threshold * (1 - scores))
        return hits.append_column("distance", pa.array(np.abs(np.log(odds_ratios))))
