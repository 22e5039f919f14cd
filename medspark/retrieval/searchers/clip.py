"""Search for moments that are similar to clips."""

import numpy as np

from medspark.config import Settings
from medspark.core.arrays import Array
from medspark.decoding.client import decoder_process
from medspark.retrieval.clips import build_clip_query, is_local_file
from medspark.retrieval.label_lookup import collect_verdicts
from medspark.retrieval.moment_index import open_moments
from medspark.retrieval.rankers import VectorRanker
from medspark.retrieval.relevance_feedback import fit_feedback_ranker
from medspark.retrieval.searchers.moments import MomentSearcher, normalise_event_name, resolve_verdict_events
from medspark.retrieval.searchers.protocol import Query, SearcherSpec
from medspark.workspace.workspace import Workspace

_NEIGHBOUR_COUNT, _EXPANSION_WEIGHT = 3, 0.8


def open_clip_searcher(workspace: Workspace, query: Query, settings: Settings) -> MomentSearcher:
    """Return a searcher that ranks by cosine similarity or, given verdicts, by a logistic regression.

    The hits have no event unless `query.name` or the labels give one, or they are for a review.
    """
    clips, name, labels = query.clips, normalise_event_name(query.name), query.load_labels(workspace)
    # A `file://` URI is usually an indexed video's id, which needs no decoder process.
    if any(is_local_file(clip) and "://" not in clip.source for clip in clips):
        decoder_process.start_async()
    moments = open_moments(workspace)
    sample = moments.sample  # Read while the decoder process starts.
    vectors, excerpts = zip(
        *(build_clip_query(clip, workspace, moments, settings.index) for clip in clips), strict=True
    )
    examples = np.array(vectors)
    event = resolve_verdict_events(name, [clips[0].name], labels)[0] if labels or query.unlabelled else name
    verdicts = collect_verdicts([event or ""], labels, moments.table, moments.files if labels else ())
    if event and verdicts.verdicts_by_video:
        ranker = fit_feedback_ranker(moments, verdicts, examples, 1, event)
    else:
        ranker = VectorRanker(weights=_expand_query(examples.sum(axis=0), sample), event=event, excerpts=excerpts)
    events = [event] if event else []
    return MomentSearcher(
        workspace=workspace, moments=moments, ranker=ranker, events=events, labelled=verdicts.labelled
    )


def _expand_query(vector: Array, sample: Array) -> Array:
    """Return the unit vector (64,) of `vector` moved towards its nearest neighbours in `sample` (windows, 64).

    With this query expansion (Chum et al., 2007), a clean clip also matches noisy recordings of its sound.
    """
    vector = vector / (np.linalg.norm(vector) or 1)
    neighbour_indices = np.argsort(-(sample @ vector), kind="stable")[:_NEIGHBOUR_COUNT]
    vector = vector + _EXPANSION_WEIGHT * sample[neighbour_indices].sum(axis=0) / _NEIGHBOUR_COUNT
    return vector / (np.linalg.norm(vector) or 1)


SPEC = SearcherSpec(
    keyword="like",
    metavar="FILE",
    modifiers={"span", "name"},
    is_requested=lambda query: bool(query.clips),
    open_searcher=open_clip_searcher,
)
