"""The filter and top-k stage, compared with a reference implementation in plain Python."""

from itertools import batched

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from medspark.scoring.hit_filter import TRUNCATION_KEY, HitFilter, HitStream
from medspark.scoring.hits import HIT_SCHEMA

VIDEO_IDS = st.sampled_from("abc")
SCORES = st.integers(-4, 4).map(lambda quarters: quarters / 4)
HIT_FILTERS = st.builds(
    HitFilter,
    occurrences=st.booleans(),
    min_score=st.none() | SCORES,
    detected=st.booleans(),
    video_id=st.none() | VIDEO_IDS,
    excluded_spans=st.dictionaries(VIDEO_IDS, st.just([(2, 5)]), max_size=2),
    top=st.none() | st.integers(1, 5),
)


def is_match(hit, hit_filter):
    is_excluded = hit["id"] in hit_filter.excluded_spans and (not hit_filter.occurrences or 2 <= hit["start_s"] < 5)
    return (
        not is_excluded
        and (hit_filter.min_score is None or hit["score"] >= hit_filter.min_score)
        and (hit["detected"] or not hit_filter.detected)
        and hit_filter.video_id in (None, hit["id"])
    )


@given(st.lists(st.tuples(VIDEO_IDS, SCORES), min_size=6, max_size=20), HIT_FILTERS, st.integers(1, 7))
def test_select_hits_matches_reference(scores, hit_filter, batch_size):
    hits = [
        {"id": video_id, "score": score, "start_s": index, "end_s": index + 1, "detected": score >= 0.5}
        for index, (video_id, score) in enumerate(scores)
    ]
    batches = (pa.Table.from_pylist(list(batch), HIT_SCHEMA) for batch in batched(hits, batch_size, strict=False))
    matches = [hit for hit in hits if is_match(hit, hit_filter)]
    matches.sort(key=lambda hit: (-hit["score"], hit["id"], hit["start_s"]))
    result = hit_filter.select_hits(HitStream(batches))
    assert result.select(list(hits[0])).to_pylist() == matches[: hit_filter.top]
    assert (TRUNCATION_KEY in (result.schema.metadata or {})) == (len(result) < len(matches))


def test_uncertain_orders_by_log_odds_distance():
    scores = {"certain": 1.0, "above": 0.18, "below": 0.04, "nearest": 0.11}
    hits = pa.Table.from_pylist([{"id": video_id, "score": score} for video_id, score in scores.items()], HIT_SCHEMA)
    result = HitFilter(uncertain=True).select_hits(HitStream([hits], threshold=0.1))
    assert result["id"].to_pylist() == ["nearest", "above", "below", "certain"]
