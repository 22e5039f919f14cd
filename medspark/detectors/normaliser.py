"""The first step of every front end: the corpus's mean and standard deviation."""

from collections.abc import Callable

from medspark.core.arrays import Array, Arrays
from medspark.detectors.protocol import Corpus, PretrainingStep
from medspark.ml.sampling import compute_mean_and_std
from medspark.workspace.index_table import VideoFeatures

NORMALISER = "normaliser"


def make_normaliser_step(
    feature_name: str, extract_rows: Callable[[VideoFeatures], Array], *, progress_description: str
) -> PretrainingStep:
    """Return a step that computes the column statistics of `extract_rows(video)` over the corpus.

    `feature_name` is part of the stored result's key, so detectors that use the same name share the result.
    """

    def fit(corpus: Corpus, front_end: Arrays) -> Arrays:
        return compute_mean_and_std(corpus.map(lambda videos: map(extract_rows, videos)))

    return PretrainingStep(name=NORMALISER, settings=feature_name, fit=fit, progress_description=progress_description)


def get_segments(video: VideoFeatures) -> Array:
    return video.arrays["segments"]
