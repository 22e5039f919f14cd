from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from medspark.detectors.windows import make_scoring_windows
from medspark.scoring.occurrences import MIN_OCCURRENCE_RATIO, find_peaks


@given(arrays(float, st.integers(1, 200), elements=st.floats(-9, 9)), st.floats(0, 6))
def test_find_peaks_returns_disjoint_intervals_covering_all_detections(timeline, threshold):
    ratios, starts, ends = find_peaks(timeline, threshold)
    spans = list(zip(starts.astype(int), ends.astype(int), strict=True))
    assert ratios[0] == timeline.max()
    assert list(ratios) == sorted(ratios, reverse=True)
    assert (ratios[1:] >= MIN_OCCURRENCE_RATIO).all()
    assert all(ratio in timeline[start:end] for ratio, (start, end) in zip(ratios, spans, strict=True))
    assert all(first[1] <= second[0] for first, second in pairwise(sorted(spans)))
    padded = np.pad(timeline, 1, constant_values=-np.inf)
    for peak in np.flatnonzero((timeline >= threshold) & (timeline >= padded[:-2]) & (timeline >= padded[2:])):
        assert any(start - 4 <= peak < end + 4 for start, end in spans)


def test_find_peaks_merges_plateau_and_separates_short_events():
    timeline = np.full(3000, -6.0)
    timeline[100:1300] = 7 + np.sin(np.arange(1200))
    timeline[[2000, 2001, 2020]] = 6
    _, starts, ends = find_peaks(timeline, 4.6)
    assert sorted(zip(starts, ends, strict=True)) == [(100, 1300), (2000, 2002), (2020, 2021)]


@given(st.floats(0, 100), st.floats(0.01, 4000), st.sampled_from([0, 5, 7.5, 30, 60]))
def test_scoring_windows_assign_each_segment_to_one_covering_window(start_s, duration_s, window_s):
    windows = make_scoring_windows(start_s, start_s + duration_s, window_s)
    assert len(windows.edges) == len(windows.spans) + 1
    assert (np.diff(windows.edges) > 0).all()
    assert abs(windows.edges[0] / 2 - start_s) <= 0.5
    assert abs(windows.edges[-1] / 2 - start_s - duration_s) <= 0.5
    for (window_start_s, window_end_s), (start_edge, end_edge) in zip(
        windows.spans, pairwise(windows.edges), strict=True
    ):
        assert window_start_s - 0.5 <= start_edge / 2 < end_edge / 2 <= window_end_s + 0.5
        assert not window_s or window_end_s - window_start_s <= 2 * window_s + 1e-6
