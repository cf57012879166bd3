"""One step of training: the optimiser, the averaged weights, and the guard against NaN."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nnunet_ext import hardware
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.networks.base import unwrap
from nnunet_ext.networks.recomputing import Recomputable, set_recomputing
from nnunet_ext.plugin.precision import disable_stock_autocast
from nnunet_ext.training import memory
from nnunet_ext.training.averaging import WeightAverage
from nnunet_ext.training.budget import Budget
from nnunet_ext.training.muon import Muon
from nnunet_ext.training.planned import Planned

OPTIMIZERS = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "muon": Muon}
MAX_GRADIENT_NORM = 12  # nnU-Net's
MAX_BAD_STEPS = 25  # in a row; fp16's loss scale needs up to 16 to settle


class Optimising(Planned):
    def initialize(self) -> None:
        super().initialize()
        self.average = WeightAverage(unwrap(self.network), self.settings.averaging)
        self._parameters = list(self.network.parameters())
        self._consecutive_skips, self._total_skips = torch.zeros(2, dtype=torch.int64, device=self.device)
        self.micro_batch = self._fit.micro_batch
        set_recomputing(self.network, self._fit.recomputing)

    def _do_i_compile(self) -> bool:
        """On CUDA, recomputing has equalled the reference only when it was not compiled."""
        return super()._do_i_compile() and not self._fit.recomputing

    @property
    def samples_are_independent(self) -> bool:
        """Whether a batch's loss is the mean of what its samples would give one by one."""
        return False

    @cached_property
    def _fit(self) -> memory.Fit:
        if not any(isinstance(block, Recomputable) for block in self.network.modules()):
            return memory.Fit(self.batch_size, recomputing=False)
        planned, free = self.configuration_manager, memory.free_bytes(self.device)
        batch = self.batch_size
        if self.is_ddp:  # a recomputed batch norm talks to the other ranks, so all must choose alike
            worst = torch.tensor([-free, batch], dtype=torch.float64, device=self.device)
            dist.all_reduce(worst, dist.ReduceOp.MAX)
            free, batch = -worst[0].item(), int(worst[1])
        with torch.device("meta"):
            channels = self.num_input_channels, self.label_manager.num_segmentation_heads
            probe = self.build_network_architecture(
                self.plans_manager, planned, *channels, self.enable_deep_supervision
            )
        fit = memory.fit(
            probe, self.dtype, planned.patch_size, batch, free, divisible=self.samples_are_independent
        )
        if fit.recomputing or fit.micro_batch < self.batch_size:
            self.print_to_log_file(
                f"To fit {free / memory.GIGABYTE:.1f} GB: {fit.micro_batch} of {self.batch_size} samples "
                f"at a time, {'with' if fit.recomputing else 'without'} activation checkpointing."
            )
        return fit

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, Budget]:
        groups: list[Json] = [{"params": []}, {"params": [], "weight_decay": 0}]
        for name, parameter in self.network.named_parameters():
            is_offset_or_gain = parameter.ndim == 1 or name.endswith("bias")
            groups[is_offset_or_gain]["params"].append(parameter)
        kind = OPTIMIZERS[self.settings.optimizer]
        optimizer = kind(groups, self.initial_lr, weight_decay=self.weight_decay, fused=True)
        self.budget = Budget(self.settings, optimizer)
        return optimizer, self.budget

    def training_loss(self, image: Tensor, target: Any) -> Tensor:
        return self.loss(self.network(image), target)

    def train_step(self, batch: Json) -> Json:
        self.average.switch(training=True)
        self.budget.step()
        self.optimizer.zero_grad()
        scaler = self.grad_scaler or torch.GradScaler(enabled=False)
        loss = self.backpropagate(batch, scaler)
        scaler.unscale_(self.optimizer)
        # The gradients are already averaged over the ranks, which therefore agree on this test.
        is_invalid = ~torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM).isfinite()
        if getattr(self.optimizer, "_step_supports_amp_scaling", False):
            self.optimizer.found_inf = is_invalid.float()  # a fused optimizer skips the step on the device
            self.optimizer.step()
        elif not is_invalid:
            self.optimizer.step()
        scaler.update()
        self.average.update(self.budget.steps, is_invalid)
        self.budget.steps += 1
        self._consecutive_skips.add_(1).mul_(is_invalid)
        self._total_skips.add_(is_invalid)
        return {"loss": loss}

    @property
    def bad_steps(self) -> int:
        """How many of the last steps in a row were skipped. Reading this waits for the device."""
        return int(self._consecutive_skips) if self.was_initialized else 0

    @property
    def skipped_steps(self) -> int:
        """Since this process started. Reading this waits for the device."""
        return int(self._total_skips) if self.was_initialized else 0

    def raise_if_diverged(self) -> None:
        if (count := self.bad_steps) >= min(MAX_BAD_STEPS, self.budget.total_steps):
            raise UserError(
                f"the gradients were NaN or infinite for {count} steps in a row. Checkpoints in "
                f"{self.output_folder} are from before. Check the data, or lower learning_rate."
            )

    def backpropagate(self, batch: Json, scaler: torch.GradScaler) -> Tensor:
        try:
            return self._accumulate(batch, scaler)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"a batch of {self.batch_size} patches {self.configuration_manager.patch_size} does not "
                f"fit {self.device}. Plan with a lower -gpu_memory_target, or set a smaller patch_size."
            ) from error

    def _accumulate(self, batch: Json, scaler: torch.GradScaler) -> Tensor:
        """Sums the gradients of the micro-batches, and returns the batch's loss."""
        image, target = (self._to_device(batch[key]) for key in ("data", "target"))
        total = image.new_zeros((), dtype=torch.float32)
        for start in range(0, len(image), self.micro_batch):
            part = slice(start, start + self.micro_batch)
            own = [each[part] for each in target] if isinstance(target, list) else target[part]
            with self.network.no_sync() if self.is_ddp and part.stop < len(image) else nullcontext():
                with hardware.autocast(self.dtype, self.device):
                    loss = self.training_loss(image[part], own) * (len(image[part]) / len(image))
                scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def _to_device(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._to_device(item) for item in value]
        return value.to(self.device, non_blocking=True)

    def on_validation_epoch_start(self) -> None:
        self.average.switch(training=False)
        super().on_validation_epoch_start()

    def validation_step(self, batch: Json) -> Json:
        with hardware.autocast(self.dtype, self.device), disable_stock_autocast():
            return super().validation_step(batch)
