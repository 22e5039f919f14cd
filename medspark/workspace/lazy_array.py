"""A matrix whose rows are read or computed only when they are sliced."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from medspark.core.arrays import Array


@dataclass(frozen=True, kw_only=True)
class _LazyArray:
    length: int
    read: Callable[[slice], Array]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, rows: slice) -> Array:
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(
                f"A lazy array supports only slices of consecutive rows, not {rows!r}. "
                "Call `VideoFeatures.slice_time` first."
            )
        start, stop, _ = rows.indices(self.length)
        return self.read(slice(start, max(start, stop)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)


def make_lazy_array(length: int, read: Callable[[slice], Array]) -> Array:
    """Return a proxy for a matrix of `length` rows that supports only `len`, row slices and `np.asarray`.

    `read` is called with a slice whose bounds are within the matrix.
    """
    return cast(Array, _LazyArray(length=length, read=read))
