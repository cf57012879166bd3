"""nnU-Net's trainer and ours, with one clock around the steps of their second epoch."""

import os
import time

from nnunet_ext.trainers import UNetRecipeTrainer
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer


class _Timed:
    def on_train_epoch_start(self) -> None:
        super().on_train_epoch_start()
        self.start_time = time.perf_counter()

    def on_train_epoch_end(self, outputs: list) -> None:
        """Both trainers have read the losses back by now, so the device is idle."""
        rate = 60 * len(outputs) / (time.perf_counter() - self.start_time)
        self.print_to_log_file(f"Timed {rate:.1f} steps a minute")
        super().on_train_epoch_end(outputs)

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Not timed."""


class TimedRecipeTrainer(_Timed, UNetRecipeTrainer):
    pass


class TimedStockTrainer(_Timed, nnUNetTrainer):
    def initialize(self) -> None:
        self.num_epochs, self.num_val_iterations_per_epoch = 2, 1
        super().initialize()

    def on_epoch_start(self) -> None:
        """The first epoch only compiles."""
        steps = int(os.environ["TIMED_STEPS"])
        self.num_iterations_per_epoch = steps if self.current_epoch else max(1, steps // 10)
        super().on_epoch_start()
