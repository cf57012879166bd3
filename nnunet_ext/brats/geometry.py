"""Derives a volume's affine, in mm, from a NIfTI header whose fields may contradict each other."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from nnunet_ext.errors import UserError

SPACING_TOLERANCE = 0.01  # relative, between pixdim and the sform
MIN_EXTENT_MM, MAX_EXTENT_MM = 1, 5000  # of the longest axis; a wrong unit is off by a factor of 1000
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by NIfTI code: metres and microns. Other codes count as mm.


def get_unit_scaling(header: Any) -> np.ndarray:
    """The 4x4 matrix from the spatial unit in `xyzt_units` to mm."""
    return np.diag([*[_MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)] * 3, 1.0])


def get_affine_mm(header: Any, path: Path) -> np.ndarray:
    """The sform, else the qform, in mm. Raises UserError if the voxel size is unusable or ambiguous."""
    stored_affine, scaling = header.get_best_affine(), get_unit_scaling(header)
    if not np.isfinite(stored_affine).all() or np.linalg.matrix_rank(stored_affine[:3, :3]) < 3:
        raise UserError(f"the header of {path} has no usable voxel size or orientation.")
    spacing, pixdim = nib.affines.voxel_sizes(stored_affine), np.abs(header["pixdim"][1:4])
    if not ((pixdim == 0) | np.isclose(pixdim, spacing, rtol=SPACING_TOLERANCE, atol=0)).all():
        raise UserError(
            f"the header of {path} has two voxel sizes: {_format_size(pixdim)} in pixdim and "
            f"{_format_size(spacing)} in the sform. Correct the wrong one."
        )
    spacing_mm = spacing * scaling[0, 0]
    extent_mm = (spacing_mm * header["dim"][1:4]).max()
    if not MIN_EXTENT_MM <= extent_mm <= MAX_EXTENT_MM:
        raise UserError(
            f"the voxels of {path} measure {_format_size(spacing_mm)} mm, so the image is {extent_mm:.3g} mm "
            "long. Correct the voxel size or its unit (xyzt_units) in the header."
        )
    return scaling @ stored_affine


def has_unambiguous_affine(header: Any) -> bool:
    """Whether all readers agree: nibabel ignores the unit and prefers the sform, ITK may take the qform."""
    if get_unit_scaling(header)[0, 0] != 1 or not (header["qform_code"] or header["sform_code"]):
        return False
    if not (header["qform_code"] and header["sform_code"]):
        return True
    try:
        return np.allclose(header.get_qform(), header.get_sform(), rtol=0, atol=1e-3)
    except (ValueError, nib.spatialimages.HeaderDataError):  # an invalid quaternion or qfac
        return False


def _format_size(sizes: np.ndarray) -> str:
    return " x ".join(f"{size:.4g}" for size in sizes)
