"""Reads a case's sequences, checks them, and puts them on one grid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnunet_ext.brats.background import zero_nan_background
from nnunet_ext.brats.cases import Case
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.brats.volumes import Volume, read_volumes
from nnunet_ext.errors import UserError


def read_scans(case: Case, roles: Sequence[str] = SEQUENCES) -> dict[str, Volume]:
    """Each of `roles` on the grid of the first. Every volume keeps the header of its own file."""
    paths = {role: case.file(role) for role in roles}
    stacks = {path: case.stacks.get(path, (role,)) for role, path in paths.items()}
    read = {path: read_volumes(path, len(stack)) for path, stack in stacks.items()}

    scans: dict[str, Volume] = {}
    seen: dict[bytes, str] = {}
    for role, path in paths.items():
        stacked = path in case.stacks
        volume = read[path][stacks[path].index(role) if stacked else 0]
        title = f"the {role} in {path}" if stacked else str(path)
        grid = scans.get(roles[0], volume)
        scans[role] = zero_nan_background(replace(volume, voxels=volume.on_grid_of(grid), affine=grid.affine))
        low, high = scans[role].value_range
        if not np.isfinite([low, high]).all():
            raise UserError(f"{title} holds infinite values, or NaN within the tissue.")
        if low == high:
            raise UserError(f"every voxel of {title} is {low:g}.")
        if (digest := scans[role].digest) in seen:
            raise UserError(f"{seen[digest]} and {title} hold the same image.")
        seen[digest] = title
    return scans
