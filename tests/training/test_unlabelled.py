"""Test the sampling of unlabelled windows, and the splitting of a recording in time."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medspark.inputs.labels.targets import POSITIVE, Example, Targets
from medspark.ml.folds import assign_folds
from medspark.training.time_split import split_dominant_recordings
from medspark.training.unlabelled import sample_unlabelled_videos

INTERVALS = st.lists(st.tuples(st.integers(0, 590), st.integers(1, 10)), min_size=3, max_size=12, unique=True)


def make_examples(starts_and_lengths, group="long"):
    return [Example("long", "r", float(start), float(start + length), group) for start, length in starts_and_lengths]


@given(st.lists(st.integers(1, 600), max_size=30), INTERVALS, st.integers(1, 200))
def test_drawn_windows_avoid_labels_and_represent_collection(durations_s, labelled_intervals, window_count):
    examples = make_examples(labelled_intervals)
    videos = [{"id": f"v{index}", "revision": "r", "duration_s": value} for index, value in enumerate(durations_s)]
    videos.append({"id": "long", "revision": "r", "duration_s": 600})
    pool = sample_unlabelled_videos(videos, examples, max_count=200, window_s=5, seed=0)
    weighted_windows = pool.draw_windows(window_count)
    assert len({window for window, _ in weighted_windows}) == len(weighted_windows) <= window_count
    for window in (window for window, _ in weighted_windows if window.id == "long"):
        assert all(window.end_s <= example.start_s or example.end_s <= window.start_s for example in examples)
    if window_count >= len(videos):
        assert sum(weight for _, weight in weighted_windows) == pytest.approx(
            sum(len(pool.list_windows(row)) for row in videos)
        )


@given(INTERVALS)
def test_time_split_keeps_overlapping_examples_in_one_fold(labelled_intervals):
    examples = make_examples(labelled_intervals)
    targets, split_ids = split_dominant_recordings(
        Targets(("dog",), tuple(examples), np.full((len(examples), 1), POSITIVE)), 3
    )
    folds = assign_folds(targets, 3, seed=0)
    overlaps = [
        (first, second)
        for first, second in combinations(range(len(examples)), 2)
        if examples[first].start_s < examples[second].end_s and examples[second].start_s < examples[first].end_s
    ]
    assert split_ids == {"long"}
    assert all(folds[first] == folds[second] for first, second in overlaps)
    assert overlaps or len(set(folds)) == 3


def test_time_split_leaves_explicit_group_whole():
    targets = Targets(("dog",), tuple(make_examples([(0, 2), (50, 2), (90, 2)], "group a")), np.ones((3, 1), int))
    assert split_dominant_recordings(targets, 3)[0].examples == targets.examples
