"""The reverse process, and the noise that drives it."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.networks.diffusion.schedule import Level, posterior_sample


def sample(
    denoise: Callable[[Tensor, int], Tensor],
    clean: Callable[[Tensor], Tensor],
    path: Sequence[Level],
    noise: Callable[[int], Tensor],
) -> Tensor:
    """Ancestral sampling (Ho et al., 2020, algorithm 2) from pure noise. Returns the last step's logits.

    `denoise(x_t, timestep)` gives logits, `clean` turns them into a mask in [-1, 1], and `noise(step)` is
    a standard normal draw.
    """
    x_t = noise(0)
    for step, (now, then) in enumerate(itertools.pairwise(path), start=1):
        x_t = posterior_sample(clean(denoise(x_t, now.timestep)), x_t, now, then, noise(step))
    return denoise(x_t, path[-1].timestep)


def seeded_noise(key: Sequence[int], shape: Sequence[int], device: torch.device) -> Tensor:
    """A draw that depends on `key` alone, so on no earlier draw, batch, case or worker."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    return torch.randn(*shape, generator=torch.Generator(device).manual_seed(seed), device=device)
