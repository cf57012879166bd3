"""Reads from each case only the voxels that its patch needs. The rotation and scaling are drawn here."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from batchgeneratorsv2.transforms.spatial.spatial import create_affine_matrix_2d, create_affine_matrix_3d
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from nnunet_ext.files import Json
from nnunet_ext.plugin.versions import sample_bounding_box

OUTSIDE_LABEL = -1  # nnU-Net's, outside the case and its non-zero voxels
ROTATION_PROBABILITY = SCALING_PROBABILITY = 0.2
SCALING_RANGE = (0.7, 1.4)


@dataclass(frozen=True)
class SpatialRanges:
    rotation: tuple[float, float]  # radians
    is_in_plane: bool  # for 2-D patches, and nnU-Net's dummy 2-D augmentation

    def draw_matrix(self) -> np.ndarray | None:
        """From an offset in the patch to one in the case (3, 3), or None for the identity."""
        rotates, scales = np.random.uniform(size=2) < (ROTATION_PROBABILITY, SCALING_PROBABILITY)
        if not (rotates or scales):
            return None
        angles = np.random.uniform(*self.rotation, size=3) * rotates
        scale = np.random.uniform(*SCALING_RANGE) if scales else 1
        if not self.is_in_plane:
            return create_affine_matrix_3d(angles, [scale] * 3)
        matrix = np.eye(3)
        matrix[1:, 1:] = create_affine_matrix_2d(angles[0], [scale] * 2)
        return matrix


class CropLoader(nnUNetDataLoader):
    """Samples cases and positions as nnU-Net does. Its `patch_size` includes the margin for rotation.

    A batch has NumPy arrays with three spatial axes, also for 2-D patches:
    - `plain`: images (B1, C, *patch) and label maps (B1, 1, *patch) that need no resampling.
    - `warped`: those of the other B2 samples, padded to one size, and `theta` (B2, 3, 4), which maps a
      voxel's offset from the patch's centre to its index in them. `labels` are the values that occur.
    - `order`: the index of each sample of the batch in the concatenation of both.
    """

    def __init__(self, *args: Any, spatial: SpatialRanges | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.spatial = spatial

    def generate_train_batch(self) -> Json:
        keys, size = self.get_indices(), np.array(self.final_patch_size)
        plain, warped, thetas, is_warped = [], [], [], []
        for index, key in enumerate(keys):
            case = self._data.load_case(key)
            lower, upper = map(np.array, sample_bounding_box(self, key, case, self.get_do_oversample(index)))
            matrix = self.spatial.draw_matrix() if self.spatial else None
            is_warped.append(matrix is not None)
            if matrix is None:
                start = lower + (upper - lower) // 2 - size // 2
                plain.append((case, start, start + size))
                continue
            centre, reach = (lower + upper - 1) / 2, np.abs(matrix) @ (size - 1) / 2
            start = np.floor(centre - reach).astype(int).clip(np.maximum(lower, 0))
            stop = np.ceil(centre + reach + 1).astype(int).clip(max=np.minimum(upper, case[0].shape[1:]))
            warped.append((case, start, np.maximum(stop, start + 1)))
            thetas.append(np.column_stack([matrix, centre - start]))
        batch: Json = {"keys": list(keys), "order": np.argsort(np.argsort(is_warped, kind="stable"))}
        if plain:
            batch["plain"] = _read_boxes(plain)
        if warped:
            batch["warped"], batch["theta"] = _read_boxes(warped), np.array(thetas, np.float32)
            label_maps = batch["warped"][1]
            batch["labels"] = [label for label in range(label_maps.max() + 1) if (label_maps == label).any()]
        return batch


def _read_boxes(boxes: list[tuple[tuple, np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """Images and label maps of (case, start, stop) triples, padded to the largest box."""
    size = np.max([stop - start for _, start, stop in boxes], axis=0)
    images = np.zeros((len(boxes), boxes[0][0][0].shape[0], *size), np.float32)
    label_maps = np.full((len(boxes), 1, *size), OUTSIDE_LABEL, np.int16)
    for index, (case, start, stop) in enumerate(boxes):
        first, last = start.clip(0), stop.clip(max=case[0].shape[1:])
        if (first < last).all():
            source = slice(None), *map(slice, first.tolist(), last.tolist())
            target: Any = index, slice(None), *map(slice, first - start, last - start)
            images[target], label_maps[target] = case[0][source], case[1][source]
    return [images, label_maps]
