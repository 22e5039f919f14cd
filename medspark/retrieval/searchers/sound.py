"""Search for sound classes of the encoder, by name."""

import logging
from dataclasses import replace

import numpy as np

from medspark.config import Settings
from medspark.core.arrays import Array
from medspark.features.moments.vectors import VECTOR_DIM
from medspark.retrieval.candidate_scan import select_candidate_videos
from medspark.retrieval.label_lookup import Verdicts, collect_verdicts
from medspark.retrieval.moment_index import MomentIndex, decode_unit_vectors, open_moments
from medspark.retrieval.rankers import Ranker, SoundRanker
from medspark.retrieval.relevance_feedback import fit_feedback_ranker
from medspark.retrieval.searchers.moments import MomentSearcher, normalise_event_name, resolve_verdict_events
from medspark.retrieval.searchers.protocol import Query, SearcherSpec
from medspark.retrieval.sounds import find_classes, get_moments_encoder, require_class_head
from medspark.scoring.hit_filter import HitFilter
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

_EXAMPLE_COUNT, _EXAMPLE_WEIGHT = 10, 0.1


def open_sound_searcher(workspace: Workspace, query: Query, settings: Settings) -> MomentSearcher:
    """Return a searcher that ranks by the stored class scores or, given verdicts, by a logistic regression."""
    assert query.sound is not None
    name, labels = normalise_event_name(query.name), query.load_labels(workspace)
    encoder = get_moments_encoder(workspace)
    classes = find_classes(query.sound, require_class_head(workspace, encoder).read_class_names())
    moments, events = open_moments(workspace), resolve_verdict_events(name, list(classes.values()), labels)
    is_renamed = events != list(classes.values())
    if is_renamed and not name:
        log.warning("The only event in the labels is %r, so they are treated as verdicts on this sound.", events[0])
    class_ranker = SoundRanker(classes=dict.fromkeys(classes, events[0]) if is_renamed else classes, model=encoder)
    verdicts = collect_verdicts(events, labels, moments.table, moments.files if labels else ())
    ranker: Ranker = class_ranker
    if verdicts.verdicts_by_video:
        examples = _find_example_windows(moments, class_ranker, verdicts)
        learned_ranker = fit_feedback_ranker(moments, verdicts, examples, _EXAMPLE_WEIGHT, events[0])
        ranker = replace(learned_ranker, class_ranker=class_ranker) if len(events) > 1 else learned_ranker
    return MomentSearcher(
        workspace=workspace, moments=moments, ranker=ranker, events=events, labelled=verdicts.labelled
    )


def _find_example_windows(moments: MomentIndex, ranker: Ranker, verdicts: Verdicts) -> Array:
    """Return the unit vectors (examples, 64) of the best window in each top video that has not been rejected."""
    rejected_spans = {
        video_id: [span for span, _ in video_verdicts]
        for video_id, video_verdicts in verdicts.verdicts_by_video.items()
        if not any(is_positive for _, is_positive in video_verdicts)
    }
    video_ids, files = select_candidate_videos(
        moments, ranker, _EXAMPLE_COUNT, HitFilter(excluded_spans=rejected_spans)
    )
    windows = []
    for row in moments.iter_rows(video_ids, ["vectors", *ranker.spans_columns], files):
        times_s, scores = ranker.compute_timeline(row)
        windows.append(decode_unit_vectors(row["vectors"])[int(times_s[scores.argmax()])])
    return np.array(windows).reshape(-1, VECTOR_DIM)


SPEC = SearcherSpec(
    keyword="sound",
    metavar="NAME",
    modifiers={"name"},
    is_requested=lambda query: bool(query.sound),
    open_searcher=open_sound_searcher,
)
