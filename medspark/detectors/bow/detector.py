"""Segments → autoencoder → codebook → histogram → an SVR ensemble for each event."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from medspark.core.arrays import Array, Arrays, select_by_prefix
from medspark.detectors.bow.divergence import compute_divergences, transpose_and_pad_histograms
from medspark.detectors.bow.ensemble import SvrEnsemble, fit_ensemble
from medspark.detectors.bow.settings import Settings
from medspark.detectors.bow.weights import compute_log_entropy_weights, compute_weighted_histograms, count_words
from medspark.detectors.negative_sampling import TrainingSets, sample_balanced_sets
from medspark.detectors.normaliser import NORMALISER, get_segments, make_normaliser_step
from medspark.detectors.protocol import Corpus, PretrainingStep, RawScores, collect_example_matrix
from medspark.features.layout import SEGMENT_WIDTH
from medspark.inputs.labels.targets import Targets
from medspark.ml.kmeans import fit_kmeans
from medspark.ml.numpy_inference import compute_logits, sigmoid
from medspark.ml.partitioned_dataset import PartitionedDataset, ProcessGroup, Shard
from medspark.ml.sampling import build_point_block, standardise_rows
from medspark.workspace.index_table import VideoFeatures

SDAE, CODEBOOK = "sdae", "codebook"


@dataclass
class Detector:
    settings: Settings
    seed: int
    version: int = 1
    uses_context_features: bool = False
    columns: tuple[str, ...] = ("segments",)
    is_network: bool = False
    scores_segments: bool = False
    fusion_prior_weight: float = 1
    is_slow: bool = False

    def list_pretraining_steps(self) -> list[PretrainingStep]:
        settings = self.settings
        autoencoder = PretrainingStep(
            name=SDAE,
            settings=settings.sdae.model_dump(),
            fit=self._fit_sdae,
            progress_description="Training the autoencoder",
        )
        return [
            make_normaliser_step(
                "segments", get_segments, progress_description="Computing the mean and variance of the segment features"
            ),
            *([autoencoder] if settings.sdae.enabled else []),
            PretrainingStep(
                name=CODEBOOK,
                settings=[settings.codebook.model_dump(), settings.binary],
                fit=self._fit_codebook,
                progress_description="Building the codebook",
            ),
        ]

    def _fit_sdae(self, corpus: Corpus, front_end: Arrays) -> Arrays:
        normaliser = select_by_prefix(NORMALISER, front_end)
        fraction = self.settings.sdae.segments / int(normaliser["count"])

        def sample_segments(videos: Iterable[VideoFeatures]) -> Arrays:
            block = build_point_block(
                ((video.id, get_segments(video)) for video in videos), SEGMENT_WIDTH, self.seed, fraction
            )
            return {**block, "rows": standardise_rows(block["rows"], normaliser)}

        return corpus.map(sample_segments).materialize_blocks().train(self._train_sdae)

    def _train_sdae(self, shard: Shard[Arrays], group: ProcessGroup) -> Arrays:
        from medspark.detectors.bow.sdae import train_sdae

        return train_sdae(shard, group, settings=self.settings.sdae, seed=self.seed)

    def _project_segments(self, front_end: Arrays, video: VideoFeatures) -> Array:
        """Return the rows to cluster: each segment's code from the autoencoder, or its standardised features."""
        rows = standardise_rows(get_segments(video), select_by_prefix(NORMALISER, front_end))
        if not self.settings.sdae.enabled:
            return rows
        logits = compute_logits(select_by_prefix(SDAE, front_end), rows)
        return (logits > 0).astype(np.float32) if self.settings.binary else sigmoid(logits)

    def _fit_codebook(self, corpus: Corpus, front_end: Arrays) -> Arrays:
        width = self.settings.sdae.layers[-1] if self.settings.sdae.enabled else SEGMENT_WIDTH
        projected = corpus.map(
            lambda videos: build_point_block(
                ((video.id, self._project_segments(front_end, video)) for video in videos), width, self.seed
            )
        )
        segment_count = int(select_by_prefix(NORMALISER, front_end)["count"])
        return {"centres": fit_kmeans(projected.materialize_blocks(), segment_count, self.settings.codebook, self.seed)}

    def encode(self, front_end: Arrays, video: VideoFeatures) -> Array:
        """Return the video's word counts, (1, words)."""
        centres = select_by_prefix(CODEBOOK, front_end)["centres"]
        return count_words(self._project_segments(front_end, video), centres, self.settings.neighbours)[None]

    def fit(self, examples: PartitionedDataset[Arrays], folds: Sequence[Targets]) -> list[Arrays]:
        """Fit an SVR ensemble for each fold and event, on the executors, and return a model for each fold."""
        counts, keys = collect_example_matrix(examples, len(folds[0].examples)), folds[0].keys
        term_weights = [compute_log_entropy_weights(counts[targets.label_matrix.any(axis=1)]) for targets in folds]
        tasks = [
            (fold_term_weights, sample_balanced_sets(targets, keys, event, self.settings.svr.models, self.seed))
            for targets, fold_term_weights in zip(folds, term_weights, strict=True)
            for event in range(len(targets.events))
        ]

        settings = self.settings.svr

        def fit_event(task: tuple[Array, TrainingSets]) -> SvrEnsemble:
            fold_term_weights, sets = task
            return fit_ensemble(compute_weighted_histograms(counts, fold_term_weights), sets, settings)

        ensembles = iter(examples.map_items(fit_event, tasks, "Fitting the SVR ensembles"))
        return [
            _build_model_arrays(counts, fold_term_weights, [next(ensembles) for _ in targets.events])
            for targets, fold_term_weights in zip(folds, term_weights, strict=True)
        ]

    def score(self, model: Arrays, encoded: Array) -> RawScores:
        histogram, coefficients = compute_weighted_histograms(encoded, model["term_weights"]), model["coefficients"]
        kernel = np.exp(-compute_divergences(histogram, model["supports"], model["weights"], model["masses"]))
        return RawScores(
            scores=np.einsum("en,en->e", kernel[:, 0, : coefficients.shape[1]], coefficients) + model["intercepts"]
        )


def _build_model_arrays(counts: Array, term_weights: Array, ensembles: Sequence[SvrEnsemble]) -> Arrays:
    """Pack the events' ensembles for `score`, keeping only the examples that are support vectors of some SVR."""
    coefficients = np.stack([ensemble.coefficients for ensemble in ensembles])
    is_support = coefficients.any(axis=0)
    weights = np.array([ensemble.weights for ensemble in ensembles], np.float32)
    supports = transpose_and_pad_histograms(compute_weighted_histograms(counts[is_support], term_weights))
    return {
        "supports": supports,
        "weights": weights,
        "masses": weights @ supports[0],
        "term_weights": term_weights,
        "coefficients": np.ascontiguousarray(coefficients[:, is_support], np.float32),
        "intercepts": np.array([ensemble.intercept for ensemble in ensembles], np.float32),
    }
