"""Measure predicted occurrences against labelled ones.

A hit is correct if its midpoint is within `COLLAR_S` of a labelled occurrence, and it is matched to the nearest one. A
hit on an occurrence that a higher-scoring hit has matched is a duplicate, and counts as neither correct nor false.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from medspark.core.measures import EventOccurrenceMeasures

COLLAR_S = 1.0

Span = tuple[float, float]


class Hit(NamedTuple):
    score: float
    video_id: str
    start_s: float
    end_s: float
    detected: bool


def measure_occurrences(
    hits: Iterable[Hit], labelled: Mapping[str, Sequence[Span]], hours: float
) -> EventOccurrenceMeasures:
    """Return one event's occurrence metrics. `ap` ranks all hits, and the other metrics count only detected hits.

    Args:
        labelled: The labelled spans in seconds, by video id.
        hours: The duration of the audio that was searched.
    """
    spans_by_video = {video_id: _merge_spans(spans) for video_id, spans in labelled.items()}
    labelled_count = sum(map(len, spans_by_video.values()))
    matched, precisions, ious, unmatched_count, false_alarm_count = set(), [], [], 0, 0
    for hit in sorted(hits, reverse=True):
        span = _find_nearest_span(spans_by_video.get(hit.video_id, ()), (hit.start_s + hit.end_s) / 2)
        if span is None:
            unmatched_count, false_alarm_count = unmatched_count + 1, false_alarm_count + hit.detected
        elif (hit.video_id, span) not in matched:
            matched.add((hit.video_id, span))
            precisions.append(len(matched) / (len(matched) + unmatched_count))
            if hit.detected:
                intersection_s = max(min(hit.end_s, span[1]) - max(hit.start_s, span[0]), 0)
                ious.append(intersection_s / (max(hit.end_s, span[1]) - min(hit.start_s, span[0])))
    true_positive_count = len(ious)
    return {
        "labelled": labelled_count,
        "ap": sum(precisions) / labelled_count,
        "precision": true_positive_count / (true_positive_count + false_alarm_count)
        if true_positive_count + false_alarm_count
        else None,
        "recall": true_positive_count / labelled_count,
        "f1": 2 * true_positive_count / (true_positive_count + false_alarm_count + labelled_count),
        "median_iou": float(np.median(ious)) if ious else None,
        "false_alarms_per_hour": false_alarm_count / hours if hours else None,
    }


def _find_nearest_span(spans: Sequence[Span], time_s: float) -> Span | None:
    """Return the span that is nearest to `time_s`, or None if none is within `COLLAR_S`."""
    distance_s, span = min(((max(span[0] - time_s, time_s - span[1]), span) for span in spans), default=(np.inf, None))
    return span if distance_s <= COLLAR_S else None


def _merge_spans(spans: Sequence[Span]) -> list[Span]:
    """Return the spans in ascending order, with overlapping ones merged."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
