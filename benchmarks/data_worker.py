"""The CPU time that a data worker spends on one sample of nnU-Net's default 3-D patch: ours and nnU-Net's."""

import argparse
import contextlib
import os
import time
from pathlib import Path
from typing import Any

import psutil
import torch
from nnunetv2.run.run_training import get_trainer_from_args

import train_command
from gpu_data import prepare_dataset
from measure import machine

CPU = torch.device("cpu")


def measure_seconds(trainer_name: str, batch_count: int) -> tuple[float, float]:
    """For each sample, in the worker process and in the threads of the trainer that receive its batches."""
    with contextlib.redirect_stdout(None):
        trainer = get_trainer_from_args("1", "3d_fullres", 0, trainer_name, device=CPU)
        trainer.initialize()
        loaders = trainer.get_dataloaders()
    workers: Any = getattr(loaders[0], "crops", loaders[0])
    is_ours = workers is not loaders[0]
    worker = psutil.Process((workers._workers[0].process if is_ours else workers._processes[0]).pid)
    for _ in range(16):  # empties the queues, after which the one worker is the bottleneck
        next(workers)
    before = sum(worker.cpu_times()[:2]), time.process_time()
    for _ in range(batch_count):
        next(workers)
    after = sum(worker.cpu_times()[:2]), time.process_time()
    trainer.dataloader_train, trainer.dataloader_val = loaders
    trainer.disable_checkpointing = True
    with contextlib.redirect_stdout(None):
        trainer.on_train_end()
    sample_count = batch_count * trainer.batch_size
    print(f"{trainer_name}, {trainer.configuration_manager.patch_size}, {sample_count} samples:", end=" ")
    return (after[0] - before[0]) / sample_count, (after[1] - before[1]) / sample_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="at least five labelled BraTS cases, resampled to 1 mm")
    parser.add_argument("--batches", type=int, default=50)
    arguments = parser.parse_args()
    print(machine(CPU))
    torch.set_num_threads(1)
    with train_command.workspace():
        prepare_dataset(arguments.cases, small=False)
        os.environ["nnUNet_n_proc_DA"] = "1"  # noqa: SIM112
        worker_seconds = []
        for name in ("UNetRecipeTrainer", "nnUNetTrainer"):
            in_worker, in_trainer = measure_seconds(name, arguments.batches)
            print(f"{in_worker:.3f} s in the worker, {in_trainer:.3f} s in the trainer", flush=True)
            worker_seconds.append(in_worker)
    print(f"Our worker takes {worker_seconds[0] / worker_seconds[1]:.2f} of nnU-Net's time.")


if __name__ == "__main__":
    main()
