"""Record a workspace's encoder, so that executors and later commands all load the same one."""

import logging
from typing import TYPE_CHECKING

from medspark.core.errors import DamagedFileError, UserError
from medspark.core.location import Location
from medspark.decoding.client import compute_encoder_fingerprint, warm_up_worker
from medspark.features.encoders import EncoderReference, resolve_spec
from medspark.spark.devices import get_task_gpu_index
from medspark.workspace.embeddings import get_encoder_record_file, get_model_file, open_embeddings_table
from medspark.workspace.table import REBUILD_HINT
from medspark.workspace.workspace import Workspace

if TYPE_CHECKING:
    from medspark.spark.cluster import Cluster

log = logging.getLogger(__name__)


def prepare_encoder(workspace: Workspace, setting: str) -> EncoderReference:
    """Record the encoder that the `features.encoder` value `setting` names, and return a reference to it.

    The first call downloads or loads the encoder, so an invalid name fails early.
    """
    spec = resolve_spec(setting)
    name, model_file = spec.name, get_model_file(workspace, spec)
    if model_file is not None:
        spec.install_model_file(setting, model_file)
    table = open_embeddings_table(workspace, name)
    record_file = get_encoder_record_file(table)
    try:
        _read_record(record_file)
    except DamagedFileError:
        log.warning("%s is damaged. It is being rebuilt.", record_file)
        if spec.pinned_fingerprint is None:  # The stored embeddings may have come from other weights.
            (table.location / "_delta_log").delete_recursively()
            table.load_snapshot(create=True)
        record_file.delete_recursively()
    if not record_file.is_file():
        log.info("Loading the encoder %s", name)
        fingerprint = spec.pinned_fingerprint or compute_encoder_fingerprint(name, model_file)
        record_file.write_json({"name": name, "fingerprint": fingerprint})
    return load_encoder_reference(workspace, name)


def load_encoder_reference(workspace: Workspace, name: str) -> EncoderReference:
    """Return the reference that `prepare_encoder` recorded. Nothing is written or downloaded."""
    record = _read_record(get_encoder_record_file(open_embeddings_table(workspace, name)))
    if record is None:
        raise UserError(
            f"{workspace.root} has no encoder {name}: `medspark index SOURCE -w WORKSPACE --encoder {name}` adds it."
        )
    model_file = get_model_file(workspace, resolve_spec(name))
    return EncoderReference(name=record["name"], fingerprint=record["fingerprint"], model_file=model_file)


def check_encoder(cluster: Cluster, encoder: EncoderReference) -> None:
    """Load the encoder on one executor, and raise UserError with the cause if that fails."""
    if error := cluster.map_items(_find_load_error, [encoder])[0]:
        raise error


def _find_load_error(encoder: EncoderReference) -> UserError | None:
    """Return the encoder's load error, if any. It is not raised, because Spark would retry the task."""
    try:
        warm_up_worker(encoder, get_task_gpu_index())
    except UserError as error:
        return error
    return None


def _read_record(file: Location) -> dict[str, str] | None:
    try:
        record = file.read_json()
        return None if record is None else {key: record[key] for key in ("name", "fingerprint")}
    except ValueError, KeyError, TypeError:
        raise DamagedFileError(f"{file} is damaged. {REBUILD_HINT}") from None
