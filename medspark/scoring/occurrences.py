"""Find a trained event's occurrences in its timeline of log-likelihood ratios."""

from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.core.jit import compile_kernel
from medspark.core.peaks import find_peak_intervals

MIN_OCCURRENCE_RATIO = np.log(0.1)
"""The minimum log-likelihood ratio of a listed occurrence. It equals a score of about a tenth of the prior."""

_MAX_PEAK_DROP_NATS, _THRESHOLD_MARGIN_NATS = 2.0, 0.5
_MERGE_DISTANCE_SEGMENTS = 4

_find_peak_intervals = compile_kernel()(find_peak_intervals)


class Peaks(NamedTuple):
    """One event's occurrences in one video, by descending peak height."""

    ratios: Array
    """The log-likelihood ratio at each peak."""
    starts: Array
    ends: Array
    """With `starts`, segment indices. The end is exclusive."""


def find_peaks(timeline: Array, threshold: float) -> Peaks:
    """Return the highest peak of `timeline` (segments,), and every other peak that reaches `MIN_OCCURRENCE_RATIO`."""
    timeline = np.ascontiguousarray(timeline, np.float64)
    rows = _find_peak_intervals(
        timeline,
        MIN_OCCURRENCE_RATIO,
        _MAX_PEAK_DROP_NATS,
        threshold - _THRESHOLD_MARGIN_NATS,
        _MERGE_DISTANCE_SEGMENTS,
    )
    return Peaks(ratios=rows[:, 0], starts=rows[:, 1], ends=rows[:, 2])
