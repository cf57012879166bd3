"""What training another library's network takes, so that it is at no disadvantage."""

from nnunet_ext.networks.base import memory_format, unwrap
from nnunet_ext.networks.stock import accelerate
from nnunet_ext.training.averaging import WeightAverage
from nnunet_ext.training.checkpoints import match_parameter_strides
from nnunet_ext.training.trainer import RecipeTrainer


class BaselineTrainer(RecipeTrainer):
    def initialize(self) -> None:
        super().initialize()
        layout = memory_format(len(self.configuration_manager.patch_size))
        accelerate(unwrap(self.network)).to(memory_format=layout)
        self.average = WeightAverage(self.average.network, self.average.decay)  # of the moved tensors
        match_parameter_strides(self.optimizer)  # nnU-Net's SGD starts with its moments
