"""Checks one case and writes it into a dataset folder, in nnU-Net's naming."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunet_ext.brats.cases import MASK, Case
from nnunet_ext.brats.content_checks import check_scan_content
from nnunet_ext.brats.fingerprints import compute_fingerprint
from nnunet_ext.brats.mask_checks import check_tumor_extent, measure_exposure
from nnunet_ext.brats.names import ENDING
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.schemes import Scheme
from nnunet_ext.brats.sequences import T1, T2
from nnunet_ext.brats.volumes import Volume, is_gzipped, read_mask


@dataclass(frozen=True)
class Staged:
    name: str
    images: list[Path]
    mask: Path | None  # still with its source values
    labels: set[int]
    digests: tuple[bytes, ...]  # of each sequence
    for_training: bool
    fingerprint: np.ndarray
    exposure: dict[int, float]  # of each label to the background

    def __str__(self) -> str:
        return self.name

    def relabel(self, source: Scheme, stored: Scheme) -> None:
        if self.mask and source != replace(stored, ignore_value=source.ignore_value and stored.ignore_value):
            mask, _ = read_mask(self.mask)
            mask.save(self.mask, source.translate(mask.voxels, stored))

    def discard(self) -> None:
        for path in filter(None, [*self.images, self.mask]):
            path.unlink()


def stage(case: Case, dataset: Path, stated_schemes: Mapping[str, Scheme], *, content_check: bool) -> Staged:
    """All files land on the grid of the case's T1. A bad case writes none."""
    scans = read_scans(case)
    # A fresh header: it is in mm, and has no qform that could contradict the sform.
    grid = replace(scans[T1], header=None)
    for_training = case.has(MASK) and not case.is_held_out
    side = "Tr" if for_training else "Ts"

    mask_file, labels, exposure, voxels = None, set[int](), {}, None
    scheme = stated_schemes.get(case.name)
    if case.has(MASK):
        mask, labels = read_mask(case.file(MASK))
        voxels = mask.on_grid_of(grid)
        check_tumor_extent(mask, scheme, lambda: grid)
        exposure = measure_exposure(voxels)
    if content_check:  # ignored voxels are not tumour
        check_scan_content(scans, None if scheme and scheme.ignore_value else voxels)
    if voxels is not None:
        mask_file = dataset / f"labels{side}" / (case.name + ENDING)
        mask_file.parent.mkdir(exist_ok=True)
        grid.save(mask_file, voxels)

    images = [dataset / f"images{side}" / f"{case.name}_{n:04d}{ENDING}" for n in range(len(scans))]
    # nnU-Net wants the channels' spacings equal to the last bit, so either all are copied or none.
    as_they_are = all(_is_stored_like(scan, scans[T1]) for scan in scans.values())
    for image, scan in zip(images, scans.values(), strict=True):
        if as_they_are:
            shutil.copyfile(scan.path, image)
        else:
            grid.save(image, scan.voxels)
    digests = tuple(scan.digest for scan in scans.values())
    return Staged(
        case.name, images, mask_file, labels, digests, for_training, compute_fingerprint(scans[T2]), exposure
    )


def _is_stored_like(scan: Volume, first: Volume) -> bool:
    """Whether nnU-Net can take the file as it is, which saves compressing it again."""
    return (
        scan.is_verbatim
        and is_gzipped(scan.path)
        and scan.header.get_data_shape() == first.voxels.shape
        and np.array_equal(scan.header.get_best_affine(), first.affine)
        and scan.header.get_zooms() == first.header.get_zooms()
        and np.allclose(scan.header.get_zooms(), first.spacing, rtol=1e-6, atol=0)
    )
