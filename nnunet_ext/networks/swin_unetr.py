"""MONAI's SwinUNETR (Hatamizadeh et al., 2021), as a baseline."""

from torch import Tensor

from nnunet_ext.networks.base import Geometry, Segmenter
from nnunet_ext.networks.stock import with_our_layers
from nnunet_ext.settings.baselines import SwinUNETRSettings


class SwinUNETR(Segmenter):
    def __init__(self, in_channels: int, out_channels: int, dims: int, design: SwinUNETRSettings) -> None:
        from monai.networks import nets  # takes seconds, which no other model should pay

        super().__init__(Geometry.isotropic(dims, design.HALVINGS), in_channels, out_channels)
        self.network = nets.SwinUNETR(
            in_channels,
            out_channels,
            feature_size=design.feature_size,
            window_size=design.window,
            norm_name=design.norm,
            spatial_dims=dims,
            use_flash_attention=True,
        )
        with_our_layers(self.network)

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image.contiguous())
