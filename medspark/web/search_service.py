"""Compute a review's hits and timelines. The hits come from `search`, so the page and the command agree."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from medspark.config import Options
from medspark.core.arrays import Array
from medspark.retrieval.search import search
from medspark.retrieval.timelines import compute_timelines
from medspark.scoring.hits import escape_formulas
from medspark.web.query import SearchRequest, VideoSpan
from medspark.web.reviews import ReviewService
from medspark.workspace.workspace import Workspace

MAX_HIT_COUNT = 10_000

_MAX_TIMELINE_POINTS = 600
_TIMELINE_MARGIN_S = 1  # So that the curve reaches both edges of its span.


class HitListOptions(BaseModel):
    """The query parameters that filter a hit list. Each is a keyword of `search`."""

    top: int = Field(20, ge=1, le=MAX_HIT_COUNT)
    unlabelled: bool = False
    occurrences: bool = False
    uncertain: bool = False
    video: str | None = None


@dataclass(frozen=True, kw_only=True)
class SearchService:
    """Runs the page's searches. In every method, `name` is the event name of the search's verdicts."""

    workspace: Workspace
    reviews: ReviewService
    options: Options

    def search_hits(self, query: SearchRequest, name: str, list_options: HitListOptions) -> pa.Table:
        keywords = self._build_keywords(
            query, name, self._get_verdicts(name) if _should_use_verdicts(query, list_options) else None
        )
        return search(str(self.workspace.root), **keywords, **list_options.model_dump())

    def validate_query(self, query: SearchRequest) -> None:
        """Run `query` once, and let any error of `search` propagate."""
        search(str(self.workspace.root), **self._build_keywords(query, query.kind, None), top=1)

    def compute_timeline_points(
        self, query: SearchRequest, name: str, spans: Sequence[VideoSpan]
    ) -> list[list[list[float]]]:
        """Return the timeline of each of `spans`, as pairs of [time in seconds, score]."""
        ids = sorted({span.id for span in spans})
        timelines_by_id = compute_timelines(
            str(self.workspace.root), ids, **self._build_keywords(query, name, self._get_verdicts(name))
        )
        return [
            _downsample_timeline(timelines_by_id[span.id].times_s, timelines_by_id[span.id].scores, span)
            if span.id in timelines_by_id
            else []
            for span in spans
        ]

    def format_command(self, query: SearchRequest, name: str, list_options: HitListOptions) -> str:
        """Return the shell command that gives the same ranking as `search_hits`."""
        arguments = [
            "medspark",
            "search",
            "-w",
            str(self.workspace.root),
            *query.to_cli_arguments(self.reviews.store.clips_directory, name),
        ]
        if _should_use_verdicts(query, list_options):
            keys = dict.fromkeys(row.review_key for row in self.reviews.store.list_active_verdicts(name))
            arguments += [argument for key in keys for argument in ("--labels", str(self.reviews.store.get_file(key)))]
        arguments += [f"--{flag}" for flag in ("unlabelled", "occurrences", "uncertain") if getattr(list_options, flag)]
        return shlex.join(arguments)

    def _get_verdicts(self, name: str) -> pa.Table | None:
        """Return the active verdicts as `labels` for `search`, or None if there are none: it rejects an empty table."""
        verdicts = self.reviews.get_verdict_table(name)
        return escape_formulas(verdicts) if len(verdicts) else None

    def _build_keywords(self, query: SearchRequest, name: str, labels: pa.Table | None) -> dict[str, Any]:
        settings = {"config": self.options.get("config"), "settings": self.options.get("settings")}
        return {**query.to_search_keywords(self.reviews.store.clips_directory, name), "labels": labels, **settings}


def _should_use_verdicts(query: SearchRequest, list_options: HitListOptions) -> bool:
    """Return whether verdicts affect the hits. A trained event uses them only to exclude labelled spans."""
    return query.kind != "event" or list_options.unlabelled


def _downsample_timeline(times_s: Array, scores: Array, span: VideoSpan) -> list[list[float]]:
    """Return at most `_MAX_TIMELINE_POINTS` pairs of [time in seconds, score] within `span`.

    The scores are max-pooled, so that short events remain visible.
    """
    in_span_mask = (
        (times_s >= span.start_s - _TIMELINE_MARGIN_S)
        & (times_s <= span.end_s + _TIMELINE_MARGIN_S)
        & np.isfinite(scores)
    )
    times_s, scores = times_s[in_span_mask], scores[in_span_mask]
    if not len(scores):
        return []
    bin_starts = np.unique(np.arange(_MAX_TIMELINE_POINTS) * len(scores) // _MAX_TIMELINE_POINTS)
    return (
        np.column_stack([times_s[bin_starts], np.maximum.reduceat(scores, bin_starts)]).astype(float).round(4).tolist()
    )
