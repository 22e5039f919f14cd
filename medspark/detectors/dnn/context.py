"""The network's 462 inputs: 49 frames of 14 values, reduced along time by a DCT. They are not stored in the index."""

from functools import cache

import numpy as np
import scipy.fft

from medspark.core.arrays import Array
from medspark.features.segment_columns import compute_mean_level
from medspark.workspace.index_table import VideoFeatures

FRAME_WIDTH = 14
CONTEXT_FRAME_COUNT = 49
DCT_COEFFICIENT_COUNT = 33
INPUT_WIDTH = FRAME_WIDTH * DCT_COEFFICIENT_COUNT

_OFFSETS = np.arange(CONTEXT_FRAME_COUNT) - CONTEXT_FRAME_COUNT // 2


def extract_frame_features(video: VideoFeatures) -> Array:
    """Return (frames, 14): 13 MFCCs, and the log energy relative to the video's mean.

    The first MFCC retains the absolute level.
    """
    frames = video.arrays["frames"]
    energy = frames[:, -1:]
    return np.hstack([frames[:, : FRAME_WIDTH - 1], energy - compute_mean_level(energy)])


def select_centre_frames(is_eligible: Array, centre_count: int) -> Array:
    """Return the frame indices at the centres of `centre_count` equal intervals of the eligible frames.

    There are fewer indices only if the video has fewer frames than `centre_count`.
    """
    eligible_indices, centre_count = np.flatnonzero(is_eligible), min(centre_count, len(is_eligible))
    return eligible_indices[(2 * np.arange(centre_count) + 1) * len(eligible_indices) // (2 * centre_count)]


@cache
def _build_dct_matrix() -> Array:
    return scipy.fft.dct(np.eye(CONTEXT_FRAME_COUNT, dtype=np.float32), norm="ortho")[
        :, :DCT_COEFFICIENT_COUNT
    ].T.copy()


def compute_context_vectors(frames: Array, centres: Array, first_index: Array | int, last_index: Array | int) -> Array:
    """Return (centres, 462): the DCT of the 49 frames around each centre, ordered by coefficient.

    Parameters
    ----------
    frames
        (frames, 14), of one video or of several concatenated videos.
    centres
        Indices into `frames`.
    first_index, last_index
        The first and last frame of each centre's video. They are repeated beyond the video's boundaries.
    """
    frame_indices = np.clip(centres + _OFFSETS[:, None], first_index, last_index)
    reduced = _build_dct_matrix() @ frames[frame_indices].reshape(CONTEXT_FRAME_COUNT, -1)
    return (
        reduced.reshape(DCT_COEFFICIENT_COUNT, len(centres), FRAME_WIDTH)
        .transpose(1, 0, 2)
        .reshape(len(centres), INPUT_WIDTH)
    )
