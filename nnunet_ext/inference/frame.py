"""From a case's own grid to the one that a model's network sees, and back."""

import math
from collections.abc import Sequence

import nibabel as nib
import numpy as np
import torch
import torch.nn.functional as F
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor

from nnunet_ext.brats.volumes import MAX_VOXELS, Volume
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json

# nnU-Net's readers of NIfTI files, and whether each turns a scan to RAS. All reverse its axes.
READERS = {
    "SimpleITKIO": False,
    "NibabelIO": False,
    "SimpleITKIOWithReorient": True,
    "NibabelIOWithReorient": True,
}
MIN_THICKNESS = 2  # voxels at the model's spacing, along each axis of its patch
_RAS = nib.orientations.axcodes2ornt("RAS")


class Frame:
    """Holds `volume`, the scans as nnU-Net preprocesses them.

    Scans whose axis codes are not among the model's training `orientations` are reoriented to the first.
    """

    def __init__(
        self,
        scans: Sequence[Volume],
        plans: PlansManager,
        configuration: ConfigurationManager,
        dataset: Json,
        orientations: Sequence[str] = (),
    ) -> None:
        self.plans, self.configuration, self.turn = plans, configuration, _RAS
        if orientations and "".join(nib.aff2axcodes(scans[0].affine)) not in orientations:
            target = nib.orientations.axcodes2ornt(orientations[0])
            self.turn = nib.orientations.ornt_transform(nib.io_orientation(scans[0].affine), target)
        spacing = scans[0].spacing[np.argsort(self.turn[:, 0])][::-1].astype(np.float32).tolist()
        self.spacing = [spacing[axis] for axis in plans.transpose_forward]
        self.planned_spacing = [self.spacing[0], *configuration.spacing][-3:]
        growth = math.prod(self.spacing) / math.prod(self.planned_spacing)
        if scans[0].voxels.size * growth > MAX_VOXELS:
            raise UserError(
                f"the voxels of {scans[0].path} measure {spacing[::-1]} mm, so at the model's spacing "
                f"it would pass the limit of {MAX_VOXELS:,} voxels. Check its header."
            )
        shape = np.take(scans[0].voxels.shape, np.argsort(self.turn[:, 0]))[::-1][plans.transpose_forward]
        planned_shape = (shape * self.spacing / np.array(self.planned_spacing))[
            -len(configuration.patch_size) :
        ]
        if planned_shape.min() < MIN_THICKNESS <= min(configuration.median_image_size_in_voxels):
            raise UserError(
                f"{scans[0].path} is non-zero in only {min(shape)} slice(s) along one axis, too few for this "
                f"{len(planned_shape)}-D model. Give the whole scan, or a 2d model of that plane."
            )
        stack = np.stack([nib.apply_orientation(scan.voxels, self.turn).T for scan in scans])
        volume, _, properties = configuration.preprocessor_class(verbose=False).run_case_npy(
            stack, None, {"spacing": spacing}, plans, configuration, dataset
        )
        self.volume = torch.from_numpy(np.ascontiguousarray(volume))
        self.shape = properties["shape_before_cropping"]
        self.crop = tuple(slice(*ends) for ends in properties["bbox_used_for_cropping"])

    def resampled(self, maps: Tensor) -> Tensor:
        """Maps (K, *volume's size) at the scans' spacing, as nnU-Net resamples its logits."""
        shape = [side.stop - side.start for side in self.crop]
        resample = self.configuration.resampling_fn_probabilities
        return torch.as_tensor(resample(maps, shape, self.planned_spacing, self.spacing))

    def to_source(self, resampled: Tensor, *, first_outside: float = 0) -> np.ndarray:
        """(K, X, Y, Z) on the scans' grid. Where nnU-Net cropped, all maps are 0 but for the first."""
        maps = np.zeros((len(resampled), *self.shape), np.float32)
        maps[0] = first_outside
        maps[:, *self.crop] = resampled
        back = nib.orientations.ornt_transform(_RAS, self.turn)
        return np.stack(
            [nib.apply_orientation(m.transpose(self.plans.transpose_backward).T, back) for m in maps]
        )

    def from_source(self, mask: np.ndarray) -> Tensor:
        """A boolean mask (X, Y, Z) on the grid of `volume`, losing none of its voxels."""
        turned = nib.apply_orientation(mask, self.turn).T.transpose(self.plans.transpose_forward)
        cropped = torch.from_numpy(turned[self.crop].astype(np.float32, order="C"))
        return F.adaptive_max_pool3d(cropped[None], self.volume.shape[1:])[0] > 0
