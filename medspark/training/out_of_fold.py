"""Fit a detector once without each fold, for out-of-fold scores, and once on all examples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.detectors.fitted import FittedDetector, encode_segments
from medspark.detectors.protocol import Corpus, Detector, pack_examples, unpack_examples
from medspark.detectors.windows import make_scoring_windows, subsample_long_video
from medspark.inputs.labels.targets import IGNORED, POSITIVE, Example, Targets
from medspark.ml.partitioned_dataset import PartitionedDataset
from medspark.workspace.index_table import VideoFeatures

_MIN_SUSPECTED_FRACTION, _MAX_SUSPECTED_FRACTION = 0.15, 0.5  # Of the pseudo-negatives, per event.


class OutOfFold(NamedTuple):
    final: FittedDetector
    scores: Array
    """(examples, events): each example's raw scores from the fit that excluded its fold."""
    fold_fits: list[FittedDetector]


def encode_examples(
    detector: Detector, front_end: Arrays, videos: Corpus, examples: Sequence[Example]
) -> PartitionedDataset[Arrays]:
    """Return blocks of the encoded `examples` that occur in `videos`, keyed by their index in `examples`."""
    spans = defaultdict(list)
    for example_index, example in enumerate(examples):
        spans[example.id].append((example_index, example.start_s, example.end_s))

    def encode_block(block: Iterable[VideoFeatures]) -> Iterator[tuple[int, Array]]:
        for video in block:
            for example_index, start_s, end_s in spans[video.id]:
                yield example_index, encode_interval(detector, front_end, video, start_s, end_s)

    return videos.map(lambda block: pack_examples(encode_block(block)))


def encode_interval(
    detector: Detector, front_end: Arrays, video: VideoFeatures, start_s: float, end_s: float | None
) -> Array:
    """Return the detector's training representation of an interval of `video`. An `end_s` of None means its end."""
    if not detector.scores_segments:
        return detector.encode(front_end, subsample_long_video(video, start_s, end_s))
    start_segment, end_segment = make_scoring_windows(start_s, min(end_s or np.inf, video.duration_s), 0).edges.tolist()
    # float16 halves the memory that the encoded examples take during training.
    return encode_segments(detector, front_end, video, start_segment, end_segment, np.float16)


def score_examples(
    examples: PartitionedDataset[Arrays], fits: Sequence[FittedDetector], fit_indices: Array, event_count: int
) -> Array:
    """Return raw scores (examples, events), where example i is scored by `fits[fit_indices[i]]`.

    A row is NaN if its fit index is negative, or if the example is not in the blocks.
    """

    def score_block(block: Arrays) -> dict[int, Array]:
        selected = (
            (example_index, rows) for example_index, rows in unpack_examples(block) if fit_indices[example_index] >= 0
        )
        return {
            example_index: fits[fit_indices[example_index]].score_encoded(rows).scores
            for example_index, rows in selected
        }

    scores = np.full((len(fit_indices), event_count), np.nan, np.float32)
    for block in examples.map(score_block).collect():
        for example_index, row in block.items():
            scores[example_index] = row
    return scores


def fit_out_of_fold(
    detector: Detector,
    front_end: Arrays,
    examples: PartitionedDataset[Arrays],
    targets: Targets,
    folds: Array,
    pseudo_negative_count: int = 0,
    is_unscored: Array | bool = False,
) -> OutOfFold:
    """Fit the detector without each fold and on all folds, and return the fits with the out-of-fold scores.

    Args:
        examples: The output of `encode_examples` for `targets.examples`.
        folds: The fold of each example.
        pseudo_negative_count: The number of examples at the end of `targets` that are pseudo-negatives.
        is_unscored: A mask of the examples that get NaN scores.
    """
    event_indices = np.arange(len(targets.events))

    def fit_detectors(*training_sets: Targets) -> list[FittedDetector]:
        trainable = [training_set.select_trainable_events() for training_set in training_sets]
        nonempty_sets = [training_set for trainable_events, training_set in trainable if len(trainable_events)]
        models = iter(detector.fit(examples, nonempty_sets) if nonempty_sets else ())
        return [
            FittedDetector(
                detector=detector,
                front_end=front_end,
                model=next(models) if len(trainable_events) else {},
                learned_mask=np.isin(event_indices, trainable_events),
            )
            for trainable_events, _ in trainable
        ]

    fold_targets = [targets.mask_examples(folds == fold) for fold in range(folds.max() + 1)]
    # With pseudo-negatives, the final fit must wait for the out-of-fold scores.
    fits = fit_detectors(*fold_targets) if pseudo_negative_count else fit_detectors(*fold_targets, targets)
    scores = score_examples(examples, fits[: len(fold_targets)], np.where(is_unscored, -1, folds), len(event_indices))
    final = (
        fit_detectors(_mask_suspected_positives(targets, scores, pseudo_negative_count))[0]
        if pseudo_negative_count
        else fits.pop()
    )
    return OutOfFold(final=final, scores=scores, fold_fits=fits)


def _mask_suspected_positives(targets: Targets, scores: Array, pseudo_negative_count: int) -> Targets:
    """Mark high-scoring pseudo-negatives as ignored: they may be positives, which the final fit would rank last."""
    label_matrix = targets.label_matrix.copy()
    for event_labels, event_scores in zip(label_matrix.T, scores.T, strict=True):
        positives, unlabelled = event_scores[event_labels == POSITIVE], event_scores[-pseudo_negative_count:]
        if np.isfinite(unlabelled).any():
            low, high = np.nanquantile(unlabelled, [1 - _MAX_SUSPECTED_FRACTION, 1 - _MIN_SUSPECTED_FRACTION])
            positive_median = np.nanmedian(positives) if np.isfinite(positives).any() else high
            event_labels[-pseudo_negative_count:][unlabelled > np.clip(positive_median, low, high)] = IGNORED
    return replace(targets, label_matrix=label_matrix)
