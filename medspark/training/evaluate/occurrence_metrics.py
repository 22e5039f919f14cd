"""Compute occurrence metrics for test labels that have times."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np

from medspark.core.arrays import Array
from medspark.core.measures import OccurrenceMeasures
from medspark.evaluation.aggregate import TestSet, compute_mean_ignoring_none
from medspark.evaluation.occurrences import Hit, measure_occurrences
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE
from medspark.scoring.fused_model import FusedModel, Occurrences
from medspark.training.dataset import Dataset
from medspark.training.reader import FeatureReader
from medspark.training.windowing import get_example_end
from medspark.workspace.index_table import VideoFeatures


def evaluate_occurrences(
    reader: FeatureReader, dataset: Dataset, test_set: TestSet, models: Mapping[int, FusedModel], is_learned: Array
) -> OccurrenceMeasures:
    """Score each whole test video with its fold's model, and measure the default ranking's occurrences.

    A video's timed labels are assumed to be exhaustive. For each event, videos that are positive without times are
    excluded.

    Args:
        models: The model for each fold of `test_set`.
        is_learned: Boolean (events,). Only these events are measured.
    """
    examples, label_matrix = test_set.targets.examples, test_set.targets.label_matrix
    folds = {example.id: int(fold) for example, fold in zip(examples, test_set.folds, strict=True)}
    durations_s = {video_id: dataset.videos[video_id]["duration_s"] or 0 for video_id in folds}
    videos = reader.load_videos(next(iter(models.values())).columns, (dataset.videos[video_id] for video_id in folds))
    blocks = videos.map(partial(_find_occurrences, models, folds, durations_s)).collect()
    occurrences = {video_id: by_event for block in blocks for video_id, by_event in block.items()}

    is_timed, events = np.array([example.marks_occurrence for example in examples]), {}
    for event_index in np.flatnonzero(is_learned & (label_matrix[is_timed] == POSITIVE).any(axis=0)):
        untimed_ids = {
            examples[row].id for row in np.flatnonzero(~is_timed & (label_matrix[:, event_index] != NEGATIVE))
        }
        labelled_spans = defaultdict(list)
        for example in test_set.targets.select_examples(is_timed & (label_matrix[:, event_index] == POSITIVE)).examples:
            labelled_spans[example.id].append((example.start_s, get_example_end(example, dataset.videos)))
        searched_ids = (set(folds) - untimed_ids).union(labelled_spans)
        hits = (
            Hit(
                score,
                video_id,
                start_s,
                end_s,
                detected=score >= models[folds[video_id]].default_calibrator.thresholds[event_index],
            )
            for video_id in searched_ids.intersection(occurrences)
            for score, start_s, end_s in np.column_stack(occurrences[video_id][event_index]).tolist()
        )
        hours = sum(durations_s[video_id] for video_id in searched_ids) / 3600
        events[test_set.targets.events[event_index]] = measure_occurrences(hits, labelled_spans, hours)
    return {
        "map": compute_mean_ignoring_none(row["ap"] for row in events.values()),
        "precision": compute_mean_ignoring_none(row["precision"] for row in events.values()),
        "recall": compute_mean_ignoring_none(row["recall"] for row in events.values()),
        "f1": compute_mean_ignoring_none(row["f1"] for row in events.values()),
        "median_iou": compute_mean_ignoring_none(row["median_iou"] for row in events.values()),
        "false_alarms_per_hour": compute_mean_ignoring_none(row["false_alarms_per_hour"] for row in events.values()),
        "events": events,
    }


def _find_occurrences(
    models: Mapping[int, FusedModel],
    folds: Mapping[str, int],
    durations_s: Mapping[str, float],
    videos: Iterable[VideoFeatures],
) -> dict[str, list[Occurrences]]:
    return {video.id: models[folds[video.id]](video, durations_s[video.id]).occurrences for video in videos}
