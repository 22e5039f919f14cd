"""Frames → context vectors → a network's posteriors, averaged over the video."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import logit, softmax

from medspark.core.arrays import Array, Arrays, select_by_prefix
from medspark.detectors.dnn.context import compute_context_vectors, extract_frame_features, select_centre_frames
from medspark.detectors.dnn.settings import Settings
from medspark.detectors.normaliser import NORMALISER, make_normaliser_step
from medspark.detectors.protocol import PretrainingStep, RawScores
from medspark.inputs.labels.targets import Targets
from medspark.ml.numpy_inference import compute_logits
from medspark.ml.partitioned_dataset import PartitionedDataset, ProcessGroup, Shard
from medspark.ml.sampling import standardise_rows
from medspark.workspace.index_table import VideoFeatures

_SCORING_BATCH_SIZE = 2048
_MIN_PROBABILITY = 1e-9


@dataclass
class Detector:
    settings: Settings
    seed: int
    version: int = 1
    uses_context_features: bool = False
    columns: tuple[str, ...] = ("frames",)
    is_network: bool = True
    scores_segments: bool = False
    fusion_prior_weight: float = 1
    is_slow: bool = False

    def list_pretraining_steps(self) -> list[PretrainingStep]:
        return [
            make_normaliser_step(
                "13 MFCCs and energy",
                extract_frame_features,
                progress_description="Computing the mean and variance of the MFCCs and energy",
            )
        ]

    def encode(self, front_end: Arrays, video: VideoFeatures) -> Array:
        """Return the context vectors (sampled frames, 462), or the frames (frames, 14) if `settings.frames` is 0.

        The context vectors of all frames would take 33 times as much memory as the frames.
        """
        settings, values = self.settings, extract_frame_features(video)
        frames = standardise_rows(values, select_by_prefix(NORMALISER, front_end))
        if not settings.frames:
            return frames
        is_loud = values[:, -1] >= min(-(settings.quiet_db or np.inf), values[:, -1].max())
        vectors = compute_context_vectors(frames, select_centre_frames(is_loud, settings.frames), 0, len(frames) - 1)
        return vectors.astype(np.float16)  # halves the memory that training needs

    def fit(self, examples: PartitionedDataset[Arrays], folds: Sequence[Targets]) -> list[Arrays]:
        return examples.train(partial(self._train_on_rank, folds))

    def _train_on_rank(self, folds: Sequence[Targets], shard: Shard[Arrays], group: ProcessGroup) -> list[Arrays]:
        from medspark.detectors.dnn.training import train_networks

        return train_networks(shard, group, folds, self.settings, self.seed)

    def compute_posteriors(self, model: Arrays, encoded: Array) -> Array:
        """Return each event's probability at each encoded frame, (frames, events)."""
        batches = []
        for start in range(0, len(encoded), _SCORING_BATCH_SIZE):
            indices = np.arange(start, min(start + _SCORING_BATCH_SIZE, len(encoded)))
            inputs = (
                encoded[indices]
                if self.settings.frames
                else compute_context_vectors(encoded, indices, 0, len(encoded) - 1)
            )
            class_posteriors = softmax(compute_logits(model, inputs), axis=-1)
            batches.append(
                class_posteriors[0, :, : int(model["events"])]
                if self.settings.networks == "shared"
                else class_posteriors[:, :, 0].T
            )
        return np.concatenate(batches)

    def score(self, model: Arrays, encoded: Array) -> RawScores:
        power = self.settings.pooling
        pooled = np.mean(self.compute_posteriors(model, encoded).astype(float) ** power, axis=0) ** (1 / power)
        return RawScores(scores=logit(pooled.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)))
