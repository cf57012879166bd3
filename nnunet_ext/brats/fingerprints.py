"""Finds copies of a scan whose intensities were rescaled, or whose voxels were flipped or resampled."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import ndimage

from nnunet_ext.brats.volumes import Volume
from nnunet_ext.evaluation.overlap import bounding_box

GRID_SIZE = 16
MIN_CORRELATION = 0.85
_SEARCH_STRIDE = 4


def compute_fingerprint(scan: Volume) -> np.ndarray:
    """High-pass-filtered block means of the foreground, with unit norm and the shape (GRID_SIZE,) * 3."""
    voxels = scan.voxels.T  # C order, for a file's array
    background = float(voxels[0, 0, 0])  # not 0 after an offset
    samples = voxels[::_SEARCH_STRIDE, ::_SEARCH_STRIDE, ::_SEARCH_STRIDE] - background
    coarse_box = bounding_box(samples != 0)
    voxels = voxels[
        tuple(slice(max(0, s.start - 1) * _SEARCH_STRIDE, s.stop * _SEARCH_STRIDE) for s in coarse_box)
    ]
    stride = max(1, min(voxels.shape) // (4 * GRID_SIZE))
    voxels = np.subtract(voxels[::stride, ::stride, ::stride], background, dtype=np.float32)
    # Spline interpolation leaves ripples in the background. Z-scored tissue has no such threshold.
    magnitude = np.abs(samples).sum(dtype=float)
    is_positive = samples.sum() > magnitude / 2
    foreground = voxels > float(0.07 * np.square(samples).sum() / magnitude) if is_positive else voxels != 0
    if not foreground.any():
        return np.zeros((GRID_SIZE,) * 3, np.float32)
    box = bounding_box(foreground)
    sums, coverage = (_average_blocks(each[box]) for each in (voxels, foreground))
    # Border blocks show the brain's outline, which all registered brains share.
    is_interior = coverage >= 0.99 * coverage.max()
    means = np.divide(sums, coverage, out=np.zeros_like(sums), where=is_interior)
    smoothed, weights = (ndimage.gaussian_filter(each, 1) for each in (means, is_interior.astype(np.float32)))
    detail = means - np.divide(smoothed, weights, out=np.zeros_like(means), where=is_interior)
    return replace(scan, voxels=detail.T / (np.linalg.norm(detail) or 1)).oriented(np.eye(4)).voxels


def _average_blocks(array: np.ndarray) -> np.ndarray:
    """Weights each voxel by its overlap with a block, so that the result commutes with flips."""
    for size in array.shape:
        edges = np.linspace(0, size, GRID_SIZE + 1, dtype=np.float32)
        overlaps = np.diff((edges - np.arange(size, dtype=np.float32)[:, None]).clip(0, 1), axis=1)
        means = (overlaps.T * (GRID_SIZE / size)) @ np.asarray(array, np.float32, order="C").reshape(size, -1)
        array = np.moveaxis(means.reshape(GRID_SIZE, *array.shape[1:]), 0, -1)
    return array


def find_similar_pairs(fingerprints: Mapping[str, np.ndarray]) -> list[tuple[str, str]]:
    """The pairs of cases whose fingerprints correlate above MIN_CORRELATION under some flip of the axes."""
    cases, stack = list(fingerprints), np.stack(list(fingerprints.values()))
    rows = stack.reshape(len(cases), -1)
    is_similar = np.zeros((len(cases), len(cases)), bool)
    for steps in itertools.product((1, -1), repeat=3):
        flipped = stack[:, :: steps[0], :: steps[1], :: steps[2]].reshape(len(cases), -1)
        is_similar |= rows @ flipped.T > MIN_CORRELATION
    return [(cases[first], cases[second]) for first, second in np.argwhere(np.triu(is_similar, 1))]
