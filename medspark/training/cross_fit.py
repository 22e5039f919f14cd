"""Cross-fitting: fit a detector once without each fold, and then on all folds.

The result is cached in the workspace's `fits/`, so that `train` and `evaluate` share it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from medspark.core.arrays import Array, Arrays, add_key_prefix, select_by_prefix
from medspark.core.hashing import compute_arrays_digest, compute_digest
from medspark.core.location import Location
from medspark.detectors import registry
from medspark.detectors.fitted import FittedDetector
from medspark.detectors.protocol import Detector
from medspark.inputs.labels.targets import Example
from medspark.ml.folds import NO_VALIDATION_FOLD
from medspark.spark.cluster import Cluster
from medspark.training.background_mixing import MixupExample, plan_mixups, read_videos_with_mixups
from medspark.training.dataset import Dataset
from medspark.training.out_of_fold import encode_examples, fit_out_of_fold
from medspark.training.reader import FeatureReader
from medspark.training.version import get_versions
from medspark.training.window_scoring import score_example_windows
from medspark.training.windowing import build_long_example_mask, split_long_negatives
from medspark.workspace.models import get_fit_path, list_models
from medspark.workspace.safetensors_io import (
    compute_checksum,
    load_intact_state,
    load_state,
    read_stored_checksum,
    save_state,
)
from medspark.workspace.workspace import Workspace

log = logging.getLogger(__name__)

type _FitMetadata = list[tuple[int, int, int | None]]
"""The metadata of a file in `fits/`: the key, the fold and the source index of each `AuxiliaryExample`."""


class AuxiliaryExample(NamedTuple):
    """An example that is not in the labels: a pseudo-negative or a mixup."""

    fold: int
    source_index: int | None
    """For a mixup, the index of the training example whose labels it has. None for a pseudo-negative."""
    scores: Array
    """The out-of-fold raw scores (events,)."""


@dataclass(frozen=True, kw_only=True)
class CrossFit:
    id: str
    fitted: FittedDetector
    """The final fit, on all training examples."""
    out_of_fold: list[Array]
    """For each training example, the raw scores (windows, events) from the fit that excluded its fold."""
    auxiliary_examples: dict[int, AuxiliaryExample]
    """Keyed by `Example.key`."""
    folds_file: Location

    def load_fold_detector(self, fold: int) -> FittedDetector:
        """Load the fit that excluded `fold`."""
        arrays = select_by_prefix(str(fold), load_state(self.folds_file)[0])
        return replace(self.fitted, model=select_by_prefix("model", arrays), learned_mask=arrays["learned"])


def run_cross_fit(
    cluster: Cluster,
    workspace: Workspace,
    reader: FeatureReader,
    dataset: Dataset,
    *,
    name: str,
    settings: dict[str, Any],
    front_end: Arrays,
    seed: int,
) -> CrossFit:
    """Cross-fit a detector on `dataset`, or load the stored fit that has the same inputs.

    Args:
        name: The detector's name in the registry.
        settings: The detector's settings, as they are stored in a model.
        front_end: The arrays of its pretraining steps.
    """
    detector, training = registry.build_detector(name, settings, seed), dataset.training
    is_excluded = _build_exclusion_mask(reader, dataset, detector, training.examples)
    arrays = {"labels": training.label_matrix, "folds": dataset.folds, "left_out": is_excluded}
    # The id excludes the sampled unlabelled videos, so that indexing more of them does not invalidate the fit.
    sampling_inputs = (
        [dataset.required_unlabelled_count, dataset.held_out_ids] if dataset.required_unlabelled_count else None
    )
    dataset_inputs = [
        training.events,
        training.examples,
        compute_arrays_digest(arrays),
        sampling_inputs,
        dataset.window_s,
        training.background.any().item() or bool(dataset.pseudo_negatives),  # The first background does.
    ]
    inputs = [compute_arrays_digest(front_end), reader.get_encoder(detector.columns), dataset_inputs]
    fit_id = f"{name}-{compute_digest(get_versions(detector), settings, seed, inputs)}"
    fit_id, stored_state, corrupt_ids = _find_fit(workspace, fit_id)

    if stored_state is None:
        mixups = plan_mixups(dataset, reader.get_unreadable_ids(detector.columns), seed)
        counts = {
            "examples": int((~is_excluded).sum()),
            "short clips mixed into background": len(mixups) * detector.scores_segments,
            "unlabelled intervals as background": len(dataset.pseudo_negatives),
        }
        log.info(
            "Training the %s detector on %s",
            name,
            ", ".join(f"{count} {description}" for description, count in counts.items() if count),
        )
        with cluster.enable_checkpoints(
            workspace.get_directory("checkpoints") / compute_digest(fit_id, dataset.pseudo_negatives)
        ):
            arrays, metadata, fold_arrays = _fit_detector(reader, dataset, mixups, detector, front_end, seed)
            checksum = compute_checksum(arrays, metadata)
            # An identical result restores the corrupt file, so its model and that model's scores stay valid.
            restored_ids = (
                corrupt_id
                for corrupt_id in corrupt_ids
                if read_stored_checksum(get_fit_path(workspace, corrupt_id)) == checksum
            )
            fit_id = next(restored_ids, fit_id)
            save_state(_get_folds_file(workspace, fit_id), fold_arrays)
            save_state(get_fit_path(workspace, fit_id), arrays, metadata)
        stored_state = load_state(get_fit_path(workspace, fit_id))

    state, auxiliary_records = stored_state
    *out_of_fold, auxiliary_scores = np.split(state["held_out"], np.cumsum(state["window_counts"]))
    return CrossFit(
        id=fit_id,
        fitted=FittedDetector.from_arrays(detector, state),
        out_of_fold=out_of_fold,
        auxiliary_examples={
            key: AuxiliaryExample(fold=fold, source_index=source_index, scores=scores)
            for (key, fold, source_index), scores in zip(auxiliary_records, auxiliary_scores, strict=True)
        },
        folds_file=_get_folds_file(workspace, fit_id),
    )


def _find_fit(workspace: Workspace, fit_id: str) -> tuple[str, tuple[Arrays, _FitMetadata] | None, list[str]]:
    """Return the id to use, its stored state if that is intact, and the ids of the corrupt fits that it replaces.

    A fit that a model refers to is never overwritten with other values, because the model's calibrators and scores
    depend on them. Fitting again can give other values, since the pseudo-negatives are not part of `fit_id`.
    """
    corrupt_ids: list[str] = []
    while True:
        state = load_intact_state(get_fit_path(workspace, fit_id))
        if state and load_intact_state(_get_folds_file(workspace, fit_id)):
            return fit_id, state, corrupt_ids
        if not any(fit_id in model.fits.values() for model in list_models(workspace)):
            return fit_id, None, corrupt_ids
        corrupt_ids.append(fit_id)
        fit_id = f"{fit_id.partition('-')[0]}-{compute_digest(fit_id)}"


def _get_folds_file(workspace: Workspace, fit_id: str) -> Location:
    return get_fit_path(workspace, f"{fit_id}.folds")


def _build_exclusion_mask(
    reader: FeatureReader, dataset: Dataset, detector: Detector, examples: Sequence[Example]
) -> Array:
    """Return a mask of the `examples` that are unusable, or whose videos lack a column that `detector` reads."""
    unreadable_ids = reader.get_unreadable_ids(detector.columns)
    return dataset.build_unusable_mask(examples) | [example.id in unreadable_ids for example in examples]


def _fit_detector(
    reader: FeatureReader,
    dataset: Dataset,
    mixups: Sequence[MixupExample],
    detector: Detector,
    front_end: Arrays,
    seed: int,
) -> tuple[Arrays, _FitMetadata, Arrays]:
    """Return the arrays and the metadata of the fit's file, and the arrays of its per-fold file."""
    training, pseudo_negatives = dataset.training, dataset.pseudo_negatives
    training_windows, source_indices = split_long_negatives(training, dataset.videos, dataset.window_s)
    unmixed_targets = training_windows.with_background(pseudo_negatives)
    unmixed_targets = unmixed_targets.mask_examples(
        _build_exclusion_mask(reader, dataset, detector, unmixed_targets.examples)
    )
    # Every detector scores the mixups, for calibration. Detectors that pool a window train only on unmixed audio.
    mixup_labels = training.label_matrix[[mixup.source_index for mixup in mixups]] * detector.scores_segments
    targets = unmixed_targets.with_inserted(len(source_indices), [mixup.example for mixup in mixups], mixup_labels)
    auxiliary_folds = [*(mixup.fold for mixup in mixups), *dataset.pseudo_negative_folds]
    is_long = build_long_example_mask(training.examples, dataset.videos, dataset.window_s)

    videos = read_videos_with_mixups(reader, dataset, detector.columns, unmixed_targets.examples, mixups)
    fits = fit_out_of_fold(
        detector,
        front_end,
        encode_examples(detector, front_end, videos, targets.examples).materialize_blocks(),
        targets,
        np.array([*dataset.folds[source_indices], *auxiliary_folds]),
        pseudo_negative_count=len(pseudo_negatives),
        is_unscored=np.pad(is_long[source_indices], (0, len(auxiliary_folds))),
    )
    # Long examples are rescored from their videos, in every window. The others have one window, already scored.
    long_folds = np.where(is_long, dataset.folds, NO_VALIDATION_FOLD)
    out_of_fold = score_example_windows(reader, dataset, training.examples, dict(enumerate(fits.fold_fits)), long_folds)
    for window_index in np.flatnonzero(~is_long[source_indices]):
        out_of_fold[source_indices[window_index]] = fits.scores[window_index, None]

    fold_arrays: Arrays = {}
    for fold, fitted in enumerate(fits.fold_fits):
        fold_arrays |= add_key_prefix(
            str(fold), {**add_key_prefix("model", fitted.model), "learned": fitted.learned_mask}
        )
    scores = {
        "held_out": np.concatenate([*out_of_fold, fits.scores[len(source_indices) :]]),
        "window_counts": np.array([len(windows) for windows in out_of_fold]),
    }
    keys = [example.key for example in targets.examples[len(source_indices) :]]
    auxiliary_source_indices = [mixup.source_index for mixup in mixups] + [None] * len(pseudo_negatives)
    return (
        {**fits.final.to_arrays(), **scores},
        list(zip(keys, auxiliary_folds, auxiliary_source_indices, strict=True)),
        fold_arrays,
    )
