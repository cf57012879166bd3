"""Distances between the surfaces of two masks, in mm.

Only surface points are visited, where the usual distance transform visits every voxel.
"""

from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

from nnunet_ext.evaluation.overlap import bounding_box

Definition = Literal["brats", "pooled"]
Spacing = tuple[float, ...]

MISSED = 374.0  # BraTS's HD95 where one mask is empty: the diagonal of its 240 x 240 x 155 mm grid
_REACH = 2  # in voxels: so near, looking at the neighbours is faster than asking the tree
_CELL = 4  # far points in a cube of this edge are bounded by the distance of one of them
_FEW_POINTS = 2000  # on a smaller surface, every distance is computed
_ROUNDING = 1 + 1e-5  # headers give 1 mm as 1.0000001

_areas = lru_cache(maxsize=8)(create_table_neighbour_code_to_surface_area)


def _lengths(offsets: np.ndarray, spacing: Spacing) -> np.ndarray:
    """From whole-voxel offsets, so that equal distances are equal floats and sort as the scorer's do."""
    return np.sqrt(((offsets * spacing) ** 2).sum(1))


@lru_cache(maxsize=8)
def _neighbours(spacing: Spacing) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and lengths of the largest ball within _REACH, from its centre outwards."""
    offsets = np.argwhere(np.ones((2 * _REACH + 1,) * 3)) - _REACH
    lengths = _lengths(offsets, spacing)
    order = np.argsort(lengths)[: np.count_nonzero(lengths < (_REACH + 0.3) * min(spacing))]
    return offsets[order], lengths[order]


class _Points:
    def __init__(self, border: np.ndarray, spacing: Spacing) -> None:
        self.border, self.spacing = border, spacing
        self.flat = np.flatnonzero(border)

    def voxels(self, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        return np.column_stack(np.unravel_index(self.flat[which], self.border.shape))

    @cached_property
    def _tree(self) -> tuple[KDTree, np.ndarray]:
        voxels = self.voxels()
        return KDTree(voxels * self.spacing, leafsize=32, balanced_tree=False, compact_nodes=False), voxels

    def distances_from(self, voxels: np.ndarray) -> np.ndarray:
        if not len(voxels):
            return np.empty(0)
        tree, own = self._tree
        return _lengths(voxels - own[tree.query(voxels * self.spacing)[1]], self.spacing)


class _Surface(_Points):
    """Marching-cubes elements, with their areas: one at each corner whose voxels are not all alike."""

    def __init__(self, mask: np.ndarray, spacing: Spacing) -> None:
        code = np.pad(mask, 1 + _REACH).view(np.uint8)  # one bit for each of a corner's eight voxels
        code = code[:-1] * 16 + code[1:]
        code = code[:, :-1] * 4 + code[:, 1:]
        code = code[:, :, :-1] * 2 + code[:, :, 1:]
        super().__init__((code != 0) & (code != 255), spacing)
        self.areas = _areas(spacing)[code.ravel()[self.flat]]


class _Directed:
    """The distances from one surface's elements to another surface, each found only if a score needs it."""

    def __init__(self, source: _Surface, target: _Surface) -> None:
        self.source, self.target, self.areas = source, target, source.areas
        self.distances = np.full(len(source.flat), np.inf)  # infinite until known
        offsets, lengths = _neighbours(source.spacing)
        self.known_up_to = lengths[-1]
        waiting, occupied = np.arange(len(source.flat)), target.border.ravel()
        for step, length in zip(offsets @ target.border.strides, lengths, strict=True):
            hit = occupied[source.flat[waiting] + step]
            self.distances[waiting[hit]] = length
            if not len(waiting := waiting[~hit]):
                break

    def _measure(self, which: np.ndarray) -> None:
        self.distances[which] = self.target.distances_from(self.source.voxels(which))

    def area_within(self, tolerance: float) -> float:
        if tolerance * _ROUNDING >= self.known_up_to:
            self._measure(np.isinf(self.distances))
        return float(self.areas[self.distances <= tolerance * _ROUNDING].sum())

    def percentile(self) -> float:
        far, tail = np.flatnonzero(self.distances > self.known_up_to), 0.05 * self.areas.sum()
        if len(self.areas) <= _FEW_POINTS:
            # Here the sum can land on 95% exactly, so it is taken in the scorer's own order.
            self._measure(far)
            order = np.lexsort((self.areas, self.distances))
            areas = self.areas[order]
            return float(self.distances[order[np.searchsorted(np.cumsum(areas) / areas.sum(), 0.95)]])
        areas = self.areas[far]
        if areas.sum() <= tail:
            return _below_tail(self.distances, self.areas, tail)

        # Distance changes no faster than position, so one point of a cell bounds the others. Only points
        # whose bounds straddle the percentile's need their own distance.
        voxels = self.source.voxels(far)
        cells = np.ravel_multi_index(tuple((voxels // _CELL).T), self.source.border.shape)
        _, first, cell = np.unique(cells, return_index=True, return_inverse=True)
        distances = self.target.distances_from(voxels[first])[cell]
        slack = _lengths(voxels - voxels[first][cell], self.source.spacing) * _ROUNDING
        low, high = distances - slack, distances + slack
        unsure = (high >= _below_tail(low, areas, tail)) & (low <= _below_tail(high, areas, tail))
        distances[unsure] = self.target.distances_from(voxels[unsure])
        return _below_tail(distances, areas, tail)


def _below_tail(distances: np.ndarray, areas: np.ndarray, tail: float) -> float:
    """The largest distance that is left once the farthest `tail` of area is cut off."""
    order = np.argsort(distances)[::-1]
    return float(
        distances[order[min(int(np.count_nonzero(np.cumsum(areas[order]) <= tail)), len(order) - 1)]]
    )


class Surfaces:
    """Of a reference and a prediction, as boolean arrays on one grid."""

    def __init__(self, reference: np.ndarray, prediction: np.ndarray, spacing: Spacing) -> None:
        box = bounding_box(reference, prediction)
        self.masks = [np.ascontiguousarray(mask[box]) for mask in (reference, prediction)]
        self.spacing, self.present = spacing, sum(bool(mask.any()) for mask in self.masks)

    @cached_property
    def _directions(self) -> tuple[_Directed, _Directed]:
        first, second = (_Surface(mask, self.spacing) for mask in self.masks)
        return _Directed(first, second), _Directed(second, first)

    def hd95(self, definition: Definition = "brats") -> float:
        """BraTS takes the larger directed percentile, by area; MedPy pools both sides' border voxels."""
        if self.present < 2:
            return MISSED if self.present else 0.0
        if definition == "brats":
            return max(direction.percentile() for direction in self._directions)
        one, other = (_Points(mask & ~ndimage.binary_erosion(mask), self.spacing) for mask in self.masks)
        return float(
            np.percentile(np.r_[other.distances_from(one.voxels()), one.distances_from(other.voxels())], 95)
        )

    def surface_dice(self, tolerance: float) -> float:
        """The share of both surfaces' area that lies within `tolerance` mm of the other surface."""
        if self.present < 2:
            return float(not self.present)
        near = sum(direction.area_within(tolerance) for direction in self._directions)
        return float(near / sum(direction.areas.sum() for direction in self._directions))
