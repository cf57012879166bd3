"""What our compiled CPU loops share. Numba compiles each at its first use, and keeps it on disk."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

_CACHE_LINE = 64

# Inlining makes sizes and matrices constants, so that zeros cost nothing and the loops vectorise.
inlined = numba.njit(inline="always", fastmath=True)
serial = numba.njit(fastmath=True, error_model="numpy")
# These allocate nothing, so they need not count references, which threads would contend for.
_UNCOUNTED: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "_nrt": False}
leaf = numba.njit(**_UNCOUNTED)
small = numba.njit(**_UNCOUNTED, forceinline=True)


def cached(dispatcher: Any) -> Any:
    """As `cache=True`, which raises at import if no cache directory is writable."""
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return dispatcher


def compiled(function: Callable) -> Any:
    return cached(numba.njit(function, parallel=True, fastmath=True, nogil=True))


def follow_torch() -> None:
    """Gives the loops torch's number of threads. Starting Numba's resets OpenMP's count, which is torch's."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def empty(like: Tensor, channels: int | None = None) -> Tensor:
    """A channels-last tensor that a later one of its size can replace.

    Torch asks glibc for aligned blocks, and a freed one is too short for the next. Their gaps would add a
    quarter to a training step's memory.
    """
    shape = (len(like), channels or like.shape[1], *like.shape[2:])
    layout = torch.empty_permuted(shape, (0, *range(2, like.ndim), 1), dtype=like.dtype, device="meta")
    storage = torch.from_numpy(_aligned(layout.nbytes)).untyped_storage()
    return like.new_empty(0).set_(storage, 0, shape, layout.stride())


@cached
@numba.njit  # NumPy itself would ask for huge pages, which slow the transforms
def _aligned(size: int) -> np.ndarray:
    block = np.empty(size + _CACHE_LINE, np.uint8)
    return block[-np.intp(block.ctypes.data) % _CACHE_LINE :][:size]
