"""Dataset 1 of `gpu.py`: cases at 1 mm, imported, planned and preprocessed once for all stages."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock

from nnunet_ext import paths
from nnunet_ext.brats.cases import Case, find_cases
from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.parallel import usable_cores

from measure import command

DATASET = "Dataset001_BraTS"
PHANTOM_COUNT, SMALL_CASE_COUNT = 20, 5


def prepare_dataset(source: Path | None, *, small: bool) -> list[Case]:
    """Returns the cases as they were imported."""
    root = paths.root(paths.RAW).parent
    root.mkdir(parents=True, exist_ok=True)
    cases_directory, marker = root / "cases", root / "prepared"
    with FileLock(root / "lock"), ThreadPoolExecutor(usable_cores()) as pool:
        if not marker.exists():
            for directory in root.glob("*/"):  # of a stage that was killed here
                shutil.rmtree(directory)
            if source and not small:
                list(pool.map(partial(_write_at_1mm, directory=cases_directory), find_cases([source])[0]))
            else:
                shape, count = ((36, 38, 30), SMALL_CASE_COUNT) if small else ((164, 204, 164), PHANTOM_COUNT)
                list(pool.map(partial(write_phantom, cases_directory, shape=shape), range(count)))
            processes = 1 if small else min(8, usable_cores())
            command("nnunet-ext", "import", cases_directory, "-d", 1)
            options = "-c", "3d_fullres", "2d", "-np", processes, processes, "-npfp", processes
            command("nnUNetv2_plan_and_preprocess", "-d", 1, *options)
            marker.touch()
    os.environ["nnUNet_def_n_proc"] = "1" if small else "3"  # noqa: SIM112
    return find_cases([cases_directory])[0]


def _write_at_1mm(case: Case, directory: Path) -> None:
    """Scans are interpolated linearly within their non-zero voxels, and masks by the nearest voxel."""
    (directory / case.name).mkdir(parents=True)
    for path in (case.file(role) for role in case.files):
        image = nib.load(path)
        spacing = np.array(image.header.get_zooms(), float)
        size = np.round(image.shape * spacing).astype(int).tolist()
        coarse = torch.from_numpy(image.get_fdata(dtype=np.float32))[None, None]
        fine = F.interpolate(coarse, size, mode="nearest-exact")
        if "seg" not in path.name:
            weighted, weights = (
                F.interpolate(x.float(), size, mode="trilinear") for x in (coarse, coarse != 0)
            )
            fine = torch.where(fine != 0, weighted / weights, 0)
        affine = image.affine @ nib.affines.from_matvec(np.diag(1 / spacing), (1 / spacing - 1) / 2)
        voxels = fine[0, 0].numpy().astype(np.uint8 if "seg" in path.name else np.float32)
        nib.save(nib.Nifti1Image(voxels, affine), directory / case.name / path.name)
