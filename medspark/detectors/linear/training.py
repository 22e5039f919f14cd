"""Multiple-instance logistic regression, on one rank's shard of the examples.

An event has weights w and a bias b. With v_t a video's unit vectors, one per second, and y = ±1 its label, the fit
minimises

    Σ c log(1 + exp(-y (T log mean_t exp(w·v_t / T) + b)))  +  penalty × |w|² / 2

A negative has c = 1, and a positive the square root of the ratio of negatives to positives. The temperature T
is 2, so that the gradient reaches every second of an event.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from medspark.core.arrays import Array, Arrays
from medspark.detectors.fold_training import ExampleBuffer
from medspark.detectors.linear.settings import Settings
from medspark.detectors.protocol import pack_examples, unpack_examples
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE, Targets
from medspark.ml.partitioned_dataset import ProcessGroup, Shard
from medspark.ml.shard_loader import ShardLoader
from medspark.ml.training_loop import sum_over_ranks

_INITIAL_BIAS = -3.0
_TEMPERATURE = 2.0


def fit_regressions(
    shard: Shard[Arrays], group: ProcessGroup, folds: Sequence[Targets], settings: Settings
) -> list[Arrays]:
    """Return each fold's `weights` (width, events) and `biases` (events,). Every rank takes the same steps."""
    loader = ShardLoader(shard, group, _build_subsampled_buffer, settings.memory_mb, 0)
    return [_fit_fold(loader, group, targets.label_matrix, settings) for targets in folds]


def _build_subsampled_buffer(blocks: Sequence[Arrays]) -> ExampleBuffer:
    """Return the blocks' examples in index order, with one row per second, in single precision."""
    pairs = (
        (example_index, rows[::2].astype(np.float32))
        for block in blocks
        for example_index, rows in unpack_examples(block)
    )
    return ExampleBuffer([pack_examples(sorted(pairs, key=lambda pair: pair[0]))])


def _fit_fold(loader: ShardLoader[ExampleBuffer], group: ProcessGroup, labels: Array, settings: Settings) -> Arrays:
    positive_counts, negative_counts = ((labels == label).sum(axis=0) for label in (POSITIVE, NEGATIVE))
    example_weights = np.where(labels == POSITIVE, np.sqrt(negative_counts / positive_counts), labels == NEGATIVE)
    initial_parameters = np.zeros((settings.width + 1, labels.shape[1]))
    initial_parameters[-1] = _INITIAL_BIAS

    def compute_loss_and_gradient(vector: Array) -> tuple[float, Array]:
        parameters, totals = vector.reshape(initial_parameters.shape), np.zeros(1 + vector.size)
        for videos in loader.iter_buffers(0):
            if len(videos.examples):
                totals += _compute_data_loss(
                    parameters, videos, labels[videos.examples], example_weights[videos.examples]
                )
        totals = sum_over_ranks(totals, group)
        weights = parameters[:-1].ravel()
        totals[1 : 1 + weights.size] += settings.penalty * weights
        return totals[0] + settings.penalty * (weights @ weights) / 2, totals[1:]

    options = {"maxiter": settings.iterations}
    solution = minimize(
        compute_loss_and_gradient, initial_parameters.ravel(), jac=True, method="L-BFGS-B", options=options
    ).x
    parameters = solution.reshape(initial_parameters.shape).astype(np.float32)
    return {"weights": parameters[:-1], "biases": parameters[-1]}


def _compute_data_loss(parameters: Array, videos: ExampleBuffer, labels: Array, example_weights: Array) -> Array:
    """Return one vector: the loss of `videos`, followed by its gradient with respect to `parameters`."""
    odds = np.exp((videos.rows @ (parameters[:-1] / _TEMPERATURE).astype(np.float32)).astype(float).clip(-500, 500))
    sums = np.add.reduceat(odds, videos.starts)
    margins = labels * (_TEMPERATURE * np.log(sums / videos.lengths[:, None]) + parameters[-1])
    errors = -example_weights * labels * expit(-margins)
    window_gradients = odds * np.repeat(errors / sums, videos.lengths, axis=0)
    window_gradients[np.abs(window_gradients) < 1e-20] = 0  # in single precision they would be denormal, and slow
    gradient = videos.rows.T @ window_gradients.astype(np.float32)
    return np.r_[np.sum(example_weights * np.logaddexp(0, -margins)), gradient.ravel(), errors.sum(axis=0)]
