"""Balanced training sets for one event: all its positives, and an equal number of seeded negatives."""

from typing import NamedTuple

import numpy as np

from medspark.core.arrays import Array
from medspark.core.hashing import hash_to_uint64, rehash_keys
from medspark.inputs.labels.targets import NEGATIVE, POSITIVE, Targets

MIN_BACKGROUND_COUNT = 100
"""With fewer background examples than this, the other events' examples are negatives too."""


class TrainingSets(NamedTuple):
    """The training examples of an event's models, as row indices of the Targets."""

    positives: Array
    pool: Array
    """The negatives that are drawn from, in a seeded order."""
    draws: Array
    """(models, negatives per model), as indices into `pool`."""


def sample_balanced_sets(targets: Targets, keys: Array, event_index: int, model_count: int, seed: int) -> TrainingSets:
    """Return up to `model_count` training sets, each of all the event's positives and an equal number of negatives.

    The negatives are background examples only, if there are at least `MIN_BACKGROUND_COUNT` and as many as positives.
    `keys` is `targets.keys`, which with `seed` determines the order of the pool.
    """
    labels = targets.label_matrix[:, event_index]
    positives = np.flatnonzero(labels == POSITIVE)
    pool = np.flatnonzero((labels == NEGATIVE) & targets.background)
    if len(pool) < max(len(positives), MIN_BACKGROUND_COUNT):
        pool = np.flatnonzero(labels == NEGATIVE)
    salt = hash_to_uint64(seed, "negatives", targets.events[event_index])
    pool = pool[np.argsort(rehash_keys(keys[pool], salt))]
    if len(pool) <= len(positives):  # every model would be the same
        return TrainingSets(positives=positives, pool=pool, draws=np.arange(len(pool))[None])
    rng = np.random.default_rng(salt)
    return TrainingSets(
        positives=positives,
        pool=pool,
        draws=np.array([rng.choice(len(pool), len(positives), False) for _ in range(model_count)]),
    )
