"""The contract of every entry of `SEARCHERS`. The workspace is the stored format 2 fixture, so no JVM starts."""

import tarfile

import numpy as np
import pyarrow as pa
import pytest
from integration.format_2 import make as format_2

import medspark
from medspark.retrieval.searchers.protocol import Query
from medspark.retrieval.searchers.registry import SEARCHERS, open_searcher
from medspark.scoring.hit_filter import TRUNCATION_KEY, HitFilter
from medspark.scoring.hits import HIT_SCHEMA

EXAMPLE_VALUES = {"sound": "Sine wave", "like": "v03", "event": "beep"}
"""For each searcher's keyword, a value that should rank `MATCHING_ID` above `UNRELATED_ID`."""
MATCHING_ID, UNRELATED_ID = "v03", "v02"
DURATION_S = 1.5


@pytest.fixture(scope="module", params=SEARCHERS)
def search_arguments(request, tmp_path_factory):
    """The workspace and the query's keywords. Only a search by name reads the encoder's file."""
    directory = tmp_path_factory.mktemp("searcher")
    if request.param == "sound":
        format_2.extract_fixture(directory, request.getfixturevalue("data") / "yamnet" / "yamnet.tflite")
    else:
        with tarfile.open(format_2.FIXTURE_DIRECTORY / "workspace.tar.xz") as archive:
            archive.extractall(directory, filter="data")
    return directory / "workspace", {request.param: EXAMPLE_VALUES[request.param]}


@pytest.fixture(scope="module")
def searcher(search_arguments):
    workspace, keywords = search_arguments
    return open_searcher(workspace, Query(**keywords))


def select_hits(searcher, hit_filter):
    return hit_filter.select_hits(searcher.iter_hits(hit_filter))


def test_iter_hits_yields_one_row_per_video(searcher):
    stream = searcher.iter_hits(HitFilter())
    hits = pa.concat_tables(stream.batches)
    scores = {hit["id"]: hit["score"] for hit in hits.to_pylist()}
    assert hits.schema == HIT_SCHEMA
    assert stream.is_exhaustive
    assert len(hits) == len(scores) == format_2.VIDEO_COUNT
    assert scores[MATCHING_ID] > scores[UNRELATED_ID]


@pytest.mark.parametrize("occurrences", [False, True])
def test_hits_have_valid_spans_and_follow_threshold(searcher, occurrences):
    stream = searcher.iter_hits(HitFilter(occurrences=occurrences))
    hits = pa.concat_tables(stream.batches).to_pylist()
    assert hits
    for hit in hits:
        assert 0 <= hit["start_s"] < hit["end_s"] <= DURATION_S
        assert -1 <= hit["score"] <= 1
        assert hit["detected"] == (None if stream.threshold is None else hit["score"] >= stream.threshold)


@pytest.mark.parametrize("occurrences", [False, True])
@pytest.mark.parametrize(
    "conditions",
    [
        {"top": 1},
        {"top": 3, "min_score": 0.5},
        {"video_id": MATCHING_ID},
        {"video_id": "absent"},
        {"top": 3, "excluded_spans": {MATCHING_ID: [(0, np.inf)], "v07": [(0, 1)], "v15": [(5, 6)]}},
        {"top": 2, "detected": True},
        {"top": 2, "uncertain": True},
        {"top": 2, "uncertain": True, "min_score": 0.6},
    ],
    ids=lambda conditions: "-".join(conditions),
)
def test_filter_hints_do_not_change_result(searcher, conditions, occurrences):
    hit_filter = HitFilter(occurrences=occurrences, **conditions)
    unfiltered = searcher.iter_hits(HitFilter(occurrences=occurrences))
    if unfiltered.threshold is None and (hit_filter.detected or hit_filter.uncertain):
        with pytest.raises(medspark.UserError, match="no threshold"):
            searcher.iter_hits(hit_filter)
        return
    expected, actual = hit_filter.select_hits(unfiltered), select_hits(searcher, hit_filter)
    assert actual.to_pylist() == expected.to_pylist()
    assert (TRUNCATION_KEY in (actual.schema.metadata or {})) == (TRUNCATION_KEY in (expected.schema.metadata or {}))


def test_timelines_cover_known_videos_and_agree_with_ranking(searcher):
    timelines = searcher.get_timelines([MATCHING_ID, UNRELATED_ID, "absent"])
    assert set(timelines) == {MATCHING_ID, UNRELATED_ID}
    for times_s, scores in timelines.values():
        assert times_s.shape == scores.shape
        assert (np.diff(times_s) > 0).all()
    assert timelines[MATCHING_ID].scores.max() > timelines[UNRELATED_ID].scores.max()


def test_search_applies_filter_stage_to_searcher(searcher, search_arguments):
    workspace, keywords = search_arguments
    hit_filter = HitFilter(top=4, min_score=0.2)
    assert medspark.search(workspace, **keywords, top=4, min_score=0.2) == select_hits(searcher, hit_filter)
    assert medspark.search(workspace, **keywords, all=True) == select_hits(searcher, HitFilter())


def test_labelled_spans_include_query_labels(search_arguments, tmp_path):
    workspace, keywords = search_arguments
    (tmp_path / "labels.csv").write_text("id,event\nv06,beep\n")
    query = Query(**keywords, labels=tmp_path / "labels.csv", unlabelled=True)
    assert (0, np.inf) in open_searcher(workspace, query).find_labelled_spans().spans["v06"]
