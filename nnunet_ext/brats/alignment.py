"""Measures whether a case's sequences show the same anatomy at the same coordinates."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from nnunet_ext.brats.lattice import MAX_SHIFT_STEPS, Lattice

MAX_SAMPLES = 2000
Shift = tuple[int, ...]  # in lattice steps


class Alignment:
    """How the sequences in `group` lie relative to all others. Each measure is of the best pair."""

    def __init__(self, group: Sequence[int], edges: "_EdgeSimilarity", outlines: list[list[int]]) -> None:
        self.group, self._edges = group, edges
        self._pairs = [(a, b) for a in group for b in range(len(outlines)) if b not in group]
        unshifted = edges.compute((0, 0, 0))
        self.similarity = max(unshifted[a][b] for a, b in self._pairs)  # 0 if unrelated, 1 if identical
        # The fraction of the smaller and of the larger foreground that the other lacks.
        self.outline_mismatch, self.outline_difference = (
            1 - max(outlines[a][b] / select(outlines[a][a], outlines[b][b]) for a, b in self._pairs)
            for select in (min, max)
        )

    @cached_property
    def offset_mm(self) -> float:
        """The length of the best translation, by hill climbing and then a parabola along each axis."""
        shift = np.zeros(3)
        while np.abs(shift).max() < MAX_SHIFT_STEPS:
            neighbours = np.concatenate([shift - np.eye(3), shift + np.eye(3)])
            centre, scores = self._score_shift(shift), np.array([*map(self._score_shift, neighbours)])
            if scores.max() <= centre:
                before, after = scores.reshape(2, 3)
                shift += (after - before) / (2 * (2 * centre - before - after) + 1e-9)
                break
            shift = neighbours[scores.argmax()]
        return float(np.linalg.norm(shift * self._edges.lattice.spacing))

    def _score_shift(self, shift: np.ndarray) -> float:
        similarities = self._edges.compute(tuple(map(int, shift)))
        return sum(similarities[a][b] for a, b in self._pairs)


def measure_alignments(lattice: Lattice) -> Iterator[Alignment]:
    """For each split of the sequences into two groups, since two may be displaced together."""
    edges, count = _EdgeSimilarity(lattice), len(lattice.values)
    overlaps = [[int(np.count_nonzero(a & b)) for a in lattice.foregrounds] for b in lattice.foregrounds]
    for size in range(1, count // 2 + 1):
        for group in itertools.combinations(range(count), size):
            if 2 * size < count or 0 not in group:
                yield Alignment(group, edges, overlaps)


class _EdgeSimilarity:
    """Correlates the outer products of normalised gradients, which ignore the sign of the contrast.

    This is the similarity of normalised gradient fields, less its expectation for unrelated images.
    """

    def __init__(self, lattice: Lattice) -> None:
        self.lattice, self._cache = lattice, dict[Shift, list[list[float]]]()
        indices = lattice.indices[:: math.ceil(len(lattice.indices) / MAX_SAMPLES)]
        self._neighbours = indices + np.stack([lattice.strides, -lattice.strides])[..., None]
        gradients = self._compute_gradients(0)
        self._noise = np.sort(np.square(gradients).sum(1))[:, len(indices) // 2, None] + 1e-30
        self._reference = self._compute_features(gradients)

    def compute(self, shift: Shift) -> list[list[float]]:
        """Element [i][j] compares sequence i, read at `shift`, with sequence j."""
        if shift not in self._cache:
            offset = int(self.lattice.strides @ shift)
            features = self._compute_features(self._compute_gradients(offset)) if offset else self._reference
            self._cache[shift] = np.vecdot(features[:, None], self._reference).tolist()
        return self._cache[shift]

    def _compute_gradients(self, offset: int) -> np.ndarray:
        """(sequences, 3, samples)"""
        samples = self.lattice.values.take(self._neighbours + offset, axis=1)
        return samples[:, 0] - samples[:, 1]

    def _compute_features(self, gradients: np.ndarray) -> np.ndarray:
        squares = np.square(gradients)
        products = np.concatenate([squares, gradients * gradients[:, [1, 2, 0]] * 2**0.5], axis=1)
        products /= (squares.sum(1) + self._noise)[:, None]
        products -= products.mean(2, keepdims=True)
        features = products.reshape(len(products), -1)
        return features / np.sqrt(np.vecdot(features, features) + 1e-30)[:, None]
