"""Writes small phantom cases under any file names."""

import functools

import nibabel as nib
import numpy as np

from nnunet_ext.brats.phantoms import phantom

from helpers import cli

AFFINE = np.diag([3.0, 3, 3, 1])
ROLES = ("t1", "t1ce", "t2", "flair", "seg")


@functools.cache
def make_volumes(seed):
    """The four scans and the mask, with the brats2023 values."""
    scans, mask = phantom(seed, (20, 22, 18))
    return (*scans, mask)


def save_volume(path, voxels):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, AFFINE), path)
    return path


def write_case(root, prefix, seed, roles=ROLES, mask=None):
    """Writes `root/{prefix}{role}.nii.gz` for each role. Without a fifth role, it writes no mask."""
    *scans, true_mask = make_volumes(seed)
    for role, voxels in zip(roles, [*scans, true_mask if mask is None else mask], strict=False):
        save_volume(root / f"{prefix}{role}.nii.gz", voxels)


def write_cases(root, prefixes):
    for seed, prefix in enumerate(prefixes):
        write_case(root, prefix, seed)


def run_import(workspace, *options, scheme="brats2023"):
    """Imports `workspace/source` as dataset 7, and returns the exit status."""
    return cli("import", workspace / "source", "-d", 7, *options, *(["--scheme", scheme] if scheme else []))


def get_dataset(workspace):
    return workspace / "nnUNet_raw" / "Dataset007_BraTS"


def list_cases(workspace, subdirectory="imagesTr"):
    paths = get_dataset(workspace).glob(f"{subdirectory}/*_0000.nii.gz")
    return sorted(path.name.removesuffix("_0000.nii.gz") for path in paths)
