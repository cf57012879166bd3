"""Finds the partial-volume rim that interpolation adds around a stripped brain.

nnU-Net normalises over the non-zero voxels, so the dark rim would lower the contrast of the whole scan.
"""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from nnunet_ext.brats.lattice import erode_flat_mask

# For each layer from the outside, the median brain fraction below which it is a rim. Linear interpolation
# gives one layer of 0.3 to 0.55; cubic interpolation rings for several.
MAX_MEDIAN_FRACTIONS = (0.62, 0.55, 0.55, 0.55, 0.55)
MAX_DIAGONAL_FRACTION = 0.35  # below one half, since these voxels are compared with deeper, brighter ones


def find_rim(channels: Sequence[np.ndarray]) -> np.ndarray:
    """The voxels (X, Y, Z) that are less than half brain. None are set if the outline is sharp."""
    brightness = np.zeros(channels[0].shape, np.float32, order="F")
    for voxels in channels:
        magnitudes = np.abs(voxels, dtype=np.float32)
        total = magnitudes.sum()
        if voxels.sum(dtype=np.float32) < total / 2:  # z-scores: 0 is the mean, so dark does not mean empty
            return np.zeros(brightness.shape, bool)
        brightness += magnitudes / total
    # An axis of length 1 is left out, since a single slice has no inner voxels along it.
    brightness = np.pad(brightness.T, [(0, 0) if size == 1 else (2, 2) for size in brightness.shape[::-1]])
    strides = [
        stride // brightness.itemsize
        for stride, size in zip(brightness.strides, brightness.shape, strict=True)
        if size > 1
    ]
    flat = brightness.reshape(-1)
    original = flat > 0
    for max_fraction in MAX_MEDIAN_FRACTIONS:
        inner = erode_flat_mask(flat > 0, strides)
        indices, fractions = _measure_outer_layer(flat, inner, strides)
        if not fractions.any() or np.median(fractions[fractions > 0]) > max_fraction:
            break
        # Interpolation also spreads diagonally, to voxels that have no face on the background.
        core = reduce(lambda mask, stride: erode_flat_mask(mask, [stride]), strides, flat > 0)
        diagonal_indices, diagonal_fractions = _measure_outer_layer(flat, core, strides)
        flat[indices[fractions < 0.5]] = 0
        flat[diagonal_indices[(diagonal_fractions > 0) & (diagonal_fractions < MAX_DIAGONAL_FRACTION)]] = 0
    rim = (original & (flat == 0)).reshape(brightness.shape)
    return rim[*(slice(None) if size == 1 else slice(2, -2) for size in rim.shape)].T


def _measure_outer_layer(
    brightness: np.ndarray, inner: np.ndarray, strides: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The outermost voxels' flat indices, and their brightness over their inner neighbours' (0 if none)."""
    indices = np.flatnonzero((brightness > 0) & ~inner)
    inner_brightness, sums, counts = brightness * inner, np.zeros(len(indices)), np.zeros(len(indices))
    for steps in itertools.product((-1, 0, 1), repeat=len(strides)):
        neighbours = inner_brightness[indices + np.dot(steps, strides)]
        sums += neighbours
        counts += neighbours > 0
    return indices, brightness[indices] * counts / np.where(counts > 0, sums, 1)
