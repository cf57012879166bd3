"""The trainer of the diffusion method's network as a plain segmenter."""

from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.plain_denoiser import PlainDenoiser
from nnunet_ext.settings.baselines import PlainDenoiserSettings
from nnunet_ext.training.losses import WeightedLoss
from nnunet_ext.training.trainer import RecipeTrainer


class PlainDenoiserTrainer(RecipeTrainer):
    settings_class = PlainDenoiserSettings
    settings: PlainDenoiserSettings

    @classmethod
    def build_network(
        cls, settings: PlainDenoiserSettings, geometry: Geometry, in_channels: int, out_channels: int
    ) -> PlainDenoiser:
        return PlainDenoiser(in_channels, out_channels, geometry, settings)

    def _build_loss(self) -> WeightedLoss:
        batch_dice = self.configuration_manager.batch_dice
        return WeightedLoss(
            self.label_manager, balance=self.settings.class_balance, batch_dice=batch_dice, ddp=self.is_ddp
        )
