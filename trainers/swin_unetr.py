"""The trainer of MONAI's SwinUNETR."""

from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.swin_unetr import SwinUNETR
from nnunet_ext.settings.baselines import SwinUNETRSettings

from .baseline import BaselineTrainer
from .hybrid_recipe import HybridRecipeTrainer


class SwinUNETRTrainer(BaselineTrainer, HybridRecipeTrainer):
    """The hybrid Swin's recipe and loss, on a single output."""

    settings_class = SwinUNETRSettings

    @classmethod
    def build_network(
        cls, settings: SwinUNETRSettings, geometry: Geometry, in_channels: int, out_channels: int
    ) -> SwinUNETR:
        return SwinUNETR(in_channels, out_channels, geometry.dims, settings)
