"""The trainer of the hybrid Swin network."""

from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.hybrid_swin import HybridSwin
from nnunet_ext.settings.hybrid_swin import HybridSwinSettings

from .hybrid_recipe import HybridRecipeTrainer


class HybridSwinTrainer(HybridRecipeTrainer):
    settings_class = HybridSwinSettings
    settings: HybridSwinSettings

    @classmethod
    def build_network(
        cls, settings: HybridSwinSettings, geometry: Geometry, in_channels: int, out_channels: int
    ) -> HybridSwin:
        return HybridSwin(in_channels, out_channels, geometry, settings)

    @property
    def samples_are_independent(self) -> bool:
        pooled = self.configuration_manager.batch_dice or self.label_manager.has_ignore_label
        return self.settings.norm == "instance" and not pooled
