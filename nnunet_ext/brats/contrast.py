"""Measures whether each sequence has the contrast of its role."""

import itertools
from collections.abc import Sequence

import numpy as np

from nnunet_ext.brats.lattice import Lattice
from nnunet_ext.brats.sequences import FLAIR, SEQUENCES, T1, T1CE, T2

# Means over the calibration cases of benchmarks/content_checks.py: of the high-pass filtered
# intensities, then of the plain ones. The deviations are pooled over the table's rows.
_CORRELATIONS = {
    (T1, T1CE): (0.46, 0.68),
    (T1, T2): (-0.61, -0.63),
    (T1, FLAIR): (0.20, 0.15),
    (T1CE, T2): (-0.41, -0.44),
    (T1CE, FLAIR): (0.16, 0.18),
    (T2, FLAIR): (-0.06, 0.21),
}
_CORRELATION_DEVIATIONS = (0.17, 0.24)
_THIRD_MOMENTS = {T1: (-0.69, -1.10), T1CE: (-0.30, -0.72), T2: (0.91, 2.18), FLAIR: (-0.06, 0.69)}
_THIRD_MOMENT_DEVIATIONS = (0.27, 0.86)  # the last is FLAIR's, which depends on the tumour's size
_MIN_T2_THIRD_MOMENT = 0.8  # plain intensities: fluid gives a T2 a bright tail, and a T1 a dark one
_CLIP = 3  # standard deviations
_MIN_REGION_SAMPLES = 20


class Contrast:
    """Statistics of the lattice's sequences, which are labelled `roles`. All ignore scale and offset."""

    def __init__(self, lattice: Lattice, roles: Sequence[str]) -> None:
        self.roles = tuple(roles)
        values = lattice.sample_values()
        neighbours = sum(lattice.sample_values(offset) for offset in (*lattice.strides, *-lattice.strides))
        self._scores = _standardize(values)
        clipped = np.stack([_standardize(values - neighbours / 6), self._scores]).clip(-_CLIP, _CLIP)
        self._third_moments = np.vecdot(clipped * clipped, clipped) / values.shape[1]
        clipped -= clipped.mean(2, keepdims=True)
        clipped /= np.sqrt(np.vecdot(clipped, clipped) + 1e-30)[..., None]
        self.correlations = clipped @ clipped.mT  # (high-pass or plain, sequences, sequences)

    def find_best_roles(self) -> tuple[tuple[str, ...], float]:
        """The permutation of `roles` that fits best, and its log likelihood ratio against `roles`.

        T1 and T1ce count as one role here; `measure_enhancement` tells them apart.
        """
        orders = np.array(list(itertools.permutations(range(len(self.roles)))))  # the scan for each role
        costs = np.zeros(len(orders))
        for (first, role), (second, other) in itertools.product(enumerate(self.roles), repeat=2):
            if role == other:
                errors = self._third_moments[:, orders[:, first]].T - _THIRD_MOMENTS[role]
                costs += np.square(errors / _THIRD_MOMENT_DEVIATIONS).sum(1) / 2
            elif (role, other) in _CORRELATIONS:
                errors = (
                    self.correlations[:, orders[:, first], orders[:, second]].T - _CORRELATIONS[role, other]
                )
                costs += np.square(errors / _CORRELATION_DEVIATIONS).sum(1) / 2
        assigned, t1_roles = np.array(self.roles)[orders.argsort(1)], (T1, T1CE)
        is_labelled = (
            (assigned == self.roles) | (np.isin(assigned, t1_roles) & np.isin(self.roles, t1_roles))
        ).all(1)
        # A very large tumour dominates the correlations, so an alternative must also have the right tails.
        has_bright_tail = self._third_moments[1] > _MIN_T2_THIRD_MOMENT
        costs[~is_labelled & (assigned == np.where(has_bright_tail, T1, T2)).any(1)] = np.inf
        return tuple(assigned[costs.argmin()].tolist()), float(costs[is_labelled].min() - costs.min())

    def measure_enhancement(self, roles: Sequence[str], tumour: np.ndarray | None) -> float:
        """The log ratio of the T1ce's bright excess over the T1 to the reverse; positive if they are right.

        It is averaged over the whole interior and the lesion, where bright arteries on T1 do not count.
        Without `tumour`, a boolean for each sample, the lesion is what is bright on both T2 and FLAIR.
        """
        scores = dict(zip(roles, self._scores, strict=True))
        if tumour is None and set(roles) == set(SEQUENCES):
            tumour = (scores[FLAIR] > 0.5) & (scores[T2] > 0)
        pair = np.stack([scores[T1CE], scores[T1]])
        excess = (pair - pair[::-1].clip(min=0) - 1).clip(0, _CLIP)
        regions = [excess]
        if tumour is not None and np.count_nonzero(tumour) >= _MIN_REGION_SAMPLES:
            regions.append(excess[:, tumour])
        logs = np.log([region.mean(1) + 1e-3 for region in regions]).mean(0)
        return float(logs[0] - logs[1])


def _standardize(values: np.ndarray) -> np.ndarray:
    """Robust z-scores of each row: a normal distribution's 10th and 90th percentiles are 2.56 apart."""
    low, median, high = np.sort(values)[:, np.array([1, 5, 9]) * values.shape[1] // 10].T[..., None]
    return (values - median) * (2.56 / np.where(high > low, high - low, np.inf))
