"""The diffusion method's network without the diffusion, as a control."""

from torch import Tensor

from nnunet_ext.networks.base import Geometry, Segmenter, memory_format
from nnunet_ext.networks.diffusion.denoiser import Denoiser
from nnunet_ext.settings.baselines import PlainDenoiserSettings


class PlainDenoiser(Segmenter):
    """The multi-class denoiser, always given an empty mask and the timestep 0."""

    def __init__(
        self, in_channels: int, out_channels: int, geometry: Geometry, design: PlainDenoiserSettings
    ) -> None:
        super().__init__(geometry, in_channels, out_channels)
        self.denoiser = Denoiser(in_channels, out_channels, geometry, design.widths, design.blocks)
        self.to(memory_format=memory_format(geometry.dims))

    def forward(self, image: Tensor) -> Tensor:
        mask = image.new_zeros(len(image), self.out_channels, *image.shape[2:])
        return self.denoiser(mask, image.new_zeros(1), self.denoiser.encode(self.prepare(image)))
