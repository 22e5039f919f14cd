"""Find the peaks of a score timeline, and the interval of each."""

import numpy as np

from medspark.core.arrays import Array


def find_peak_intervals(
    timeline: Array, min_score: float, max_drop: float, plateau_score: float, merge_steps: int
) -> Array:
    """Return (peak_count, 3): the score, start index and exclusive end index of each peak, highest first.

    numba can compile this function.

    Args:
        timeline: (step_count,) scores.
        min_score: The minimum score of a peak. The highest peak is always returned.
        max_drop: An interval extends in both directions while the score is within this distance of the peak's.
        plateau_score: It also extends while the score is above this value, so that a long event is one interval.
        merge_steps: A peak inside a higher peak's interval, or within this many steps of it, is suppressed.
    """
    step_count = len(timeline)
    candidates = np.flatnonzero(timeline >= min(min_score, timeline.max()))
    rows, is_covered, peak_count = np.empty((len(candidates), 3)), np.zeros(step_count, np.bool_), 0
    for peak in candidates[np.argsort(-timeline[candidates], kind="mergesort")]:
        if is_covered[peak] or timeline[peak] < max(
            timeline[max(peak - 1, 0)], timeline[min(peak + 1, step_count - 1)]
        ):
            continue
        cutoff = min(timeline[peak] - max_drop, plateau_score)
        start, end = peak, peak + 1
        while start > 0 and timeline[start - 1] > cutoff and not is_covered[start - 1]:
            start -= 1
        while end < step_count and timeline[end] > cutoff and not is_covered[end]:
            end += 1
        rows[peak_count, 0], rows[peak_count, 1], rows[peak_count, 2] = timeline[peak], start, end
        peak_count += 1
        is_covered[max(start - merge_steps, 0) : end + merge_steps] = True
    return rows[:peak_count]
