"""Compile inner loops with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a `numba.njit` decorator with `options`, which caches the machine code on disk if possible.

    A read-only installation without a home directory has no cache directory, so each process compiles the function.
    """

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # numba found no writable cache directory.
            return numba.njit(**options)(function)

    return compile_lazily
