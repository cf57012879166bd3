"""Reads NRRD and MHA files with SimpleITK, and describes them with a NIfTI header."""

import re
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

ITK_SUFFIXES = (".nrrd", ".mha")
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_EXTERNAL_DATA = re.compile(rb"^(data ?file\s*:|ElementDataFile\s*[=:](?!\s*LOCAL\s))", re.I | re.M)
_MAX_HEADER_BYTES = 2**20


def read_itk_header(path: Path) -> nib.Nifti1Header:
    """The shape, with channels on the fourth axis, and the geometry. Reads no voxel."""
    with path.open("rb") as file:
        if _EXTERNAL_DATA.search(file.read(_MAX_HEADER_BYTES)):  # digests of `path` would miss the voxels
            raise ValueError("its voxels are in another file")
    reader = _create_reader(path)
    reader.ReadImageInformation()
    dimension, header = reader.GetDimension(), nib.Nifti1Header()
    if dimension < 3:
        header.set_data_shape(reader.GetSize())
        return header
    components = reader.GetNumberOfComponents()
    header.set_data_shape((*reader.GetSize(), *[components] * (components > 1)))
    matrix = np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing()
    affine = _LPS_TO_RAS @ nib.affines.from_matvec(matrix[:3, :3], reader.GetOrigin()[:3])
    header.set_qform(affine, "scanner")
    header.set_sform(affine, "scanner")
    header.set_xyzt_units("mm")
    return header


def read_itk_voxels(path: Path) -> np.ndarray:
    """In the axis order of `read_itk_header`."""
    import SimpleITK

    image = _create_reader(path).Execute()
    voxels = SimpleITK.GetArrayFromImage(image).T
    return np.moveaxis(voxels, 0, -1) if image.GetNumberOfComponentsPerPixel() > 1 else voxels


def _create_reader(path: Path) -> Any:
    import SimpleITK  # on demand, to keep its import time out of commands that read only NIfTI

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if path.suffix.lower() == ".nrrd" else "MetaImageIO")
    reader.SetFileName(str(path))
    return reader
