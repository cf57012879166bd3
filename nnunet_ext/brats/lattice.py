"""A case's sequences subsampled to about 4 mm, which keeps the content checks to milliseconds."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from nnunet_ext.brats.background import get_background_value
from nnunet_ext.brats.volumes import Volume

LATTICE_MM = 4
MAX_SHIFT_STEPS = 3  # `indices` plus a shift of this many steps, plus one for a gradient, stay in bounds
MAX_SAMPLES = 4000
_PADDING = MAX_SHIFT_STEPS


def erode_flat_mask(mask: np.ndarray, strides: Iterable[int]) -> np.ndarray:
    """Erodes a flattened, zero-padded volume by its face neighbours; much faster than scipy.ndimage."""
    eroded = mask.copy()
    for stride in strides:
        eroded[stride:] &= mask[:-stride]
        eroded[:-stride] &= mask[stride:]
    return eroded


class Lattice:
    """`values` and `foregrounds` are (sequences, points), flattened in C order with `strides`.

    `indices` are points at least two steps inside every sequence's foreground, so that the outline that
    all brains share does not count as agreement.
    """

    def __init__(self, scans: Sequence[Volume]) -> None:
        self._steps = np.maximum(1, np.round(LATTICE_MM / scans[0].spacing)).astype(int)
        self.spacing = (scans[0].spacing * self._steps)[::-1]
        subsampled = [self._subsample(scan.voxels).copy() for scan in scans]  # contiguous, for SIMD
        foregrounds = np.stack([a != get_background_value(s) for a, s in zip(subsampled, scans, strict=True)])
        union = foregrounds.any(0)
        self.foreground_ml = np.count_nonzero(union) * self.spacing.prod() / 1000
        extents = [np.flatnonzero(union.any(axes)) for axes in ((1, 2), (0, 2), (0, 1))]
        self._box = tuple(slice(found[0], found[-1] + 1) if found.size else slice(0) for found in extents)
        self._shape = [side.stop - (side.start or 0) + 2 * _PADDING for side in self._box]
        self.strides = np.array([self._shape[1] * self._shape[2], self._shape[2], 1])
        self.foregrounds = self._flatten(foregrounds[:, *self._box], bool)
        self.values = self._flatten([each[self._box] for each in subsampled], np.float32)
        for values, scan in zip(self.values, scans, strict=True):
            self._add_block_neighbours(self._unpad(values.reshape(self._shape)), scan.voxels)

        interior = self.foregrounds.all(0)
        for _ in range(2):
            interior = erode_flat_mask(interior, self.strides)
        indices = np.flatnonzero(interior)
        self.interior_ml = len(indices) * self.spacing.prod() / 1000
        self.indices = indices[:: max(1, math.ceil(len(indices) / MAX_SAMPLES))]

    def sample_values(self, offset: int = 0) -> np.ndarray:
        """(sequences, samples), at `indices + offset`."""
        return self.values.take(self.indices + offset, axis=1)

    def sample_mask(self, mask: np.ndarray) -> np.ndarray:
        """Whether `mask`, which is on the scans' grid, is non-zero at each of `indices`."""
        return self._flatten([self._subsample(mask)[self._box] != 0], bool)[0, self.indices]

    def _subsample(self, voxels: np.ndarray) -> np.ndarray:
        return voxels[*(slice(None, None, step) for step in self._steps)].T  # NIfTI is in Fortran order

    def _add_block_neighbours(self, total: np.ndarray, voxels: np.ndarray) -> None:
        """Sums two voxels along each axis of 1 mm or less, so that the noise is that of a 2 mm scan."""
        offsets = itertools.product(*({0, step // 4} for step in self._steps))
        for x, y, z in filter(any, offsets):
            shifted = self._subsample(voxels[x:, y:, z:])[self._box]
            total[*map(slice, shifted.shape)] += shifted

    def _flatten(self, boxed: Sequence[np.ndarray] | np.ndarray, dtype: type) -> np.ndarray:
        padded = np.zeros((len(boxed), *self._shape), dtype)
        for target, source in zip(padded, boxed, strict=True):
            self._unpad(target)[:] = source
        return padded.reshape(len(boxed), -1)

    @staticmethod
    def _unpad(padded: np.ndarray) -> np.ndarray:
        return padded[*[slice(_PADDING, -_PADDING)] * 3]
