"""Segments → windows → unit vectors → a logistic regression for each event → the maximum over time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from medspark.core.arrays import Array, Arrays, select_by_prefix
from medspark.core.errors import UserError
from medspark.detectors.context_inputs import CONTEXT_NORMALISER
from medspark.detectors.linear.settings import Settings
from medspark.detectors.normaliser import NORMALISER
from medspark.detectors.protocol import Corpus, PretrainingStep, RawScores
from medspark.features.context.pooling import INPUT_WIDTH, SampledBlock, iter_pooled_features, iter_sampled_blocks
from medspark.features.context.projection import FIT_SAMPLE_DURATION_S, Projection, fit_projection
from medspark.features.layout import SEGMENT_S
from medspark.inputs.labels.targets import Targets
from medspark.ml.partitioned_dataset import PartitionedDataset, ProcessGroup, Shard
from medspark.workspace.index_table import VideoFeatures

PROJECTION = "projection"
TAPS = {-2: 0.25, -1: 0.75, 0: 1.0, 1: 0.75, 2: 0.25}


@dataclass
class Detector:
    settings: Settings
    seed: int
    version: int = 1
    uses_context_features: bool = True
    columns: tuple[str, ...] = ("segments", "frames", "embeddings")
    is_network: bool = False
    scores_segments: bool = True
    fusion_prior_weight: float = 6
    is_slow: bool = False

    def list_pretraining_steps(self) -> list[PretrainingStep]:
        """Return the shared normaliser step, whose segment count the projection needs, and the projection step."""
        description = "Fitting the projection of the context features"
        return [
            CONTEXT_NORMALISER,
            PretrainingStep(
                name=PROJECTION,
                settings=self.settings.width,
                fit=self._fit_projection,
                progress_description=description,
            ),
        ]

    def _fit_projection(self, corpus: Corpus, front_end: Arrays) -> Arrays:
        fraction = FIT_SAMPLE_DURATION_S / (int(select_by_prefix(NORMALISER, front_end)["count"]) * SEGMENT_S)

        def sample_blocks(videos: Iterable[VideoFeatures]) -> list[SampledBlock]:
            return [block for video in videos for block in iter_sampled_blocks(video.id, video.arrays, fraction, TAPS)]

        projection = fit_projection(chain(*corpus.map(sample_blocks).collect()), INPUT_WIDTH, self.settings.width)
        if projection is None:
            raise UserError(
                "The videos outside the test split are too nearly silent to fit the `linear` detector's projection."
            )
        return projection.to_arrays()

    def encode(self, front_end: Arrays, video: VideoFeatures) -> Array:
        """Return (segments, width): the unit vector of the 2.5 s around each segment."""
        projection = Projection.from_arrays(select_by_prefix(PROJECTION, front_end))
        return np.vstack([projection(*windows) for windows in iter_pooled_features(video.arrays, TAPS, step=1)])

    def fit(self, examples: PartitionedDataset[Arrays], folds: Sequence[Targets]) -> list[Arrays]:
        return examples.train(partial(self._train_on_rank, folds))

    def _train_on_rank(self, folds: Sequence[Targets], shard: Shard[Arrays], group: ProcessGroup) -> list[Arrays]:
        from medspark.detectors.linear.training import fit_regressions

        return fit_regressions(shard, group, folds, self.settings)

    def score(self, model: Arrays, encoded: Array) -> RawScores:
        timeline = encoded.astype(np.float32, copy=False) @ model["weights"] + model["biases"]
        return RawScores(scores=timeline.max(axis=0), timeline=timeline)
