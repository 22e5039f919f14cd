"""The named column groups of the 440 context features of a segment. Saved models depend on their order."""

from collections.abc import Mapping

import numpy as np

from medspark.core.arrays import Array

GROUP_WIDTHS = {
    # From spectral.py. The local level is the mean power of the 20 seconds around the segment.
    "loudness": 1,  # dB relative to the local level
    "band_levels": 20,  # dB relative to the local level
    "band_variances": 20,
    "timbre": 12,  # the spectrum's shape, and the pitch
    "cepstrum": 12,  # MFCCs 1 to 12
    "cepstral_variances": 3 * 13,  # of 13 MFCCs and their two differences
    "ripple": 15,  # spectral peak strength and peak persistence
    "fine_structure": 6 * 5 + 8,  # 6 measures of the peaks in 5 bands, and 8 spacings of a comb
    "against_local_mean": 20,  # dB relative to each band's mean over 20 seconds
    "against_local_range": 2 * 10,  # dB relative to each band's minimum and maximum over 10 seconds
    "against_neighbours": 2 * 10,  # each band relative to the previous and the next segment
    # From modulation.py. The envelopes are those of 10 or 4 bands, and the broadband envelope.
    "band_modulations": 6 * 11,  # rates × envelopes
    "cepstral_modulations": 6 * 5,  # rates × groups of MFCCs
    "slow_modulations": 4 * 5,  # rates × envelopes
    "envelope_shapes": 7 * 11,  # statistics × envelopes
    "beats": 5 * 6,  # envelopes × ranges of lags
}

INDEX_WIDTH = sum(GROUP_WIDTHS.values())
"""The number of features that are computed from the index. Embedding columns, if any, follow them."""


def get_column_slice(first_group: str, last_group: str) -> slice:
    """Return the columns from the start of `first_group` to the end of `last_group`."""
    end_offsets = dict(zip(GROUP_WIDTHS, np.cumsum(list(GROUP_WIDTHS.values())).tolist(), strict=True))
    return slice(end_offsets[first_group] - GROUP_WIDTHS[first_group], end_offsets[last_group])


LEVEL_COLUMNS = get_column_slice("loudness", "band_levels")
"""The columns that are in dB relative to the local level."""
LOCAL_CONTRAST_COLUMNS = get_column_slice("against_local_mean", "against_local_range")
"""The columns that compare each band with its statistics over the surrounding seconds."""


def stack_groups(groups: Mapping[str, Array]) -> Array:
    """Return (segment_count, 440): the arrays in `groups`, each flattened after its first axis, concatenated."""
    return np.hstack([groups[name].reshape(len(groups[name]), width) for name, width in GROUP_WIDTHS.items()])
