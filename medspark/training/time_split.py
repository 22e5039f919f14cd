"""Split a recording in time when it holds most of an event's positives, so that they get out-of-fold scores."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from medspark.inputs.labels.targets import POSITIVE, Targets


def split_dominant_recordings(targets: Targets, block_count: int) -> tuple[Targets, set[str]]:
    """Regroup the examples of each such recording into up to `block_count` contiguous blocks of time.

    The blocks have about equal numbers of those positives, and examples that overlap stay in one block. A recording
    whose labels give a `group` or a `fold`, or that has a labelled duplicate, is not split.

    Returns the regrouped targets, and the ids of the recordings that were split.
    """
    examples, is_positive = list(targets.examples), targets.label_matrix == POSITIVE
    row_indices = defaultdict(list)
    for row_index, example in enumerate(examples):
        row_indices[example.group].append(row_index)
    positive_counts, split_ids = is_positive.sum(axis=0), set()
    for group, rows in row_indices.items():
        if len(rows) < 2 or any(examples[row].id != group or examples[row].fold for row in rows):
            continue
        is_dominated = is_positive[rows].sum(axis=0) > np.maximum(positive_counts / 2, 1)
        if not is_dominated.any():
            continue
        split_ids.add(group)
        rows = sorted(rows, key=lambda row: examples[row].start_s)
        counts = Counter({row: int(is_positive[row, is_dominated].any()) for row in rows})
        block_index, covered_until_s, preceding_count = 0, 0.0, 0
        for row in rows:
            example = examples[row]
            if example.start_s >= covered_until_s and counts[row]:
                block_index = preceding_count * block_count // counts.total()
            examples[row] = example._replace(group=f"{group} block {block_index}")
            covered_until_s = max(covered_until_s, example.end_s or np.inf)
            preceding_count += counts[row]
    return replace(targets, examples=tuple(examples)), split_ids
