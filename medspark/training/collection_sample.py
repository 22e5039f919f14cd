"""Score a sample of the collection's unlabelled audio. Calibration estimates each event's prevalence from it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from medspark.core.arrays import Array, Arrays
from medspark.training.cross_fit import CrossFit
from medspark.training.dataset import Dataset, assign_unlabelled_folds
from medspark.training.out_of_fold import encode_interval
from medspark.training.reader import FeatureReader
from medspark.workspace.index_table import VideoFeatures


@dataclass(frozen=True, kw_only=True)
class CollectionSample:
    video_ids: list[str]
    """The video of each window."""
    weights: Array
    """(windows,): the number of the collection's unlabelled windows that each one represents."""
    final_scores: Arrays
    """By detector, the raw scores (windows, events) from the final fit. NaN where a window cannot be scored."""
    fold_scores: Arrays
    """The same from the fit that excluded the window's fold."""


def score_collection_sample(
    reader: FeatureReader, dataset: Dataset, fits: Mapping[str, CrossFit], seed: int
) -> CollectionSample:
    """Draw up to `dataset.sample_size` unlabelled windows, and score each with every detector on the executors."""
    weighted_windows = dataset.unlabelled.draw_windows(dataset.sample_size)
    windows = [window for window, _ in weighted_windows]
    scores = np.full((len(windows), len(fits), 2, len(dataset.training.events)), np.nan, np.float32)
    if windows:
        folds = [max(fold, 0) for fold in assign_unlabelled_folds(windows, dataset.training, dataset.folds, seed)]
        detectors = [(fit.fitted, {fold: fit.load_fold_detector(fold) for fold in set(folds)}) for fit in fits.values()]
        window_indices = defaultdict(list)
        for index, window in enumerate(windows):
            window_indices[window.id].append(index)

        def score_window(video: VideoFeatures, index: int) -> list[list[Array]]:
            window, rows = windows[index], []
            for final_fit, fits_by_fold in detectors:
                encoded = encode_interval(final_fit.detector, final_fit.front_end, video, window.start_s, window.end_s)
                rows.append(
                    [fitted.score_encoded(encoded).scores for fitted in (final_fit, fits_by_fold[folds[index]])]
                )
            return rows

        def score_block(videos: Iterable[VideoFeatures]) -> dict[int, Array]:
            return {i: np.array(score_window(video, i)) for video in videos for i in window_indices[video.id]}

        columns = sorted({column for final_fit, _ in detectors for column in final_fit.detector.columns})
        videos = reader.load_videos(columns, [dataset.videos[video_id] for video_id in window_indices])
        for block in videos.map(score_block).collect():
            for index, window_scores in block.items():
                scores[index] = window_scores
    return CollectionSample(
        video_ids=[window.id for window in windows],
        weights=np.array([weight for _, weight in weighted_windows]),
        final_scores={name: scores[:, index, 0] for index, name in enumerate(fits)},
        fold_scores={name: scores[:, index, 1] for index, name in enumerate(fits)},
    )
