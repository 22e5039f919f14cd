"""Trained sigmoid networks in NumPy, so that encoding and scoring never import torch."""

import numpy as np

from medspark.core.arrays import Array, Arrays


def sigmoid(values: Array) -> Array:
    return np.tanh(values * 0.5) * 0.5 + 0.5


def compute_logits(layers: Arrays, rows: Array) -> Array:
    """Return the last layer's output for `rows` (n, inputs), before its activation.

    The result is (n, outputs), or (networks, n, outputs) if the weights have a leading network axis.
    """
    depth = sum(name.startswith("weight") for name in layers)
    for index in range(depth):
        rows = (sigmoid(rows) if index else rows) @ layers[f"weight{index}"] + layers[f"bias{index}"]
    return rows
