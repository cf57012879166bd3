"""The diffusion method as a plain loop: the baseline of the benchmark, and the reference of the tests.

One whole tile, mirror, sample and step at a time, channels-first, with the image encoded at each step.
It shares with the product only the layers, the weights, the noise and the fusion rule.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.inference.tiles import Tile, Tiling
from nnunet_ext.networks.diffusion import DiffusionSegmenter, fusion
from nnunet_ext.networks.diffusion.denoiser import Denoiser
from nnunet_ext.networks.diffusion.sampler import seeded_noise


def plain_sample(
    network: DiffusionSegmenter, denoiser: Denoiser, image: Tensor, number: int, mirror: Sequence[int]
) -> Tensor:
    """One sample's logits for an image (C, *patch)."""
    design = network.design
    alpha_bars = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    trained = np.linspace(0, 999, design.noise_levels).round().astype(int)[::-1]
    timesteps = trained[np.linspace(0, len(trained) - 1, design.steps).round().astype(int)]
    softmax = denoiser is network.classes and "background" in network.outputs

    def noise(step: int) -> Tensor:
        shape = (denoiser.mask_channels, *image.shape[1:])
        return (
            seeded_noise((design.noise_seed, number, step), shape, image.device).to(image).flip(mirror)[None]
        )

    x = noise(0)
    for step, t in enumerate(timesteps):
        logits = denoiser(x, torch.tensor([t], device=x.device), denoiser.encode(image.flip(mirror)[None]))
        if step + 1 < len(timesteps):
            x_0 = 2 * (logits.softmax(1) if softmax else logits.sigmoid()) - 1
            now, then = alpha_bars[t], alpha_bars[timesteps[step + 1]]
            beta = 1 - now / then
            mean = (np.sqrt(then) * beta * x_0 + np.sqrt(1 - beta) * (1 - then) * x) / (1 - now)
            x = mean + np.sqrt(beta * (1 - then) / (1 - now)) * noise(step + 1)
    return logits[0].flip(mirror)


@torch.inference_mode()
def plain_loop(
    network: DiffusionSegmenter, volume: Tensor, tiling: Tiling, tiles: list[Tile] | None = None
) -> Tensor:
    """Logits (K, D, H, W) for a volume (C, D, H, W), over all tiles unless given some."""
    design = network.design
    padded, inside = tiling.pad(volume)
    total = padded.new_zeros(network.out_channels + 1, *padded.shape[1:])
    weight = torch.zeros_like(total[0])
    gaussian = tiling.weights(volume.device)
    axes = [axis - len(tiling.patch) for axis in tiling.mirror_axes]
    for tile in tiles or tiling.tiles(padded.shape[1:]):
        image = padded[:, *tile.box].reshape(-1, *tiling.patch)
        for flipped in itertools.product((False, True), repeat=len(axes)):
            mirror = list(itertools.compress(axes, flipped))
            logits = plain_sample(network, network.classes, image, 0, mirror)
            et = torch.zeros_like(logits[:1])
            for number in range(1, design.et_samples + 1) if design.refine else ():
                et += plain_sample(network, network.et, image[network.et_channels], number, mirror).sigmoid()
            total[:, *tile.box] += (
                torch.cat([logits, et / design.et_samples]).view(-1, *tile.shape) * gaussian
            )
            weight[tile.box] += gaussian
    mean = (total / weight)[:, *inside]
    return fusion.fuse(mean[:-1], network.outputs, mean[-1] if design.refine else None, design.et_weight)
