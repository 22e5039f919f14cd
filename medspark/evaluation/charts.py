"""Convert the report's curves to the points of SVG polylines in a 100 × 100 view box."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from medspark.core.arrays import Array
from medspark.evaluation.metrics import count_positives_by_threshold

_DET_TICK_RATES = (0.001, 0.01, 0.05, 0.2, 0.5, 0.9)
_DET_RATE_RANGE = (0.0005, 0.95)
_TIMELINE_POINT_COUNT = 200
_TIMELINE_LIMIT_NATS = 10


class Chart(NamedTuple):
    title: str
    x: str
    y: str
    ticks: dict[str, float]
    """Maps each tick's label to its position. Both axes have the same ticks."""
    lines: dict[str, str]
    """Maps each ranking's name to its SVG points."""


def _format_points(x: Array, y: Array) -> str:
    """Format coordinates in [0, 1], with y upwards, as SVG points. Consecutive duplicates are dropped."""
    points = np.round(np.column_stack([x, 1 - y]) * 200) / 2
    keep_mask = np.append(True, np.diff(points, axis=0).any(axis=1))
    return " ".join(f"{svg_x:g},{svg_y:g}" for svg_x, svg_y in points[keep_mask])


def _scale_det_axis(rates: Array) -> Array:
    """Map error rates to positions in [0, 1] on the normal deviate scale."""
    low, high = ndtri(_DET_RATE_RANGE)
    return (ndtri(np.clip(rates, *_DET_RATE_RANGE)) - low) / (high - low)


def build_charts(is_positive: Array, scores: dict[str, Array]) -> list[Chart]:
    """Return one event's precision-recall and DET charts, with one line for each ranking in `scores`."""
    precision_lines, det_lines = {}, {}
    for name, values in scores.items():
        true_positives, false_positives = count_positives_by_threshold(is_positive, values)
        recall = np.append(0, true_positives / true_positives[-1])
        precision_lines[name] = _format_points(
            recall.repeat(2)[1:-1], (true_positives / (true_positives + false_positives)).repeat(2)
        )
        det_lines[name] = _format_points(
            _scale_det_axis(np.append(0, false_positives / false_positives[-1])), _scale_det_axis(1 - recall)
        )
    linear_ticks = {f"{fraction:g}": 100 * fraction for fraction in (0, 0.25, 0.5, 0.75, 1)}
    det_ticks = {f"{100 * rate:g}": round(100 * float(_scale_det_axis(np.array(rate))), 1) for rate in _DET_TICK_RATES}
    return [
        Chart(
            title="Precision and recall",
            x="recall: the share found",
            y="precision: the share right",
            ticks=linear_ticks,
            lines=precision_lines,
        ),
        Chart(title="DET", x="false alarms, %", y="misses, %", ticks=det_ticks, lines=det_lines),
    ]


def format_timeline_points(log_odds: Array) -> str:
    """Return the SVG outline of `log_odds` (segments,), with 0 at half height. It is downsampled by max pooling."""
    start_indices = np.unique(np.arange(_TIMELINE_POINT_COUNT) * len(log_odds) // _TIMELINE_POINT_COUNT)
    heights = np.clip(
        np.maximum.reduceat(np.nan_to_num(log_odds, nan=-1e3), start_indices) / (2 * _TIMELINE_LIMIT_NATS) + 0.5,
        0.02,
        1,
    )
    return _format_points(
        np.append(start_indices, len(log_odds)).repeat(2) / len(log_odds), np.pad(heights.repeat(2), 1)
    )
