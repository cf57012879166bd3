"""The hybrid Swin's loss, which its control and SwinUNETR train with too."""

import numpy as np
from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper
from torch import nn

from nnunet_ext.settings.baselines import SwinUNETRSettings, UNetSettings
from nnunet_ext.settings.hybrid_swin import HybridSwinSettings
from nnunet_ext.settings.plans import levels_of
from nnunet_ext.training.losses import dice_and_cross_entropy
from nnunet_ext.training.trainer import RecipeTrainer


class HybridRecipeTrainer(RecipeTrainer):
    settings: HybridSwinSettings | SwinUNETRSettings | UNetSettings

    def _get_deep_supervision_scales(self) -> list[list[float]] | None:
        """One for each of the network's outputs: all its levels but the deepest."""
        if not self.enable_deep_supervision:
            return None
        strides, _ = levels_of(self.configuration_manager.configuration, self.settings_class)
        return (1 / np.cumprod([np.ones_like(strides[0]), *strides[:-1]], axis=0)).tolist()

    def _build_loss(self) -> nn.Module:
        loss = dice_and_cross_entropy(
            self.label_manager,
            cross_entropy_weight=self.settings.cross_entropy_weight,
            batch_dice=self.configuration_manager.batch_dice,
            ddp=self.is_ddp,
        )
        if (scales := self._get_deep_supervision_scales()) is None:
            return loss
        # No weight is zero, unlike nnU-Net's last: DDP needs a gradient for every output layer.
        weights = 0.5 ** np.arange(len(scales))
        return DeepSupervisionWrapper(loss, weights / weights.sum())
