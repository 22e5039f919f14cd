"""The searcher over the moment index, for every kind of query that reduces to a `Ranker`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import inf

from medspark.core.errors import UserError
from medspark.core.option_names import format_option
from medspark.inputs.labels.label import Label, normalise_name
from medspark.retrieval.candidate_scan import extract_hits, select_candidate_videos
from medspark.retrieval.label_lookup import LabelledSpans, load_labelled_spans
from medspark.retrieval.moment_index import MomentIndex
from medspark.retrieval.rankers import Ranker, Timeline
from medspark.scoring.hit_filter import HitFilter, HitStream
from medspark.workspace.models import load_model_by_role
from medspark.workspace.reviews import validate_event_name
from medspark.workspace.table import DataFile
from medspark.workspace.workspace import Workspace

_COPY_CANDIDATE_COUNT = 50
"""The minimum candidate count of a similarity search. Copy detection raises the scores of candidates only."""


@dataclass(frozen=True, kw_only=True)
class MomentSearcher:
    """Scans one column for the maximum score of each video, and then computes the hits of the candidates."""

    workspace: Workspace
    moments: MomentIndex
    ranker: Ranker
    events: Sequence[str]
    """The event names of the verdicts on its hits."""
    labelled: LabelledSpans
    """The spans that the query's own labels cover."""

    def iter_hits(self, hit_filter: HitFilter) -> HitStream:
        if self.ranker.threshold is None and (hit_filter.detected or hit_filter.uncertain):
            raise UserError(
                f"Similarity to a clip has no threshold, so {format_option('detected')} and "
                f"{format_option('uncertain')} require verdicts ({format_option('labels')})."
            )
        video_ids, files, is_exhaustive = self._find_candidates(hit_filter)
        rows = self.moments.iter_rows(video_ids, ["uri", "duration_s", *self.ranker.spans_columns], files)
        batches = extract_hits(rows, self.ranker, occurrences=hit_filter.occurrences)
        return HitStream(batches, self.ranker.threshold, is_exhaustive)

    def get_timelines(self, video_ids: Collection[str]) -> dict[str, Timeline]:
        return {
            row["id"]: self.ranker.compute_timeline(row)
            for row in self.moments.iter_rows(video_ids, self.ranker.spans_columns)
        }

    def find_labelled_spans(self) -> LabelledSpans:
        labelled = self.labelled
        if model := load_model_by_role(self.workspace, "current"):
            for event in self.events:
                labelled |= load_labelled_spans(self.workspace, [model], event)
        return labelled

    def _find_candidates(self, hit_filter: HitFilter) -> tuple[list[str], Sequence[DataFile], bool]:
        """Return the ids of the videos to compute hits for, the files to read, and whether no match is omitted."""
        if hit_filter.video_id is not None:
            return [hit_filter.video_id], self.moments.files, True
        video_count = sum(file.row_count for file in self.moments.files)
        # One video more than `top` shows whether the result is truncated.
        limit = max((hit_filter.top or video_count) + 1, _COPY_CANDIDATE_COUNT if self.ranker.threshold is None else 0)
        video_ids, files = select_candidate_videos(self.moments, self.ranker, limit, hit_filter)
        is_exhaustive = len(video_ids) < limit
        # The candidates omit every video with an excluded span, but occurrences outside that span still match.
        partly_excluded_ids = [
            video_id for video_id, spans in hit_filter.excluded_spans.items() if (0, inf) not in spans
        ]
        if hit_filter.occurrences and partly_excluded_ids:
            return [*video_ids, *partly_excluded_ids], self.moments.files, is_exhaustive
        return video_ids, files, is_exhaustive


def normalise_event_name(name: str | None) -> str | None:
    """Return `name` as the labels reader would parse it. Raise `UserError` if it is not a valid event name."""
    return None if name is None else validate_event_name(name)


def resolve_verdict_events(name: str | None, default_names: list[str], labels: Sequence[Label]) -> list[str]:
    """Return the event names of a query's verdicts: `name`, else `default_names`, else the only event in `labels`."""
    labelled_events = {normalise_name(label.event): label.event for label in labels if label.event}
    names = [name] if name else default_names
    if not labels or any(normalise_name(event) in labelled_events for event in names):
        return names
    if len(labelled_events) == 1 and not name:
        return list(labelled_events.values())
    choices = ", ".join(sorted(labelled_events.values())[:10])
    raise UserError(
        f"The labels have no rows for {names[0]!r}. Set {format_option('name')} to one of their events: {choices}."
    )
