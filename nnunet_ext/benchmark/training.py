"""The jobs that train a fold, and that time a few of its steps."""

import os
import time
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

from nnunet_ext import paths
from nnunet_ext.benchmark.jobs import NOTES, Device, Pace, Run, Training
from nnunet_ext.benchmark.leaks import same_split
from nnunet_ext.benchmark.usage import noting_usage, usage_in
from nnunet_ext.checkpoint_files import get_run_state, read_checkpoint
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json

TIMED_STEPS = 5


def pace(job: Pace) -> Json:
    os.environ["nnUNet_compile"] = "false"  # noqa: SIM112  (compiling would take minutes)
    with TemporaryDirectory(dir=job.folder) as scratch:
        os.environ[paths.RESULTS] = scratch
        trainer = _trainer(job.run, job.fold, job.device)
        trainer.on_train_start()
        trainer.warm_up()
        trainer.network.train()
        started = time.monotonic()
        for _ in range(TIMED_STEPS):
            loss = trainer.train_step(next(trainer.dataloader_train))["loss"]
        float(loss)  # waits for the device
        seconds = (time.monotonic() - started) / TIMED_STEPS
        trainer.disable_checkpointing = True
        trainer.on_train_end()
    return {"seconds_per_step": seconds}


def train(job: Training) -> Json:
    """As nnUNetv2_train --c, but without its final validation: `predict` does that for all models alike."""
    (final,) = job.checkpoints
    notes = final.with_name(NOTES)
    if job.run and not final.exists():
        trainer = _trainer(job.run, job.fold, job.device)
        if not same_split(dict(zip(("train", "val"), trainer.do_split(), strict=True)), job.split):
            raise UserError("the splits have changed since this job was planned. Run the benchmark again.")
        with noting_usage(notes, job.device, split=job.split):
            maybe_load_checkpoint(trainer, continue_training=True, validation_only=False)
            trainer.run_training()
    return _summary(read_checkpoint(final, "Remove the fold to train it again.")) | {"usage": usage_in(notes)}


def _trainer(run: Run, fold: int | str, device: Device) -> Any:
    if device == "cuda":  # as nnUNetv2_train sets them
        torch.set_num_threads(1)
        torch.backends.cudnn.benchmark = True
    trainer = get_trainer_from_args(
        run.dataset, run.configuration, fold, run.trainer, run.plans, True, torch.device(device)
    )
    # A second for each epoch would come out of the budget, and most out of that of the fastest network.
    trainer.logger.plot_progress_png = lambda folder: None
    return trainer


def _summary(checkpoint: Json) -> Json:
    # nnU-Net's networks list a tensor under several names.
    weights = {
        tensor.data_ptr(): tensor.numel()
        for name, tensor in checkpoint["network_weights"].items()
        if tensor.is_floating_point() and ".running_" not in name
    }
    log, own = checkpoint["logging"], get_run_state(checkpoint)
    elapsed = np.cumsum(np.subtract(log["epoch_end_timestamps"], log["epoch_start_timestamps"]))
    seconds = own.get("seconds", elapsed[-1])  # ours count the time between epochs too
    return {
        "parameters": sum(weights.values()),
        "steps": own.get("steps"),
        "seconds": float(seconds),
        "epoch_seconds": (elapsed * seconds / elapsed[-1]).tolist(),
        **{key: list(map(float, log[key])) for key in ("train_losses", "mean_fg_dice")},
    }
