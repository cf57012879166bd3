"""Checkpoints that are whole, that hold all of a run's state, and that are checked before use."""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from nnunet_ext.checkpoint_files import (
    CHECKPOINT_FORMAT,
    compute_checksum,
    get_run_state,
    read_checkpoint,
    resolve_mirror_axes,
)
from nnunet_ext.checkpoint_paths import FINAL, LATEST, list_other_formats
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, atomic
from nnunet_ext.networks.base import unwrap
from nnunet_ext.plugin import versions
from nnunet_ext.settings.plans import SECTION
from nnunet_ext.training.held_out import HeldOutTrainer

_ADVICE = "Move it out of the directory: --c then takes the fold's next checkpoint, or starts anew."


class Checkpointing(HeldOutTrainer):
    # A loaded checkpoint without the run state. nnU-Net's converter and its hub strip that state.
    stripped_checkpoint: Path | None = None

    def initialize(self) -> None:
        super().initialize()
        self.save_every = sys.maxsize  # nnU-Net would save before it has noted a new best epoch
        self.epoch_losses: list[Tensor] = []  # of the steps of an epoch that has not ended yet
        # Store the run state in `optimizer_state["nnunet_ext"]`, which nnU-Net saves unchanged.
        self.optimizer.register_state_dict_post_hook(lambda _, state: self._add_run_state(state))
        self.optimizer.register_load_state_dict_pre_hook(lambda _, state: self._restore(state[SECTION]))
        self.optimizer.register_load_state_dict_post_hook(match_parameter_strides)

    def save_latest(self) -> None:
        self.current_epoch -= 1  # nnU-Net stores the epoch after this one as the one to go on with
        try:
            self.save_checkpoint(str(self.results.fold / LATEST))
        finally:
            self.current_epoch += 1

    def save_checkpoint(self, filename: str) -> None:
        self.average.switch(training=False)
        path = Path(filename).with_suffix(versions.CHECKPOINT_SUFFIX)
        if self.global_rank != 0 or self.disable_checkpointing:
            super().save_checkpoint(filename)
        elif not self.bad_steps or path.name == FINAL:
            # Under the final name, nnU-Net 2.9 would drop the optimizer state. It also does not fsync.
            with atomic(path) as temporary_path:
                versions.write_checkpoint(super().save_checkpoint, temporary_path)
            for outdated_path in list_other_formats(path):
                outdated_path.unlink(missing_ok=True)

    def load_checkpoint(self, filename_or_checkpoint: str) -> None:
        path = Path(filename_or_checkpoint)
        checkpoint = read_checkpoint(path, _ADVICE)
        made_with = checkpoint.get("init_args", {})
        found = checkpoint.get("trainer_name"), made_with.get("configuration"), str(made_with.get("fold"))
        if found != (type(self).__name__, self.configuration_name, str(self.fold)):
            raise UserError("{} is from another run: {}, {}, fold {}. {}".format(path, *found, _ADVICE))
        self.stripped_checkpoint = None if get_run_state(checkpoint) else path
        self._follow_checkpoint(path, made_with)
        if not self.was_initialized:
            self.initialize()
        self.restore_split(path, checkpoint)
        self.store_mirror_axes(resolve_mirror_axes(self.settings.mirror_axes, checkpoint))
        del checkpoint
        super().load_checkpoint(str(path))
        self.my_init_kwargs["plans"] = self.plans_manager.plans  # nnU-Net restores the checkpoint's
        self._check_extension(path)

    def _check_extension(self, path: Path) -> None:
        """Raises if the plans ask for a longer run and no step would follow."""
        raised = " and ".join(f"{key}={value}" for key, value in sorted(self.raised_budgets.items()))
        if raised and self.stripped_checkpoint:
            raise UserError(
                f"{path} has no optimizer state, so its run cannot extend to {raised}. "
                "Start a new run from it with -pretrained_weights."
            )
        if raised and self.budget.spent:
            key = "epochs" if self.budget.steps >= self.budget.total_steps else "minutes"
            raise UserError(
                f"{raised} adds no step, since the run in {path} has used its "
                f"{key}={getattr(self.settings, key)}. Raise {key} too, or validate with --val."
            )

    def is_finished_without_run_state(self) -> bool:
        """Without the step count, training would start again from these weights and overwrite them."""
        path = self.stripped_checkpoint
        if path and path.stem != Path(FINAL).stem:
            raise UserError(f"{path} has no optimizer state, so its run cannot continue. {_ADVICE}")
        return path is not None

    def _add_run_state(self, optimizer_state: Json) -> None:
        """The random state is no part of it, since each step derives its own from `steps`."""
        optimizer_state[SECTION] = {
            "format": CHECKPOINT_FORMAT,
            "steps": self.budget.steps,
            "seconds": self.budget.seconds,
            "trained_weights": self.average.aside,
            "seen_cases": sorted(self.seen_hashes),
            "epoch_losses": [float(loss) for loss in self.epoch_losses],
        }
        if self.global_rank == 0 and versions.CHECKPOINT_SUFFIX == ".safetensors":
            weights = unwrap(self.network).state_dict()
            optimizer_state[SECTION]["checksum"] = compute_checksum(weights, optimizer_state)

    def _restore(self, state: Json) -> None:
        self.budget.steps, self.budget.seconds = state["steps"], state["seconds"]
        self.average.restore(state["trained_weights"])
        self.epoch_losses = list(torch.tensor(state.get("epoch_losses", []), device=self.device))


def match_parameter_strides(optimizer: Optimizer) -> None:
    """Fused optimizers index a moment with its parameter's strides, and a loaded one may have others."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if torch.is_tensor(value) and value.ndim > 1 and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
