"""How much of a run is used up, and the learning rate that follows from it."""

from dataclasses import dataclass

from torch.optim import Optimizer

from nnunet_ext.settings.common import Settings

DECAY_POWER = 0.9  # nnU-Net's polynomial decay


@dataclass
class Budget:
    """A run ends with its epochs or its minutes, whichever run out first. nnU-Net calls this a scheduler."""

    settings: Settings
    optimizer: Optimizer
    steps: int = 0
    seconds: float = 0.0

    @property
    def total_steps(self) -> int:
        return self.settings.epochs * self.settings.iterations_per_epoch

    @property
    def progress(self) -> float:
        by_clock = self.seconds / (60 * self.settings.minutes) if self.settings.minutes else 0
        return min(1, max(self.steps / self.total_steps, by_clock))

    @property
    def spent(self) -> bool:
        return self.progress >= 1

    def rate(self) -> float:
        """Rises linearly through the warm-up, from above zero, and then decays to zero."""
        warmup, progress = self.settings.warmup, self.progress
        if progress < warmup:
            return self.settings.learning_rate * min(1, (progress + 1 / self.total_steps) / warmup)
        return self.settings.learning_rate * ((1 - progress) / (1 - warmup)) ** DECAY_POWER

    def step(self, epoch: int | None = None) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate()
