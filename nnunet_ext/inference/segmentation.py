"""One case's result."""

from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np

from nnunet_ext.brats.volumes import Volume
from nnunet_ext.evaluation.overlap import Box
from nnunet_ext.files import atomic
from nnunet_ext.inference.labels import BACKGROUND, Labels


@dataclass(frozen=True)
class Segmentation:
    """Every array that it gives is (X, Y, Z), indexed as nibabel indexes the scan `grid`."""

    grid: Volume
    labels: Labels
    box: Box  # around the scans' non-zero voxels; the two below hold only that part
    boxed_probabilities: np.ndarray
    boxed_uncertainty: dict[str, np.ndarray]

    @cached_property
    def mask(self) -> np.ndarray:
        return self._whole(self.labels.paint(self.boxed_probabilities))

    @property
    def probabilities(self) -> dict[str, np.ndarray]:
        """By region, each in the mask where it is above 0.5; or by class, of which the likeliest wins."""
        pairs = zip(self.labels.names, self.boxed_probabilities, strict=True)
        return {name: self._whole(boxed, outside=name == BACKGROUND) for name, boxed in pairs}

    @property
    def uncertainty(self) -> dict[str, np.ndarray]:
        return {name: self._whole(boxed) for name, boxed in self.boxed_uncertainty.items()}

    @property
    def volumes_ml(self) -> dict[str, float]:
        return self.labels.measure_volumes_ml(replace(self.grid, voxels=self.mask[self.box]))

    def save(self, path: str | PathLike[str], voxels: np.ndarray | None = None) -> None:
        """Writes the mask, or one of the maps, as NIfTI with the scan's header."""
        with atomic(Path(path)) as draft:
            self.grid.save(draft, self.mask if voxels is None else voxels)

    def _whole(self, boxed: np.ndarray, outside: float = 0) -> np.ndarray:
        whole = np.full(self.grid.voxels.shape, outside, boxed.dtype, order="F")
        whole[self.box] = boxed
        return whole
