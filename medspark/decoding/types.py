"""The features that are extracted from one decoded file."""

from typing import NamedTuple

from medspark.core.arrays import Array
from medspark.features.layout import Features


class ExtractedFeatures(NamedTuple):
    features: Features
    embeddings: Array | None = None
    """In the storage format of the encoder's table. None if there is no encoder, or if it failed."""
    encoder_failure: str | None = None
