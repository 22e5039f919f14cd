"""Frames → statistics under a UBM → an i-vector → a PLDA log-likelihood ratio for each event."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from medspark.core.arrays import Array, Arrays, select_by_prefix
from medspark.core.hashing import hash_to_uint64
from medspark.detectors.ivector import ubm
from medspark.detectors.ivector.plda import compute_log_likelihood_ratios, fit_plda
from medspark.detectors.ivector.settings import Settings
from medspark.detectors.ivector.variability import compute_centred_statistics, extract_ivector, fit_variability
from medspark.detectors.normaliser import NORMALISER, make_normaliser_step
from medspark.detectors.protocol import Corpus, PretrainingStep, RawScores, collect_example_matrix
from medspark.features.layout import MFCC_COUNT
from medspark.features.segments import append_deltas
from medspark.inputs.labels.targets import POSITIVE, Targets
from medspark.ml.partitioned_dataset import PartitionedDataset
from medspark.ml.sampling import build_point_block, standardise_rows
from medspark.workspace.index_table import VideoFeatures

UBM, VARIABILITY = "ubm", "variability"
FRAME_WIDTH = 3 * MFCC_COUNT
_VIDEOS_PER_DIMENSION = 5


def _extract_frame_features(video: VideoFeatures) -> Array:
    frames = video.arrays["frames"]
    return append_deltas(frames, MFCC_COUNT, 0, len(frames))


def _standardise_frames(front_end: Arrays, video: VideoFeatures) -> Array:
    return standardise_rows(_extract_frame_features(video), select_by_prefix(NORMALISER, front_end))


@dataclass
class Detector:
    settings: Settings
    seed: int
    version: int = 1
    uses_context_features: bool = False
    columns: tuple[str, ...] = ("frames",)
    is_network: bool = False
    scores_segments: bool = False
    fusion_prior_weight: float = 1
    is_slow: bool = False

    def list_pretraining_steps(self) -> list[PretrainingStep]:
        return [
            make_normaliser_step(
                "20 MFCCs and their differences",
                _extract_frame_features,
                progress_description="Computing the mean and variance of the MFCCs and their differences",
            ),
            PretrainingStep(
                name=UBM,
                settings=self.settings.ubm.model_dump(),
                fit=self._fit_ubm,
                progress_description="Fitting the universal background model",
            ),
            PretrainingStep(
                name=VARIABILITY,
                settings=self.settings.variability.model_dump(),
                fit=self._fit_variability,
                progress_description="Fitting the i-vector extractor",
            ),
        ]

    def _fit_ubm(self, corpus: Corpus, front_end: Arrays) -> Arrays:
        settings, frame_count = self.settings.ubm, int(select_by_prefix(NORMALISER, front_end)["count"])
        fraction = settings.frames / frame_count
        sampled = corpus.map(
            lambda videos: build_point_block(
                ((video.id, _standardise_frames(front_end, video)) for video in videos),
                FRAME_WIDTH,
                self.seed,
                fraction,
            )
        )
        blocks = sampled.materialize_blocks()
        initial_ubm = ubm.initialise_ubm(blocks, min(frame_count, settings.frames), settings.components, self.seed)
        return ubm.fit_ubm(blocks, initial_ubm, settings.iterations)

    def _fit_variability(self, corpus: Corpus, front_end: Arrays) -> Arrays:
        settings, mixture = self.settings.variability, select_by_prefix(UBM, front_end)
        video_count = int(select_by_prefix(NORMALISER, front_end)["videos"])
        fraction = settings.videos / video_count
        component_count = len(mixture["weights"])

        def compute_sample_statistics(videos: Iterable[VideoFeatures]) -> Arrays:
            sampled_videos = (
                video for video in videos if hash_to_uint64(self.seed, VARIABILITY, video.id) < fraction * 2**64
            )
            statistics = [
                compute_centred_statistics(mixture, _standardise_frames(front_end, video)) for video in sampled_videos
            ]
            return {"videos": np.array(statistics, np.float32).reshape(-1, component_count, 1 + FRAME_WIDTH)}

        # With one dimension per video, the model would overfit.
        shape = component_count, FRAME_WIDTH, min(settings.rank, max(2, video_count // _VIDEOS_PER_DIMENSION))
        return fit_variability(
            corpus.map(compute_sample_statistics).materialize_blocks(), shape, settings.iterations, self.seed
        )

    def encode(self, front_end: Arrays, video: VideoFeatures) -> Array:
        return extract_ivector(
            select_by_prefix(VARIABILITY, front_end),
            compute_centred_statistics(select_by_prefix(UBM, front_end), _standardise_frames(front_end, video)),
        )[None]

    def fit(self, examples: PartitionedDataset[Arrays], folds: Sequence[Targets]) -> list[Arrays]:
        vectors = collect_example_matrix(examples, len(folds[0].examples))
        models = []
        for targets in folds:
            class_membership = np.column_stack([targets.label_matrix == POSITIVE, targets.background])
            is_labelled = class_membership.any(axis=1)
            class_membership = class_membership[np.ix_(is_labelled, class_membership.any(axis=0))]
            models.append(
                fit_plda(vectors[is_labelled], class_membership, len(targets.events), self.settings.shrinkage)
            )
        return models

    def score(self, model: Arrays, encoded: Array) -> RawScores:
        return RawScores(scores=compute_log_likelihood_ratios(model, encoded[0]))
