"""Optional corrections. They change the probabilities, so that the mask still follows from those."""

import cc3d
import numpy as np

from nnunet_ext.brats.schemes import Tissue
from nnunet_ext.inference.labels import Labels


def drop_small_components(probabilities: np.ndarray, labels: Labels, min_voxels: float) -> None:
    """Components are those of everything but the background, 26-connected."""
    components = cc3d.connected_components(labels.paint(probabilities) > 0)
    small = (np.bincount(components.ravel()) < min_voxels)[components] & (components > 0)
    labels.clear(probabilities, small)


def drop_small_et(probabilities: np.ndarray, labels: Labels, min_voxels: float) -> None:
    """Too little ET in the whole case becomes necrosis, and so stays in the core."""
    et = labels.names.index("ET")
    found = labels.paint(probabilities) == labels.values[et]
    if np.count_nonzero(found) < min_voxels:
        if labels.exclusive:
            probabilities[labels.names.index(Tissue.NECROSIS), found] += probabilities[et, found]
        probabilities[et, found] = 0
