"""Segments → spectra, texture and any embeddings → log-odds for each segment → the maximum over time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.ndimage import correlate1d, maximum_filter1d, uniform_filter1d
from scipy.special import logsumexp

from medspark.core.arrays import Array, Arrays, select_by_prefix
from medspark.detectors.context_inputs import CONTEXT_NORMALISER, extract_context_inputs
from medspark.detectors.mil.components import COMPONENTS, fit_components, project_embeddings
from medspark.detectors.mil.settings import Settings
from medspark.detectors.normaliser import NORMALISER
from medspark.detectors.protocol import PretrainingStep, RawScores
from medspark.features.context.layout import INDEX_WIDTH
from medspark.inputs.labels.targets import Targets
from medspark.ml.partitioned_dataset import PartitionedDataset, ProcessGroup, Shard
from medspark.ml.sampling import standardise_rows
from medspark.workspace.index_table import VideoFeatures

_CLIP_LIMIT, _FORMAT_1_CLIP_LIMIT = 2.5, 8  # standard deviations
_SMOOTHING_WINDOW = np.hanning(9)[1:-1] / 4  # weights of 7 segments
_TYPICAL_SEGMENT_COUNT = 50


@dataclass
class Detector:
    settings: Settings
    seed: int
    version: int = 1
    uses_context_features: bool = True
    columns: tuple[str, ...] = ("segments", "frames", "embeddings")
    is_network: bool = True
    scores_segments: bool = True
    fusion_prior_weight: float = 4
    is_slow: bool = True

    def list_pretraining_steps(self) -> list[PretrainingStep]:
        fit, description = partial(fit_components, self.seed), "Preparing the inputs of the mil networks"
        return [
            CONTEXT_NORMALISER,
            PretrainingStep(name=COMPONENTS, settings=None, fit=fit, progress_description=description),
        ]

    def encode(self, front_end: Arrays, video: VideoFeatures) -> Array:
        rows = standardise_rows(extract_context_inputs(video), select_by_prefix(NORMALISER, front_end))
        if not select_by_prefix(COMPONENTS, front_end):  # medspark 0.1 saved the model
            return rows.clip(-_FORMAT_1_CLIP_LIMIT, _FORMAT_1_CLIP_LIMIT)
        embeddings = [project_embeddings(video.arrays["embeddings"], front_end)] if "embeddings" in video.arrays else []
        return np.hstack([rows[:, :INDEX_WIDTH].clip(-_CLIP_LIMIT, _CLIP_LIMIT), *embeddings])

    def fit(self, examples: PartitionedDataset[Arrays], folds: Sequence[Targets]) -> list[Arrays]:
        return examples.train(partial(self._train_on_rank, folds))

    def _train_on_rank(self, folds: Sequence[Targets], shard: Shard[Arrays], group: ProcessGroup) -> list[Arrays]:
        from medspark.detectors.mil.training import train_ensembles

        return train_ensembles(shard, group, folds, self.settings, self.seed)

    def score(self, model: Arrays, encoded: Array) -> RawScores:
        """Score each segment by the soft maximum of the log-odds z within 2 s of it, and the video by the maximum.

        The soft maximum is T log Σ w exp(z / T), where w is a Hann window that sums to 1 and T is the temperature.
        """
        encoded = encoded.astype(np.float32, copy=False)
        if "temperature" not in model:
            return self._score_as_format_1(model, encoded)
        timeline = _compute_soft_maximum(
            self._compute_log_odds(model, encoded, _compute_moving_average), float(model["temperature"])
        )
        return RawScores(scores=timeline.max(axis=0), timeline=timeline)

    def _score_as_format_1(self, model: Arrays, encoded: Array) -> RawScores:
        """Score with a model that medspark 0.1 saved, which was calibrated on the log of a whole video's mean odds.

        The timeline gives each segment the score of a video of typical length that has no other evidence of the event.
        """
        log_odds = self._compute_log_odds(model, encoded, partial(maximum_filter1d, axis=1, mode="constant"))
        timeline = _compute_soft_maximum(log_odds, 1) - np.log(
            max(min(len(log_odds), _TYPICAL_SEGMENT_COUNT) * _SMOOTHING_WINDOW.max(), 1)
        )
        return RawScores(scores=logsumexp(log_odds, axis=0) - np.log(len(log_odds)), timeline=timeline)

    def _compute_log_odds(self, model: Arrays, encoded: Array, pool: Callable[[Array, int], Array]) -> Array:
        """Run each `MilEnsemble` in NumPy on its inputs, and return the mean over the networks, (segments, events)."""
        outputs = []
        # With an encoder, medspark 0.1 saved two ensembles, and the first had only the context features as inputs.
        for layers in filter(None, (select_by_prefix("0", model), select_by_prefix("1", model))):
            rows = encoded[:, : layers["weight0"].shape[1]]
            units = np.maximum(rows @ layers["weight0"] + layers["bias0"], 0)
            with_context = np.concatenate([units, pool(units, 2 * self.settings.context + 1)], axis=2)
            hidden = np.maximum(with_context @ layers["weight1"] + layers["bias1"], 0)
            outputs.append(hidden @ layers["weight2"] + layers["bias2"])
        return np.concatenate(outputs).mean(axis=0)


def _compute_moving_average(units: Array, width: int) -> Array:
    """Return the centred moving average of `units` (networks, segments, units) over up to `width` segments."""
    valid_fractions = uniform_filter1d(np.ones(units.shape[1], np.float32), width, mode="constant")
    return uniform_filter1d(units, width, axis=1, mode="constant") / valid_fractions[:, None]


def _compute_soft_maximum(log_odds: Array, temperature: float) -> Array:
    odds = np.exp(log_odds.astype(float).clip(-500, 500) / temperature)
    return (temperature * np.log(correlate1d(odds, _SMOOTHING_WINDOW, axis=0, mode="reflect"))).astype(np.float32)
