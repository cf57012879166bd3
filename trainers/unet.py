"""nnU-Net's networks on a budget: with their own recipe as a baseline, and with ours as a control."""

from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager
from torch import Tensor, nn
from torch.optim import Optimizer

from nnunet_ext.settings.baselines import StockSettings, UNetSettings
from nnunet_ext.training.budget import Budget

from .baseline import BaselineTrainer
from .hybrid_recipe import HybridRecipeTrainer


class _PlannedNetwork(BaselineTrainer):
    """Trains the network that the plans describe, so nnU-Net's own trainer can load the weights."""

    @classmethod
    def build_network_architecture(  # type: ignore[override]
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        *args: Any,
        **kwargs: Any,
    ) -> nn.Module:
        return nnUNetTrainer.build_network_architecture(plans_manager, configuration_manager, *args, **kwargs)

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        nnUNetTrainer.set_deep_supervision_enabled(self, enabled and self.enable_deep_supervision)


class StockBudgetTrainer(_PlannedNetwork):
    """nnU-Net's optimiser, loss and augmentation. Its rate decays over the budget."""

    settings_class = StockSettings

    def configure_optimizers(self) -> tuple[Optimizer, Budget]:
        optimizer, _ = nnUNetTrainer.configure_optimizers(self)
        self.budget = Budget(self.settings, optimizer)
        return optimizer, self.budget

    def training_loss(self, image: Tensor, target: Any) -> Tensor:
        # On a CPU, autocast would leave the sums of the Dice loss in bf16.
        return self.loss([logits.float() for logits in self.network(image)], target)


class UNetRecipeTrainer(_PlannedNetwork, HybridRecipeTrainer):
    """The hybrid Swin's recipe and loss, on nnU-Net's network."""

    settings_class = UNetSettings
