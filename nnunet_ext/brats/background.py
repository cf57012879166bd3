"""The voxels outside a stripped brain, which nnU-Net expects to be exactly 0."""

import itertools
import math
from dataclasses import replace

import numpy as np

from nnunet_ext.brats.volumes import Volume

MAX_ENCLOSED_FRACTION = 0.01


def get_background_value(scan: Volume) -> float:
    """The value of most corners, which is not 0 after normalising the whole volume; else 0."""
    corners = sorted(scan.voxels.item(corner) for corner in itertools.product((0, -1), repeat=3))
    return corners[4] if corners.count(corners[4]) > 4 else 0


def zero_nan_background(scan: Volume) -> Volume:
    """Replaces NaN with 0 if it marks the background. NaN that is mostly within the tissue stays."""
    if not math.isnan(scan.value_range[0]):
        return scan
    import cc3d  # on demand: most scans hold no NaN

    is_nan = np.isnan(scan.voxels)
    components = cc3d.connected_components(np.pad(is_nan | (scan.voxels == 0), 1, constant_values=True))
    is_enclosed = is_nan & (components[1:-1, 1:-1, 1:-1] != components[0, 0, 0])
    # A brain mask has small holes, which are background too if NaN is what marks the background.
    if np.count_nonzero(is_enclosed) > MAX_ENCLOSED_FRACTION * np.count_nonzero(is_nan):
        return scan
    return replace(scan, voxels=np.where(is_nan, 0, scan.voxels), is_verbatim=False)


def zero_constant_background(scan: Volume) -> Volume:
    """Subtracts the background value, which changes no z-score within the brain."""
    if not (value := get_background_value(scan)):
        return scan
    return replace(scan, voxels=np.subtract(scan.voxels, value, dtype=np.float32), is_verbatim=False)
