"""Pretraining: fit a detector's unsupervised front end. Each step is cached in the workspace's `bases/`."""

import logging
import threading
from collections.abc import Sequence
from typing import TypedDict

from medspark.core.arrays import Arrays, add_key_prefix
from medspark.core.hashing import compute_arrays_digest, compute_digest
from medspark.detectors.protocol import Detector, PretrainingStep
from medspark.spark.cluster import Cluster
from medspark.training.dataset import Dataset
from medspark.training.reader import FeatureReader
from medspark.training.version import get_versions
from medspark.workspace.safetensors_io import load_intact_state, load_state, save_state
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

_locks: dict[str, threading.Lock] = {}


class _StepMetadata(TypedDict):
    """The metadata of a file in `bases/`."""

    left_out: Sequence[str]
    """The ids of the videos that the step did not read."""
    research_set: Sequence[str] | None
    """The ids of the only videos that it could read, or None for the whole index."""


def pretrain_front_end(
    cluster: Cluster,
    workspace: Workspace,
    reader: FeatureReader,
    dataset: Dataset,
    *,
    detector: Detector,
    steps: Sequence[PretrainingStep],
    seed: int,
    retrain: bool,
) -> Arrays:
    """Fit `steps` of `detector` in order, and return their arrays, each prefixed with its step's name.

    A stored step is loaded instead, unless it is corrupt, it was trained on a test video, or `retrain` is set.
    """
    front_end: Arrays = {}
    encoder = reader.get_encoder(detector.columns)
    inputs = [get_versions(detector), seed, dataset.max_music_ratio, dataset.research_ids, encoder]
    for step in steps:
        name = f"{step.name}-{compute_digest(step.settings, inputs, compute_arrays_digest(front_end))}"
        file = workspace.get_directory("bases") / f"{name}.safetensors"
        with _locks.setdefault(name, threading.Lock()):  # Detectors that share a step fit it once.
            state = None if retrain else load_intact_state(file)
            if state and _has_trained_on(state[1], dataset.held_out_ids):
                # The new fit gets another name, so that runs with different test splits do not overwrite each other.
                file = file.parent / f"{name}-{compute_digest(dataset.held_out_ids)}.safetensors"
                state = load_intact_state(file)
            if state is None:
                log.info("%s", step.progress_description)
                corpus = reader.load_corpus(
                    detector.columns,
                    excluded_ids=dataset.held_out_ids,
                    included_ids=dataset.research_ids,
                    max_music_ratio=dataset.max_music_ratio,
                )
                metadata: _StepMetadata = {"left_out": dataset.held_out_ids, "research_set": dataset.research_ids}
                checkpoint_key = compute_digest(
                    name, [data_file.name for data_file in reader.snapshot.files], dataset.held_out_ids
                )
                with cluster.enable_checkpoints(workspace.get_directory("checkpoints") / checkpoint_key):
                    save_state(file, step.fit(corpus, front_end), metadata)
                state = load_state(file)
        front_end = {**front_end, **add_key_prefix(step.name, state[0])}
    return front_end


def _has_trained_on(metadata: _StepMetadata, video_ids: Sequence[str]) -> bool:
    """Return whether the step with `metadata` may have been trained on any of `video_ids`."""
    exposed_ids = set(video_ids).difference(metadata["left_out"])
    return bool(exposed_ids if metadata["research_set"] is None else exposed_ids.intersection(metadata["research_set"]))
