"""The diffusion method over a volume, spending its steps only where they can change the mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_ext.inference.sweep import Sweep
from nnunet_ext.inference.tiles import View
from nnunet_ext.networks.diffusion import DiffusionSegmenter, fusion
from nnunet_ext.networks.diffusion.network import Placement

REACH = 2  # in voxels: how far beyond the first step's suspicion the later steps may move a border


class DiffusionPredictor:
    def __init__(self, network: DiffusionSegmenter, sweep: Sweep, *, fast: bool = False) -> None:
        self.network, self.sweep, self.design, self.outputs = network, sweep, network.design, network.outputs
        self.screening_mirrors = 1 if fast else None
        self.mirrors = 2 if fast else None

    def logits(self) -> Tensor:
        """Fuses once, after tiles, mirrors and folds are averaged."""
        logits = self.unrefined()
        et_mean = self.et_moments(self.tumour(logits))[0] if self.design.refine else None
        return fusion.fuse(logits, self.outputs, et_mean, self.design.et_weight)

    def unrefined(self) -> Tensor:
        head = self.sweep.volume.any(0)
        empty = fusion.background(self.outputs, self.sweep.volume)
        if not self.design.screening or self.design.steps == 1:
            return self.classes(head, self.design.steps, self.mirrors, empty)
        first = self.classes(head, 1, self.screening_mirrors, empty)
        wanted = self.suspicious(first)
        for axis in range(3 - len(self.sweep.tiling.patch), 3):
            padded = F.pad(wanted.movedim(axis, -1), (REACH, REACH))
            wanted = padded.unfold(-1, 2 * REACH + 1, 1).any(-1).movedim(-1, axis)
        return self.classes(wanted & head, self.design.steps, self.mirrors, first)

    def suspicious(self, first: Tensor) -> Tensor:
        """The first step estimates each voxel's chance of ending as tumour, so it tells where to go on."""
        return fusion.tumour_probability(first, self.outputs) > self.design.screening

    def tumour(self, logits: Tensor) -> Tensor:
        return fusion.whole_tumour(logits, self.outputs)

    def classes(self, wanted: Tensor, steps: int, mirrors: int | None, elsewhere: Tensor) -> Tensor:
        def predict(images: Tensor, views: list[View]) -> Tensor:
            return self.network.sample_classes(images, self.sweep.tiling.patch, _placement(views), steps)

        logits = self.sweep(predict, self._views(wanted, mirrors), elsewhere, "Sampling")
        return logits.to(wanted.device).where(wanted, elsewhere)

    def et_moments(self, wanted: Tensor) -> Tensor:
        """(2, D, H, W): the mean and the mean square of the ET probability over all that sampled a voxel."""

        def predict(images: Tensor, views: list[View]) -> Tensor:
            return self.network.sample_et(images, self.sweep.tiling.patch, _placement(views))

        nothing = self.sweep.volume.new_zeros(2, 1, 1, 1)
        return self.sweep(predict, self._views(wanted, self.mirrors), nothing, "Sampling ET").to(
            wanted.device
        )

    def _views(self, wanted: Tensor, mirrors: int | None) -> list[View]:
        tiling = self.sweep.tiling
        return tiling.views(tiling.tiles_around(wanted, self.design.context, self.network.divisor), mirrors)


def _placement(views: list[View]) -> Placement:
    """Noise is cut and mirrored with the image, so a window meets the noise that its whole tile would."""
    return lambda noise: torch.stack([view.of_patch(noise) for view in views])
