"""Compute the rows of the moment index from indexed videos, and the sample to which its projection is fitted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa

from medspark.core.arrays import Arrays
from medspark.core.batching import batch_by_size
from medspark.core.hashing import hash_to_uint64, keys_to_uniform, make_row_keys
from medspark.features.context.pooling import INPUT_WIDTH, SampledBlock, iter_sampled_blocks, sample_block_indices
from medspark.features.context.projection import FIT_SAMPLE_DURATION_S, Projection, fit_projection, is_audible
from medspark.features.encoders.spec import ClassHead
from medspark.features.fingerprint import compute_fingerprint
from medspark.features.layout import SEGMENT_S
from medspark.features.moments.classes import encode_classes
from medspark.features.moments.vectors import TAPS, VECTOR_DIM, compute_moment_vectors
from medspark.workspace.index_table import build_has_features_mask, read_videos
from medspark.workspace.moments_table import SCHEMA
from medspark.workspace.table import DataFile, Table

_SAMPLE_DURATION_S = 32_000
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class WindowReader:
    """Reads stored features from the index, and computes moment vectors from them."""

    index: Table
    total_duration_s: float
    """The total audio duration of the collection, which determines the sampled fraction."""
    read_embeddings: Callable[[DataFile, Sequence[str]], Arrays] | None = None
    class_head: ClassHead | None = None

    def sample_blocks(self, file: DataFile) -> list[SampledBlock]:
        """Return the blocks of `file` that belong to a random sample of the collection."""
        rows = self.index.read_columns(file, ["id", "status", "duration_s"])
        fraction = FIT_SAMPLE_DURATION_S / max(self.total_duration_s, 1)
        durations = rows["duration_s"].fill_null(0).to_pylist()
        is_sampled = [
            bool(sample_block_indices(video_id, ceil(duration_s / SEGMENT_S), fraction))
            for video_id, duration_s in zip(rows["id"].to_pylist(), durations, strict=True)
        ]
        row_mask = pa.array(is_sampled & np.asarray(build_has_features_mask(rows)))
        videos = read_videos(self.index, file, ["segments", "frames"], row_mask, self.read_embeddings)
        return [block for video in videos for block in iter_sampled_blocks(video.id, video.arrays, fraction, TAPS)]

    def compute_rows(self, projection: Projection, file: DataFile, row_mask: pa.Array) -> Iterator[pa.Table]:
        """Yield moment index rows for the videos of `file` that `row_mask` selects, except those without embeddings."""
        for rows in batch_by_size(
            self._iter_rows(projection, file, row_mask), lambda row: len(row["vectors"]), _BATCH_BYTES
        ):
            yield pa.Table.from_pylist(rows, SCHEMA)

    def _iter_rows(self, projection: Projection, file: DataFile, row_mask: pa.Array) -> Iterator[dict[str, Any]]:
        metadata = self.index.read_columns(file, ["id", "uri", "revision", "duration_s"]).filter(row_mask)
        metadata_by_id = {row["id"]: row for row in metadata.to_pylist()}
        for video in read_videos(self.index, file, ["segments", "frames"], row_mask, self.read_embeddings):
            vectors, levels = compute_moment_vectors(video.arrays, projection)
            random_values = keys_to_uniform(make_row_keys(hash_to_uint64("moments", video.id), len(vectors)))
            sample = vectors[(random_values * self.total_duration_s < _SAMPLE_DURATION_S) & is_audible(levels)]
            row = {"vectors": vectors.tobytes(), "levels": levels.tobytes(), "sample": sample.tobytes() or None}
            row["fingerprint"] = compute_fingerprint(video.arrays["frames"]).tobytes()
            if self.class_head:
                row["class_peaks"], row["class_timelines"] = encode_classes(self.class_head, video.arrays["embeddings"])
            yield {**metadata_by_id[video.id], **row}


def fit_moment_projection(blocks: Iterable[SampledBlock]) -> Projection | None:
    """Fit the moment index's projection to `blocks`. Return None if the collection has no audible audio."""
    return fit_projection(blocks, INPUT_WIDTH, VECTOR_DIM)
