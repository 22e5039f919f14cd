"""Forecast each event's precision, recall and detection count at its threshold, and report the missing labels."""

from collections import defaultdict
from math import ceil

import numpy as np

from medspark.core.arrays import Array
from medspark.core.measures import Forecast
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE
from medspark.ml.calibration import EventCalibration
from medspark.training.calibrate import LabelledScores, RankingCalibration
from medspark.training.collection_sample import CollectionSample
from medspark.training.dataset import Dataset

_MIN_POSITIVES, _MIN_NEGATIVES = 10, 10
_MIN_F1, _MAX_F1_INTERVAL = 0.5, 0.3


def compute_forecasts(
    dataset: Dataset, labelled: LabelledScores, sample: CollectionSample, ranking: RankingCalibration
) -> list[Forecast | None]:
    """Return a forecast for each event of the ranking, or None for one that was not learned."""
    detections = _estimate_detection_counts(dataset, labelled, sample, ranking)
    label_matrix = dataset.training.label_matrix[~dataset.build_unusable_mask(dataset.training.examples)]
    is_held_out = np.isfinite(ranking.calibrator.compute_ratios(labelled.scores)) & (labelled.label_matrix == POSITIVE)
    return [
        event
        and Forecast(
            precision=event.precision.mean,
            recall=event.recall.mean,
            precision_interval=[event.precision.low, event.precision.high],
            recall_interval=[event.recall.low, event.recall.high],
            detections=round(float(detections[index])),
            advice=_format_advice(event, label_matrix[:, index], has_held_out_positive=is_held_out[:, index].any()),
        )
        for index, event in enumerate(ranking.events)
    ]


def _estimate_detection_counts(
    dataset: Dataset, labelled: LabelledScores, sample: CollectionSample, ranking: RankingCalibration
) -> Array:
    """Return the expected number of detected videos for each event.

    The final fit is assumed to detect the videos that it trained on as positives. Other videos are detected at the
    rate of the sample, or at the out-of-fold rate of the labelled windows if every training video is labelled.
    """
    calibrator, training = ranking.calibrator, dataset.training
    is_positive_by_video: dict[str, Array] = defaultdict(lambda: np.zeros(len(training.events), bool))
    for example, labels in zip(training.examples, training.label_matrix, strict=True):
        is_positive_by_video[example.id] |= labels == POSITIVE
    is_detected_by_video: dict[str, Array] = defaultdict(lambda: np.zeros(len(training.events), bool))
    for video_id, scores in zip(sample.video_ids, calibrator(sample.final_scores), strict=True):
        if video_id not in is_positive_by_video:
            is_detected_by_video[video_id] |= scores >= calibrator.thresholds
    is_detected = list(is_detected_by_video.values()) or calibrator(labelled.scores) >= calibrator.thresholds
    other_count = max(dataset.audio_video_count - len(is_positive_by_video), 0)
    return np.sum(list(is_positive_by_video.values()), axis=0) + other_count * np.mean(is_detected, axis=0)


def _format_advice(event: EventCalibration, labels: Array, *, has_held_out_positive: bool) -> str | None:
    """Return which labels the event needs for reliable detection, or None. `labels` has the shape (examples,)."""
    positive_count, negative_count = (int((labels == label).sum()) for label in (POSITIVE, NEGATIVE))
    # The width of a credible interval falls with the square root of the number of positives.
    required_count = max(_MIN_POSITIVES, positive_count * ((event.f1.high - event.f1.low) / _MAX_F1_INTERVAL) ** 2)
    if not has_held_out_positive:
        reason, required_count = "No positive could be held out to choose the threshold", positive_count + 5
    elif event.f1.mean < _MIN_F1:
        reason, required_count = f"The expected F1 is under {_MIN_F1}", max(required_count, 2 * positive_count)
    elif required_count > positive_count:
        reason = "The labels leave the threshold uncertain"
    else:
        return None
    request = f"about {5 * ceil((required_count - positive_count) / 5)} more positives from other recordings"
    if negative_count < _MIN_NEGATIVES:
        request += f", and about {_MIN_NEGATIVES} negatives among the hits nearest the threshold"
    return f"{reason}: label {request}."
