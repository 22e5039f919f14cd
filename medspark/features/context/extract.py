"""Compute the networks' context features from the index, for any range of a video's segments."""

from medspark.core.arrays import Array
from medspark.features.context.layout import stack_groups
from medspark.features.context.modulation import compute_modulation_features
from medspark.features.context.spectral import CONTEXT_RADIUS, compute_spectral_features
from medspark.features.layout import SEGMENT_FRAMES


def compute_context_features(segments: Array, frames: Array, start_index: int, stop_index: int) -> Array:
    """Return (segment_count, 440) for the segments in [start_index, stop_index), in the order of `GROUP_WIDTHS`.

    `segments` (n, 291) and `frames` (m, 21) are the whole video's. Only the range is read, with enough context that the
    result does not depend on its boundaries.
    """
    # Modulation features average groups of 4 frames, which align with the video's only at an even segment index.
    start, end = max(start_index - CONTEXT_RADIUS - 1, 0) // 2 * 2, stop_index + CONTEXT_RADIUS
    padded_segments = segments[start:end]
    rows = stack_groups(
        compute_spectral_features(padded_segments)
        | compute_modulation_features(frames[start * SEGMENT_FRAMES : end * SEGMENT_FRAMES], len(padded_segments))
    )
    return rows[start_index - start : stop_index - start]
