"""Notices scans that are plainly not what a model was trained on, where it would silently give nonsense."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from nnunet_ext.brats.sequences import T1
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json

# The share of the training cases' median bounding box that a scan may fill. Real brains fill 0.33 to 0.58.
SMALLEST, LARGEST = 0.01, 0.8
LARGEST_LENIENT = 1.5
SKULL_BOX_RATIO = 1.15  # a skull's bounding box over that median; a model trained on heads gives about 1
SCALP_MM, BONE_MM = 9, 21  # the depths within which each lies
BONE_TO_SCALP = 0.6  # in brightness on T1. A stripped brain only gets brighter towards its inside
_ADVICE = "The model was trained without the skull. Strip it, and set the background to 0."


def check_scans(scans: Mapping[str, Volume], plans: Json, *, lenient: bool = False) -> None:
    """For a model trained on stripped scans. `scans` are cropped to their non-zero bounding box.

    `lenient` refuses only scans that are also much larger than the training cases.
    """
    usual = math.prod(
        plans["original_median_shape_after_transp"] + plans["original_median_spacing_after_transp"]
    )
    grid = next(iter(scans.values()))
    extents_mm = grid.spacing * grid.voxels.shape
    slab_fraction = min(1, 2 * extents_mm.min() / extents_mm.max())  # a few slices fill little
    for scan in scans.values():
        filled = np.count_nonzero(scan.voxels) * scan.spacing.prod()
        if filled > (LARGEST_LENIENT if lenient else LARGEST) * usual:
            raise UserError(
                f"{scan.path} is non-zero over {filled / 1000:,.0f} ml, so it has a skull, a background "
                f"that is not 0, or a wrong voxel size. {_ADVICE}"
            )
        if not lenient and filled < SMALLEST * slab_fraction * usual:
            raise UserError(
                f"{scan.path} is non-zero over only {filled / 1000:.2g} ml. Check its voxel size."
            )
    may_have_skull = not lenient or extents_mm.prod() > SKULL_BOX_RATIO * usual
    if T1 in scans and may_have_skull and _has_bone_below_scalp(scans[T1]):
        raise UserError(f"{scans[T1].path} shows a skull: a dark layer below a bright surface. {_ADVICE}")


def _has_bone_below_scalp(t1: Volume) -> bool:
    steps = np.maximum(1, (2.5 / t1.spacing).astype(int))
    voxels, spacing = t1.voxels[*(slice(None, None, step) for step in steps)], t1.spacing * steps
    # Slice by slice, since a skull is open at the neck.
    axial = int(np.abs(t1.affine[2, :3] / t1.spacing).argmax())
    in_plane = np.expand_dims(ndimage.generate_binary_structure(2, 1), axial)
    head = np.pad(ndimage.binary_fill_holes(voxels != 0, in_plane), 1)
    depth = ndimage.distance_transform_edt(head, spacing)[1:-1, 1:-1, 1:-1]
    # After z-scoring, the darkest tissue is negative and stands in for zero signal.
    floor = np.percentile(voxels[voxels != 0], 0.1).clip(max=0) if voxels.any() else 0
    layers = np.ceil(depth / spacing.max())
    profile = {
        layer * spacing.max(): np.median(voxels[layers == layer]) - floor
        for layer in range(1, min(int(BONE_MM / spacing.max()), int(layers.max()) // 2) + 1)
    }
    return any(
        outer <= SCALP_MM and 0 <= profile[inner] < BONE_TO_SCALP * profile[outer]
        for outer in profile
        for inner in profile
        if inner > outer
    )
