"""The context features of a whole video, and the normaliser step that the detectors which read them share."""

import numpy as np

from medspark.core.arrays import Array
from medspark.detectors.normaliser import make_normaliser_step
from medspark.features.context.extract import compute_context_features
from medspark.workspace.index_table import VideoFeatures

_CHUNK_SEGMENT_COUNT = 1000


def extract_context_inputs(video: VideoFeatures) -> Array:
    """Return (segments, 440 + embedding width): the context features, followed by the embeddings if there are any."""
    segments, frames = video.arrays["segments"], video.arrays["frames"]
    starts = range(0, len(segments), _CHUNK_SEGMENT_COUNT)
    rows = np.vstack(
        [compute_context_features(segments, frames, start, start + _CHUNK_SEGMENT_COUNT) for start in starts]
    )
    return np.hstack([rows, video.arrays["embeddings"]]) if "embeddings" in video.arrays else rows


CONTEXT_NORMALISER = make_normaliser_step(
    "spectra and texture",
    extract_context_inputs,
    progress_description="Computing the mean and variance of the spectra and textures",
)
