"""The trainer of the diffusion segmenter and its ET denoiser."""

from torch import Tensor

from nnunet_ext.files import Json
from nnunet_ext.networks.base import Geometry, unwrap
from nnunet_ext.networks.diffusion import DiffusionSegmenter
from nnunet_ext.settings.diffusion import DiffusionSettings
from nnunet_ext.training.losses import WeightedLoss
from nnunet_ext.training.trainer import RecipeTrainer


class DiffusionTrainer(RecipeTrainer):
    settings_class = DiffusionSettings
    settings: DiffusionSettings
    loss: WeightedLoss

    @classmethod
    def build_network(
        cls, settings: DiffusionSettings, geometry: Geometry, in_channels: int, out_channels: int
    ) -> DiffusionSegmenter:
        return DiffusionSegmenter(in_channels, geometry, settings)

    def _build_loss(self) -> WeightedLoss:
        batch_dice = self.configuration_manager.batch_dice
        return WeightedLoss(
            self.label_manager, balance=self.settings.class_balance, batch_dice=batch_dice, ddp=self.is_ddp
        )

    @property
    def segmenter(self) -> DiffusionSegmenter:
        network = unwrap(self.network)
        assert isinstance(network, DiffusionSegmenter)
        return network

    def training_loss(self, image: Tensor, target: Tensor) -> Tensor:
        mask, labelled = self.loss.one_hot(target)
        classes, et = self.network(image, mask)
        et_mask = mask[:, [self.segmenter.outputs.index("ET")]]
        loss = self.loss.of_mask(classes, mask, labelled, exclusive=not self.label_manager.has_regions)
        return loss + self.loss.of_mask(et, et_mask, labelled, exclusive=False)

    def validation_step(self, batch: Json) -> Json:
        """Samples from pure noise, as a prediction does, but with one ET sample to keep epochs short."""
        with self.segmenter.taking(et_samples=1):
            return super().validation_step(batch)
