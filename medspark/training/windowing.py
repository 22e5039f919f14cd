"""Sample training windows from long recordings, so that the cost of training does not grow with their duration."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np

from medspark.core.arrays import Array
from medspark.core.hashing import hash_to_uint64
from medspark.detectors.windows import is_long
from medspark.features.layout import SEGMENT_S
from medspark.inputs.labels.matching import Row
from medspark.inputs.labels.targets import POSITIVE, Example, Targets

_WINDOW_RANGE_S = (5, 60)
_MIN_NEGATIVE_BUDGET, _MIN_WINDOWS_PER_EXAMPLE = 200, 4
_GAP_MARGIN_S, _MIN_GAP_S = 1, 2


def get_example_end(example: Example, videos: Mapping[str, Row]) -> float:
    """Return the example's end time in seconds, clamped to its video's duration. It is 0 without audio."""
    duration_s = videos[example.id]["duration_s"] or 0.0
    return float(min(example.end_s or duration_s, duration_s))


def get_example_duration(example: Example, videos: Mapping[str, Row]) -> float:
    return get_example_end(example, videos) - example.start_s


def build_long_example_mask(examples: Sequence[Example], videos: Mapping[str, Row], window_s: float) -> Array:
    """Return a mask of the `examples` that are long enough to be scored in windows of `window_s`."""
    return np.array([is_long(get_example_duration(example, videos), window_s) for example in examples], bool)


def choose_window(training: Targets, videos: Mapping[str, Row]) -> float:
    """Return the window length in seconds: the upper quartile of the positives' durations, clipped to 5 to 60 s."""
    positives = training.select_examples((training.label_matrix == POSITIVE).any(axis=1)).examples
    durations_s = [get_example_duration(example, videos) for example in positives] or [0]
    return ceil(np.clip(np.quantile(durations_s, 0.75), *_WINDOW_RANGE_S) / SEGMENT_S) * SEGMENT_S


def split_long_negatives(training: Targets, videos: Mapping[str, Row], window_s: float) -> tuple[Targets, Array]:
    """Return the examples to fit on, and for each the index of the training example that it came from.

    A long example without an event is replaced by evenly spaced windows of `window_s`. One with an event is not split,
    since the event could be anywhere in it.
    """
    is_split = build_long_example_mask(training.examples, videos, window_s) & ~(training.label_matrix == POSITIVE).any(
        axis=1
    )
    durations_s = np.array([get_example_duration(example, videos) for example in training.examples])
    windows_per_s = _compute_negative_budget(training) / max(durations_s[is_split].sum(), 1)
    windows, source_indices = [], []
    for example_index, (example, duration_s) in enumerate(zip(training.examples, durations_s.tolist(), strict=True)):
        window_count = (
            min(max(round(duration_s * windows_per_s), _MIN_WINDOWS_PER_EXAMPLE), int(duration_s / window_s))
            if is_split[example_index]
            else 0
        )
        starts_s = example.start_s + np.linspace(0, duration_s - window_s, window_count) // SEGMENT_S * SEGMENT_S
        windows += [example._replace(start_s=start_s, end_s=start_s + window_s) for start_s in starts_s.tolist()] or [
            example
        ]
        source_indices += [example_index] * max(window_count, 1)
    return Targets(training.events, tuple(windows), training.label_matrix[source_indices]), np.array(
        source_indices, int
    )


def sample_gap_negatives(training: Targets, videos: Mapping[str, Row], window_s: float, seed: int) -> list[Example]:
    """Return a seeded sample of the gaps around timed positive labels, each at most two windows long.

    The gaps are not labelled as negative and may contain an unlabelled occurrence, so they are only pseudo-negatives.
    """
    examples_by_id = defaultdict(list)
    for example in training.examples:
        examples_by_id[example.id].append(example)
    has_event = (training.label_matrix == POSITIVE).any(axis=1)
    max_window_s, windows = 2 * (window_s or _WINDOW_RANGE_S[0]), []
    for timed_example in {
        example.id: example for example in training.select_examples(has_event).examples if example.marks_occurrence
    }.values():
        spans = sorted(
            (example.start_s, get_example_end(example, videos)) for example in examples_by_id[timed_example.id]
        )
        gap_start_s = 0.0
        for start_s, end_s in [*spans, ((videos[timed_example.id]["duration_s"] or 0) + _GAP_MARGIN_S, 0)]:
            duration_s = start_s - _GAP_MARGIN_S - gap_start_s
            if duration_s >= _MIN_GAP_S:
                edges = (
                    np.linspace(gap_start_s, gap_start_s + duration_s, ceil(duration_s / max_window_s) + 1)
                    .round(2)
                    .tolist()
                )
                windows += [
                    timed_example._replace(start_s=edges[index], end_s=edges[index + 1])
                    for index in range(len(edges) - 1)
                ]
            gap_start_s = max(gap_start_s, end_s + _GAP_MARGIN_S)
    return sorted(windows, key=lambda window: hash_to_uint64(seed, "between", window.key))[
        : _compute_negative_budget(training)
    ]


def _compute_negative_budget(training: Targets) -> int:
    """Return the number of negative windows to sample: the positive example count, or at least a fixed minimum."""
    return max(_MIN_NEGATIVE_BUDGET, int((training.label_matrix == POSITIVE).any(axis=1).sum()))
