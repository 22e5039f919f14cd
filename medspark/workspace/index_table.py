"""The schema of the index table, and reading the videos' features from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from medspark.core.arrays import Array, Arrays
from medspark.features.layout import FRAME_WIDTH, ROWS_PER_S, SEGMENT_WIDTH, slice_arrays_by_time
from medspark.workspace import sidecar_files
from medspark.workspace.arrow_arrays import FLOAT_LIST_TYPE, convert_arrow_to_numpy
from medspark.workspace.table import DataFile, Table

STATUSES = ("ok", "partial", "silent", "no_audio", "failed")
STATUSES_WITH_FEATURES = ("ok", "partial")

DECODER_SUFFIX = " decoder=3"
"""The suffix of a row's revision, so that decoding a file again invalidates its scores. Decoder 1 wrote none."""

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "uri": pa.string(),
        "revision": pa.string(),
        "source": pa.string(),
        "indexed_at": pa.timestamp("us", "UTC"),
        "status": pa.string(),
        "reason": pa.string(),
        "may_pass": pa.bool_(),
        "attempts": pa.int32(),
        "duration_s": pa.float64(),
        "music_ratio": pa.float64(),
        "summary": pa.binary(),
        "segments": FLOAT_LIST_TYPE,
        "frames": FLOAT_LIST_TYPE,
        sidecar_files.COLUMN: pa.string(),
    }
)
_WIDTHS = {"segments": SEGMENT_WIDTH, "frames": FRAME_WIDTH}


@dataclass(frozen=True)
class VideoFeatures:
    """A detector's input: the requested subset of a video's `segments`, `frames` and `embeddings`.

    Each array has shape (row_count, width). A long video's arrays may be lazy, and then support only `len` and row
    slices. The arrays that `slice_time` returns are never lazy.
    """

    id: str
    arrays: Arrays = field(default_factory=dict)

    @property
    def duration_s(self) -> float:
        """The duration of the features, which is within 0.25 s of the audio's duration."""
        return max(len(rows) / ROWS_PER_S[name] for name, rows in self.arrays.items())

    def slice_time(self, start_s: float, end_s: float | None) -> VideoFeatures:
        """Return the rows that overlap the interval, and at least one row. An `end_s` of None means the end."""
        return replace(self, arrays=slice_arrays_by_time(self.arrays, start_s, inf if end_s is None else end_s))


def split_revisions(revisions: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
    """Split each revision into the file's revision, as in a listing, and the decoder suffix, which may be empty."""
    parts = pc.extract_regex(revisions, r"(?s)^(?P<file>.*?)(?P<decoder>| decoder=\d+)$")
    return pc.struct_field(parts, "file"), pc.struct_field(parts, "decoder")


def build_has_features_mask(rows: pa.Table) -> pa.Array:
    """Return a bool per row: whether its `status` is in `STATUSES_WITH_FEATURES`."""
    return pc.is_in(rows["status"].combine_chunks(), pa.array(STATUSES_WITH_FEATURES))


def read_videos(
    index: Table,
    file: DataFile,
    columns: Sequence[str],
    row_mask: pa.Array,
    read_embeddings: Callable[[DataFile, Sequence[str]], Arrays] | None = None,
) -> Iterator[VideoFeatures]:
    """Yield the features of the selected videos of one index file.

    Args:
        index: The index table.
        file: A data file of `index`.
        columns: The arrays to read. Names other than `segments` and `frames` are ignored.
        row_mask: bool (file.row_count,). It must select only videos that have features.
        read_embeddings: Returns the embeddings of the ids in `file`. If it is set, videos without embeddings are
            skipped.
    """
    feature_columns = [name for name in columns if name in _WIDTHS]
    for rows in index.read(file, ["id", sidecar_files.COLUMN, *feature_columns], row_mask):
        ids = rows["id"].to_pylist()
        embeddings_by_id = read_embeddings(file, ids) if read_embeddings else None
        for row_index, video_id in enumerate(ids):
            if embeddings_by_id is not None and video_id not in embeddings_by_id:
                continue
            if sidecar_path := rows[sidecar_files.COLUMN][row_index].as_py():
                arrays = sidecar_files.read_sidecar_file(index, sidecar_path, feature_columns)
            else:
                arrays = {
                    name: convert_arrow_to_numpy(rows[name][row_index]).reshape(-1, _WIDTHS[name])
                    for name in feature_columns
                }
            if embeddings_by_id is not None:
                arrays["embeddings"] = _reshape_by_segment(embeddings_by_id[video_id], arrays)
            yield VideoFeatures(id=video_id, arrays=arrays)


def _reshape_by_segment(embeddings: Array, features: Arrays) -> Array:
    """Return `embeddings` as (segment_count, width). Float embeddings are stored flat, without their width."""
    is_flat = isinstance(embeddings, np.ndarray) and embeddings.ndim == 1
    return embeddings.reshape(len(features["segments"]), -1) if is_flat else embeddings
