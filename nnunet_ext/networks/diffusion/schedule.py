"""The forward process and its posterior (Ho et al., 2020), on a few of its 1,000 steps."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

TIMESTEPS = 1000
FIRST_BETA, LAST_BETA = 1e-4, 0.02


class Level(NamedTuple):
    timestep: int
    alpha_bar: float  # the product of (1 - beta) up to the timestep


def noise_levels(count: int) -> list[Level]:
    """Equally spaced steps of the linear schedule, both ends included, from clean to noisy."""
    alpha_bars = np.cumprod(1 - np.linspace(FIRST_BETA, LAST_BETA, TIMESTEPS))
    return [Level(t, float(alpha_bars[t])) for t in _spaced(TIMESTEPS, count)]


def sampling_path(levels: list[Level], steps: int) -> list[Level]:
    """`steps` of the levels that a model was trained on, from the noisiest down."""
    return [levels[-1 - index] for index in _spaced(len(levels), steps)]


def _spaced(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def add_noise(x_0: Tensor, alpha_bar: Tensor, noise: Tensor) -> Tensor:
    """Eq. 3."""
    return alpha_bar.sqrt() * x_0 + (1 - alpha_bar).sqrt() * noise


def posterior_sample(x_0: Tensor, x_t: Tensor, now: Level, then: Level, noise: Tensor) -> Tensor:
    """Draws from q(x_then | x_t, x_0), which is Eq. 5 for a network that predicts x_0."""
    alpha = now.alpha_bar / then.alpha_bar  # rebuilt from the ratio, as if the steps between did not exist
    beta = 1 - alpha
    on_x_0 = then.alpha_bar**0.5 * beta / (1 - now.alpha_bar)
    on_x_t = alpha**0.5 * (1 - then.alpha_bar) / (1 - now.alpha_bar)
    variance = beta * (1 - then.alpha_bar) / (1 - now.alpha_bar)
    return on_x_0 * x_0 + on_x_t * x_t + variance**0.5 * noise
