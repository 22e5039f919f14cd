"""Encode a class head's 521 scores per segment for storage, as log-odds in steps of 0.1, one byte each."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from medspark.core.arrays import Array
from medspark.features.encoders.spec import Classifier

CLASS_COUNT = 521

_STEPS_PER_NAT, _ZERO_POINT = 10, 160
_MIN_STORED_VALUE = _ZERO_POINT - 5 * _STEPS_PER_NAT
_SEGMENT_BATCH_SIZE = 2000
_HEADER_BYTES = 8


class StoredClasses(NamedTuple):
    peaks: bytes
    """The maximum value of each class."""
    timelines: bytes
    """The byte count of the uint8 (class_count, segment_count) array, followed by its zstd-compressed bytes."""


def encode_classes(classifier: Classifier, embeddings: Array) -> StoredClasses:
    """Return the quantised log-odds for `embeddings` (segment_count, width), from `convert_for_detectors`.

    Log-odds below -5 are dropped, except for each class's maximum. This reduces the size to about a tenth.
    """
    quantised = np.empty((CLASS_COUNT, len(embeddings)), np.uint8)
    for start_index in range(0, len(embeddings), _SEGMENT_BATCH_SIZE):
        batch = slice(start_index, start_index + _SEGMENT_BATCH_SIZE)
        log_odds = classifier.compute_log_odds(embeddings[batch])
        quantised[:, batch] = (log_odds * _STEPS_PER_NAT + _ZERO_POINT).round().clip(1, 255)
    peak_indices = np.arange(CLASS_COUNT), quantised.argmax(axis=1)
    peaks = quantised[peak_indices]
    quantised *= quantised >= _MIN_STORED_VALUE
    quantised[peak_indices] = peaks
    packed = quantised.size.to_bytes(_HEADER_BYTES, "little") + pa.compress(quantised.ravel(), "zstd", asbytes=True)
    return StoredClasses(peaks=peaks.tobytes(), timelines=packed)


def decode_class_timelines(timelines: bytes, class_indices: list[int]) -> Array:
    """Return the log-odds (len(class_indices), segment_count) in a `StoredClasses.timelines` value."""
    byte_count = int.from_bytes(timelines[:_HEADER_BYTES], "little")
    quantised = np.frombuffer(pa.decompress(timelines[_HEADER_BYTES:], byte_count, "zstd"), np.uint8)
    return dequantise_log_odds(quantised.reshape(CLASS_COUNT, -1)[class_indices])


def dequantise_log_odds(quantised: Array) -> Array:
    return (quantised.astype(float) - _ZERO_POINT) / _STEPS_PER_NAT
