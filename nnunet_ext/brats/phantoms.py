"""Synthetic brains with tumours, for the demo and the tests. Scores on them say nothing about patients."""

from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from nnunet_ext.brats.schemes import SCHEMES

# Rows: white matter, grey matter, fluid, then the brats2023 labels. Columns: T1, T1ce, T2, FLAIR.
_CONTRAST = np.array(
    [
        [1.00, 1.00, 0.60, 0.70],
        [0.80, 0.85, 0.85, 0.85],
        [0.35, 0.35, 1.70, 0.30],
        [0.50, 0.50, 1.50, 1.05],
        [0.75, 0.78, 1.25, 1.45],
        [0.75, 1.75, 1.05, 1.20],
    ]
)
# The case name, the endings of the four sequences and the mask, and the axes' directions in each edition.
_EDITIONS = {
    "brats2021": ("BraTS2021_9{:04d}", ("_t1", "_t1ce", "_t2", "_flair", "_seg"), (-1, -1, 1)),
    "brats2023": ("BraTS-GLI-9{:04d}-000", ("-t1n", "-t1c", "-t2w", "-t2f", "-seg"), (1, 1, 1)),
}
Shape = tuple[int, int, int]


def phantom(seed: int, shape: Shape = (48, 56, 40), *, tumour: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Four int16 sequences (4, X, Y, Z), and a mask (X, Y, Z) with the brats2023 values."""
    rng = np.random.default_rng(seed)
    grid = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), axis=-1)

    def ripple(width: float) -> np.ndarray:
        noise = ndimage.gaussian_filter(rng.normal(size=shape), width * np.array(shape), mode="wrap")
        return noise / noise.std()

    def distance(centre: np.ndarray | float, radii: np.ndarray | tuple[float, ...]) -> np.ndarray:
        return np.linalg.norm((grid - centre) / radii, axis=-1) * (1 + 0.07 * ripple(0.08))

    brain = np.linalg.norm(grid / rng.uniform(0.8, 0.88, 3), axis=-1) < 1
    tissue = np.where(distance(0, (0.12, 0.3, 0.15)) < 1, 2, ripple(0.03) > 0.3)
    mask = np.zeros(shape, np.uint8)
    if tumour:
        depth = distance(rng.uniform(-0.3, 0.3, 3), rng.uniform(0.35, 0.5, 3))
        for label, extent in ((2, 1.0), (3, rng.uniform(0.6, 0.75)), (1, rng.uniform(0.3, 0.4))):
            mask[brain & (depth < extent)] = label

    clean = np.moveaxis(_CONTRAST[np.where(mask > 0, mask + 2, tissue)], -1, 0)
    scans = ndimage.gaussian_filter(clean, 0.5, axes=(1, 2, 3)) * (1 + 0.04 * ripple(0.2))
    scans = (scans + rng.normal(0, 0.06, scans.shape)) * rng.uniform(500, 2000, (4, 1, 1, 1))
    return (scans.clip(min=1) * brain).astype(np.int16), mask


def write_phantom(
    root: Path, seed: int, edition: str = "brats2023", shape: Shape = (48, 56, 40), *, tumour: bool = True
) -> Path:
    """Writes a case folder, at 3 mm, with the names, values and orientation of `edition`."""
    pattern, endings, directions = _EDITIONS[edition]
    folder = root / pattern.format(seed)
    folder.mkdir(parents=True)
    scans, mask = phantom(seed, shape, tumour=tumour)
    affine = np.diag([*(3.0 * np.array(directions)), 1])
    volumes = [*scans, SCHEMES["brats2023"].translate(mask, SCHEMES[edition])]
    for ending, voxels in zip(endings, volumes, strict=True):
        nib.save(nib.Nifti1Image(voxels, affine), folder / f"{folder.name}{ending}.nii.gz")
    return folder
