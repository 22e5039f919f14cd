"""Type aliases for the arrays that cross module boundaries, and namespacing of their keys."""

from typing import Any

from numpy.typing import NDArray

type Array = NDArray[Any]
type Arrays = dict[str, Array]
"""Named arrays, as stored in one safetensors file: learned state or a block of data."""


def add_key_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return `arrays` with `prefix.` prepended to each key, so that several states can share a file."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose keys start with `prefix.`, without the prefix. It inverts `add_key_prefix`."""
    key_prefix = f"{prefix}."
    return {name.removeprefix(key_prefix): array for name, array in arrays.items() if name.startswith(key_prefix)}
