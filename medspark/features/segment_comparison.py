"""Check that a file still decodes to the audio that was indexed. `fingerprint` recognises recoded copies."""

import numpy as np

from medspark.core.arrays import Array
from medspark.features.segment_columns import BAND_MEANS

_LEVEL_TOLERANCE_DB = 0.1  # Allows for rounding errors, which vary with the CPU.
_CHUNK_SEGMENTS = 4096


def have_equal_band_levels(stored: Array, decoded: Array) -> bool:
    """Return whether two arrays of segment features, (segments, features), have the same level in every band.

    `stored` is read in slices, because a long recording's array is lazy.
    """
    chunks = (slice(start, start + _CHUNK_SEGMENTS) for start in range(0, len(stored), _CHUNK_SEGMENTS))
    return len(stored) == len(decoded) and all(
        np.allclose(stored[chunk][:, BAND_MEANS], decoded[chunk, BAND_MEANS], atol=_LEVEL_TOLERANCE_DB)
        for chunk in chunks
    )
