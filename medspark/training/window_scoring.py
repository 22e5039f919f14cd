"""Score examples window by window, as `score` does."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from medspark.core.arrays import Array
from medspark.detectors.fitted import FittedDetector
from medspark.detectors.windows import make_scoring_windows
from medspark.inputs.labels.targets import Example
from medspark.training.dataset import Dataset
from medspark.training.reader import FeatureReader
from medspark.training.windowing import get_example_end
from medspark.workspace.index_table import VideoFeatures


def score_example_windows(
    reader: FeatureReader,
    dataset: Dataset,
    examples: Sequence[Example],
    fits: Mapping[int, FittedDetector],
    folds: Array,
) -> list[Array]:
    """Return each example's raw scores (windows, events) from `fits[folds[i]]`, where i is its index.

    The scores are NaN if the example's fold is not in `fits`, or if its video has no audio.
    """
    windows = [
        make_scoring_windows(example.start_s, get_example_end(example, dataset.videos), dataset.window_s)
        for example in examples
    ]
    scores = [np.full((len(spans.spans), len(dataset.labelled.events)), np.nan, np.float32) for spans in windows]
    example_indices_by_id = defaultdict(list)
    for example_index in np.flatnonzero(np.isin(folds, list(fits))).tolist():
        example_indices_by_id[examples[example_index].id].append(example_index)

    def score_block(block: Iterable[VideoFeatures]) -> dict[int, Array]:
        return {
            index: fits[folds[index]].score_windows(video, windows[index]).scores
            for video in block
            for index in example_indices_by_id[video.id]
        }

    if example_indices_by_id:
        columns = next(iter(fits.values())).detector.columns
        for block in (
            reader.load_videos(columns, (dataset.videos[video_id] for video_id in example_indices_by_id))
            .map(score_block)
            .collect()
        ):
            for example_index, window_scores in block.items():
                scores[example_index] = window_scores
    return scores
