"""The `Searcher` extension point, and the query that a searcher is opened for."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

from medspark.config import Options, Settings
from medspark.inputs.labels.label import Label
from medspark.inputs.labels.reading import Labels, read_labels
from medspark.retrieval.clips import Clip, Like, as_clips
from medspark.retrieval.label_lookup import LabelledSpans
from medspark.retrieval.rankers import Timeline
from medspark.scoring.hit_filter import HitFilter, HitStream
from medspark.workspace.label_binding import resolve_review_labels
from medspark.workspace.workspace import Workspace

type QueryModifier = Literal["span", "model", "name"]
"""A group of keywords that only some kinds of query accept."""


@dataclass(frozen=True, kw_only=True)
class Query:
    """What to search for. The fields are the keywords of `search` that determine the scores."""

    event: str | None = None
    sound: str | Sequence[str] | None = None
    like: Like | None = None
    start_s: float | None = None
    end_s: float | None = None
    name: str | None = None
    labels: Labels | None = None
    unlabelled: bool = False
    """Whether the hits are for a review, in which every hit needs an event name."""
    model: str | None = None
    options: Options = field(default_factory=Options)

    @cached_property
    def clips(self) -> list[Clip]:
        return [] if self.like is None else as_clips(self.like, self.start_s, self.end_s)

    def load_labels(self, workspace: Workspace) -> list[Label]:
        """Return the rows of `labels`, with each verdict bound to the id that its audio has in `workspace`."""
        return [] if self.labels is None else resolve_review_labels(workspace, read_labels(self.labels))


class Searcher(Protocol):
    """Scores the videos of one workspace for one query. It starts no JVM, and holds a bounded number of rows."""

    def iter_hits(self, hit_filter: HitFilter) -> HitStream:
        """Return the candidate hits, to which the caller applies `hit_filter`.

        A row is an occurrence if `hit_filter.occurrences` is set, and otherwise a video. The other fields are hints:
        a searcher may omit hits that the filter would drop or that rank after the first `top + 1`.
        """

    def get_timelines(self, video_ids: Collection[str]) -> dict[str, Timeline]:
        """Return the score over time for each video, by id. Unknown ids and videos without audio are omitted."""

    def find_labelled_spans(self) -> LabelledSpans:
        """Return the spans that have a label or a verdict for the query's event."""


@dataclass(frozen=True, kw_only=True)
class SearcherSpec:
    """A kind of query."""

    keyword: str
    """The keyword of `search` that selects this kind of query."""
    metavar: str
    """The placeholder for the keyword's value in error messages."""
    modifiers: Collection[QueryModifier]
    is_requested: Callable[[Query], bool]
    open_searcher: Callable[[Workspace, Query, Settings], Searcher]
