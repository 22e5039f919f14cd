"""Hash-based random values. They depend on a seed and a stable name, and not on the data's partitioning."""

import hashlib
import json
from typing import Any

import numpy as np

from medspark.core.arrays import Array, Arrays


def compute_digest(*values: Any) -> str:
    """Return a hash of the JSON-serialisable `values`, as 16 hexadecimal digits."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=8).hexdigest()


def compute_arrays_digest(arrays: Arrays) -> str:
    """Return a hash of the keys and bytes of `arrays`, as 16 hexadecimal digits."""
    return compute_digest({name: hashlib.blake2b(array.tobytes()).hexdigest() for name, array in arrays.items()})


def hash_to_uint64(*values: Any) -> int:
    """Return a hash of the JSON-serialisable `values`, as a uniformly distributed 64-bit integer."""
    return int(compute_digest(*values), 16)


def rehash_keys(keys: Array, salt: int) -> Array:
    """Return new uniform uint64 keys, computed by SplitMix64's finaliser. `salt` should itself be a 64-bit hash."""
    z = (keys.astype(np.uint64) ^ np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def make_row_keys(key: int, row_count: int) -> Array:
    """Return uint64 (row_count,): one key for each row of the video whose key is `key`."""
    return rehash_keys(np.arange(row_count), key)


def keys_to_uniform(keys: Array) -> Array:
    """Map uint64 `keys` to floats in the open interval (0, 1)."""
    return ((keys >> np.uint64(12)) + 0.5) / 2.0**52
