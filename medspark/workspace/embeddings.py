"""The table of a pretrained encoder, with one row of segment embeddings per video."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from medspark.core.arrays import Array, Arrays
from medspark.core.hashing import compute_digest
from medspark.core.location import Location
from medspark.features.encoders import ENCODER_SPECS, resolve_spec
from medspark.features.encoders.spec import ClassHead, EncoderSpec
from medspark.workspace import sidecar_files
from medspark.workspace.arrow_arrays import FLOAT_LIST_TYPE, convert_arrow_to_numpy, convert_matrix_to_arrow
from medspark.workspace.lazy_array import make_lazy_array
from medspark.workspace.table import DataFile, Table
from medspark.workspace.workspace import Workspace

_KEY_FIELDS = dict.fromkeys(("id", "uri", "revision"), pa.string())
_FLOAT_SCHEMA = pa.schema({**_KEY_FIELDS, "embeddings": FLOAT_LIST_TYPE})
_QUANTIZED_SCHEMA = pa.schema({**_KEY_FIELDS, "embeddings": pa.binary(), sidecar_files.COLUMN: pa.string()})


def open_embeddings_table(workspace: Workspace, encoder: str) -> Table:
    return _open_table_in_directory(workspace, _get_directory_name(resolve_spec(encoder).name))


def list_embeddings_tables(workspace: Workspace) -> list[Table]:
    children = workspace.get_directory("embeddings").list_directory()
    return [_open_table_in_directory(workspace, child.base_name) for child in children if not child.is_file]


def _get_directory_name(encoder: str) -> str:
    name = re.sub(r"[^A-Za-z0-9-]+", "-", encoder.rpartition("/")[2])[:40]
    return f"{name}-{compute_digest(encoder)[:8]}"


def _open_table_in_directory(workspace: Workspace, directory_name: str) -> Table:
    schema = _QUANTIZED_SCHEMA if _get_directory_spec(directory_name).is_quantized else _FLOAT_SCHEMA
    return Table(workspace.get_directory("embeddings") / directory_name, schema, rebuilt_by="index")


def _get_directory_spec(directory_name: str) -> EncoderSpec:
    """Return the spec that describes how a table directory stores its embeddings.

    The name of a checkpoint cannot be recovered from `directory_name`; those tables follow the last, catch-all spec.
    """
    return next((spec for spec in ENCODER_SPECS if _get_directory_name(spec.name) == directory_name), ENCODER_SPECS[-1])


def get_model_file(workspace: Workspace, spec: EncoderSpec) -> Location | None:
    """Return the location of the workspace's copy of a single-file model, or None for any other encoder."""
    return open_embeddings_table(workspace, spec.name).location / f"_{spec.file_name}" if spec.is_single_file else None


def get_class_head(workspace: Workspace, encoder: str | None) -> ClassHead | None:
    """Return the class head of `encoder`, or None if it has none. The model file is not read yet."""
    if encoder is None:
        return None
    spec = resolve_spec(encoder)
    model_file = get_model_file(workspace, spec)
    return spec.class_head(model_file) if spec.class_head and model_file else None


def get_encoder_record_file(table: Table) -> Location:
    """Return the location of the JSON file with the encoder's `name` and the `fingerprint` of its weights."""
    return table.location / "_encoder.json"


def build_embeddings_row(table: Table, index_row: Mapping[str, str], embeddings: Array) -> pa.Table:
    """Return one row of `table`. Long quantised embeddings are written to a sidecar file immediately.

    Args:
        table: The encoder's table.
        index_row: The video's `id`, `uri` and `revision`.
        embeddings: (segment_count, width); int8 for a quantised encoder, otherwise float32.
    """
    row: dict[str, object] = {name: [index_row[name]] for name in _KEY_FIELDS}
    sidecar_path = None
    if table.schema == _QUANTIZED_SCHEMA:
        if sidecar_files.is_long("embeddings", embeddings):
            sidecar_path = sidecar_files.write_sidecar_file(table, {"embeddings": embeddings})
        row[sidecar_files.COLUMN] = [sidecar_path]
    row["embeddings"] = convert_matrix_to_arrow(
        None if sidecar_path else embeddings, table.schema.field("embeddings").type
    )
    return pa.table(row, schema=table.schema)


def decode_embeddings(encoder: str, embeddings: Array) -> Array:
    """Convert the stored `embeddings` of `encoder` to the float32 values of `VideoFeatures.arrays`."""
    return _convert_for_detectors(resolve_spec(encoder), embeddings)


def _convert_for_detectors(spec: EncoderSpec, stored: Array) -> Array:
    """Return `spec.convert_for_detectors(stored)`, as a lazy array if the embeddings are quantised and long."""
    if not spec.is_quantized:
        return spec.convert_for_detectors(stored)
    converted = make_lazy_array(len(stored), partial(_convert_slice, spec, stored))
    return converted if sidecar_files.is_long("embeddings", stored) else converted[:]


def _convert_slice(spec: EncoderSpec, stored: Array, rows: slice) -> Array:
    return spec.convert_for_detectors(stored[rows])


@dataclass(frozen=True)
class EmbeddingReader:
    """Reads the embeddings of the videos in one snapshot of the index."""

    table: Table
    containing_files: dict[str, Sequence[DataFile]]
    """Maps the name of each index file to the files of `table` that contain its videos' rows."""

    def read_embeddings(self, file: DataFile, ids: Collection[str]) -> Arrays:
        """Return the result of `read_stored_embeddings`, converted to the float32 input of the detectors."""
        spec = _get_directory_spec(self.table.location.name)
        return {
            video_id: _convert_for_detectors(spec, stored)
            for video_id, stored in self.read_stored_embeddings(file, ids).items()
        }

    def read_stored_embeddings(self, file: DataFile, ids: Collection[str]) -> Arrays:
        """Return the stored embeddings of `ids` in the index `file`, by id. Ids without a row are omitted."""
        embeddings_by_id: Arrays = {}
        for containing_file in self.containing_files.get(file.name, ()):
            for rows in self.table.read(containing_file, row_mask=self.table.build_id_mask(containing_file, ids)):
                embeddings_by_id.update(extract_stored_embeddings(self.table, rows))
        return embeddings_by_id


def extract_stored_embeddings(table: Table, rows: pa.Table) -> Arrays:
    """Return the embeddings in `rows`, by id. `rows` must have all columns of `table`.

    Quantised embeddings are int8 (segment_count, width), and lazy for a long video. Others are flat float32.
    """
    id_value_pairs = zip(rows["id"].to_pylist(), rows["embeddings"], strict=True)
    spec = _get_directory_spec(table.location.name)
    if not spec.is_quantized:
        return {video_id: convert_arrow_to_numpy(value) for video_id, value in id_value_pairs}
    embeddings_by_id, width = {}, spec.output_widths["embeddings"]
    assert width is not None
    for (video_id, value), sidecar_path in zip(id_value_pairs, rows[sidecar_files.COLUMN].to_pylist(), strict=True):
        if sidecar_path:
            embeddings_by_id[video_id] = sidecar_files.read_sidecar_file(table, sidecar_path, ["embeddings"])[
                "embeddings"
            ]
        else:
            embeddings_by_id[video_id] = convert_arrow_to_numpy(value).reshape(-1, width)
    return embeddings_by_id
