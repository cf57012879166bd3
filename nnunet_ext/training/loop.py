"""nnU-Net's loop, but until the budget is spent, and able to save or stop after any step."""

import random
import signal
import time
from contextlib import ExitStack
from time import perf_counter

import numpy as np
import torch
import torch.distributed as dist

from nnunet_ext.files import Json, explaining_full_disk
from nnunet_ext.plugin import ranks, signals
from nnunet_ext.plugin.workers import Workers
from nnunet_ext.progress import progress
from nnunet_ext.training.augmentation.loader import AugmentingLoader
from nnunet_ext.training.augmentation.workers import CropWorkers
from nnunet_ext.training.checkpoints import Checkpointing

SAVE_SECONDS = 300  # half of the ten minutes that a kill may cost, which leaves room for a slow step
POLL_STEPS = 10


class Looping(Checkpointing):
    supervising_ranks = staticmethod(ranks.supervising)

    def initialize(self) -> None:
        self._seed(0)
        super().initialize()

    def run_training(self) -> None:
        if self.is_finished_without_run_state():
            self.print_to_log_file("This run has finished.")
            return
        with ExitStack() as stack:
            self._stop_listener = stack.enter_context(signals.StopListener())
            stack.enter_context(explaining_full_disk(self.results.model))
            stack.callback(self.results.unlock)
            stack.callback(self._end_workers)
            self.on_train_start()
            if not self.budget.spent:
                self.warm_up()
                self._stop_listener.reinstall_handlers()
            self._started, self._saved = time.monotonic() - self.budget.seconds, self.budget.seconds
            while self.epoch_losses or not self.budget.spent:
                self._run_epoch()
            self.on_train_end()
            self._stop_if_asked(self._agree())

    def _install_exit_signal_handler(self) -> None:
        """nnU-Net 2.9 would replace our SIGUSR1 handler with one that exits with 0 at the epoch's end."""

    def warm_up(self) -> None:
        """Compiles before the clock starts, or a first run would get fewer steps than the next."""
        self.print_to_log_file("Warming up. That takes a minute or more if there is anything to compile.")
        buffers = [(buffer, buffer.clone()) for buffer in self.network.buffers()]
        self.network.train()
        self.backpropagate(next(self.dataloader_train), torch.GradScaler(enabled=False))
        self.optimizer.zero_grad()
        for buffer, before in buffers:  # a pass moves batch norm's statistics
            buffer.copy_(before)
        self.network.eval()
        with torch.no_grad():
            self.validation_step(next(self.dataloader_val))

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        if self.global_rank == 0:
            self.results.lock()
        try:
            with explaining_full_disk(self.results.fold):
                super().perform_actual_validation(save_probabilities)
        finally:
            self.results.unlock()

    def on_train_start(self) -> None:
        super().on_train_start()
        count = sum(parameter.numel() for parameter in self.network.parameters())
        limit = f" or {self.settings.minutes:g} minutes" if self.settings.minutes else ""
        self.print_to_log_file(f"{count:,} parameters in {self.dtype}, for {self.num_epochs} epochs{limit}.")

    def _run_epoch(self) -> None:
        self._open_epoch()
        self._train_epoch()
        self._validate_epoch()
        self.epoch_losses = []
        self.on_epoch_end()
        self._between_steps(save=True)

    def _open_epoch(self) -> None:
        """A checkpoint from within an epoch has logged a part of it. Only the first rate still holds."""
        log, epoch = self.logger.get_checkpoint(), self.current_epoch
        first_rate = log["lrs"][epoch:]
        for values in log.values():
            del values[epoch:]
        self.on_epoch_start()
        self.on_train_epoch_start()
        log["lrs"][epoch:] = first_rate or log["lrs"][epoch:]

    def _train_epoch(self) -> None:
        steps = range(len(self.epoch_losses), self.num_iterations_per_epoch)
        began, first, waited = perf_counter(), self.budget.steps, 0.0
        for _ in progress(steps, f"Epoch {self.current_epoch}", show=self.global_rank == 0):
            if self.budget.spent:
                break
            self._seed(self.budget.steps)
            asked = perf_counter()
            batch = next(self.dataloader_train)
            waited += getattr(self.dataloader_train, "wait_seconds", perf_counter() - asked)
            self.epoch_losses.append(torch.as_tensor(self.train_step(batch)["loss"], device=self.device))
            self._between_steps()
        self.on_train_epoch_end([{"loss": loss} for loss in torch.stack(self.epoch_losses).cpu().numpy()])
        seconds, memory = perf_counter() - began, ""
        if self.device.type == "cuda":
            memory = f", {torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB at most"
        self.print_to_log_file(
            f"{self.budget.steps} steps, {self.budget.progress:.0%} of the budget. "
            f"{60 * (self.budget.steps - first) / seconds:.1f} steps a minute, "
            f"{waited / seconds:.0%} waiting for data, {self.skipped_steps} skipped so far{memory}"
        )

    @torch.no_grad()
    def _validate_epoch(self) -> None:
        self.raise_if_diverged()
        self.on_validation_epoch_start()
        self._seed(self.budget.steps, 1)  # another stream than the next step's
        outputs = []
        for _ in range(self.num_val_iterations_per_epoch):
            outputs.append(self.validation_step(next(self.dataloader_val)))
            self._between_steps()
        self.on_validation_epoch_end([_copy_to_host(output) for output in outputs])

    def _seed(self, *moment: int) -> None:
        """From the step, so that a resumed run draws what the uninterrupted one would have."""
        entropy = [self.settings.seed, self.global_rank, *moment]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed)

    def _between_steps(self, *, save: bool = False) -> None:
        """Only every POLL_STEPS steps does this wait for a GPU, unless it saves."""
        self._stop_listener.reinstall_handlers()
        polls = save or self.device.type == "cpu" or self.budget.steps % POLL_STEPS == 0
        if polls:
            self.raise_if_diverged()
        elif self.is_ddp:
            return
        stop = self._agree()
        if (save or stop or self.budget.seconds - self._saved >= SAVE_SECONDS) and not self.bad_steps:
            self.save_latest()
            self._saved = self.budget.seconds
        self._stop_if_asked(stop)

    def _agree(self) -> int:
        """All ranks take the slowest one's clock and any one's signal, whose number this returns, or 0."""
        seconds, stop = time.monotonic() - self._started, max(self._stop_listener.received, default=0)
        if self.is_ddp:
            shared = torch.tensor([seconds, stop], dtype=torch.float64, device=self.device)
            dist.all_reduce(shared, dist.ReduceOp.MAX)
            seconds, stop = shared.tolist()
        self.budget.seconds = seconds
        return int(stop)

    def _stop_if_asked(self, stop: int) -> None:
        if not stop:
            return
        self._agree()  # the first rank to end takes the others with it, so wait for the one that saves
        name = signal.Signals(stop).name
        self.print_to_log_file(f"Stopped by {name} after {self.budget.steps} steps. --c continues the run.")
        raise signals.exit_for(stop)

    def on_train_end(self) -> None:
        self._end_workers()
        super().on_train_end()

    def _end_workers(self) -> None:
        for loader in (self.dataloader_train, self.dataloader_val):
            workers = loader.crops if isinstance(loader, AugmentingLoader) else loader
            if isinstance(workers, Workers):
                workers._finish()
            elif isinstance(workers, CropWorkers):
                workers.close()


def _copy_to_host(output: Json) -> Json:
    return {key: value.cpu().numpy() if torch.is_tensor(value) else value for key, value in output.items()}
