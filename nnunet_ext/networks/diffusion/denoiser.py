"""The image encoder and the denoising U-Net (the paper's figure 1)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nnunet_ext.networks.base import Geometry, Size, channels_last
from nnunet_ext.networks.layers import ConvUnit, conv, pointwise, upsample
from nnunet_ext.networks.recomputing import Recomputable

MAX_PERIOD = 10_000


def time_embedding(timesteps: Tensor, size: int) -> Tensor:
    """(B,) to (B, size): sines and cosines of geometrically spaced frequencies."""
    half = torch.arange(size // 2, device=timesteps.device, dtype=timesteps.dtype)
    angles = timesteps[:, None] * torch.exp(-math.log(MAX_PERIOD) * half / (size // 2))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class ResidualBlock(Recomputable):
    """Batch norm is local once trained, so a window of a tile gives nearly what the whole tile would."""

    def __init__(self, width: int, kernel: Size, time_size: int | None) -> None:
        super().__init__()
        self.first = ConvUnit(width, width, kernel, "batch")
        self.time = nn.Linear(time_size, width) if time_size else None
        self.second = ConvUnit(width, width, kernel, "batch")

    def compute(self, x: Tensor, time: Tensor | None) -> Tensor:
        return self.second(self.first(x, shift=self.time(time) if self.time else None), residual=x)


class Stage(nn.Module):
    """A layer that enters a level, what joins there from the side, and the level's residual blocks."""

    def __init__(
        self, entry: nn.Module, width: int, kernel: Size, blocks: int, time_size: int | None
    ) -> None:
        super().__init__()
        self.entry = entry
        self.blocks = nn.ModuleList(ResidualBlock(width, kernel, time_size) for _ in range(blocks))

    def forward(self, x: Tensor, joining: Tensor | None = None, time: Tensor | None = None) -> Tensor:
        x = self.entry(x)
        if joining is not None:
            x += joining
        for block in self.blocks:
            x = block(x, time)
        return x


class Denoiser(nn.Module):
    """Predicts the clean mask's logits from a noisy mask, the image and the timestep.

    `encode` does all the work that depends on the image alone, once for every step and sample.
    """

    def __init__(
        self, image_channels: int, mask_channels: int, geometry: Geometry, widths: Sequence[int], blocks: int
    ) -> None:
        super().__init__()
        kernels, strides = geometry.kernels, geometry.strides
        self.mask_channels, self.time_size = mask_channels, 4 * widths[0]

        def way_down(in_channels: int, time_size: int | None) -> nn.ModuleList:
            entries = [conv(in_channels, widths[0], kernels[0])]
            entries += [conv(widths[i], widths[i + 1], s, stride=s) for i, s in enumerate(strides)]
            return nn.ModuleList(
                Stage(e, widths[i], kernels[i], blocks, time_size) for i, e in enumerate(entries)
            )

        self.encoder = way_down(image_channels, None)
        # One convolution over the image joined to the noisy mask, as two whose results are added.
        self.image_entry = conv(image_channels, widths[0], kernels[0])
        self.down = way_down(mask_channels, self.time_size)
        self.up = nn.ModuleList(
            Stage(upsample(widths[i + 1], widths[i], stride), widths[i], kernels[i], blocks, self.time_size)
            for i, stride in enumerate(strides)
        )
        self.time = nn.Sequential(nn.Linear(self.time_size, self.time_size), nn.SiLU())
        # nnU-Net's fine-tuning knows output layers by this name.
        self.seg_layers = nn.ModuleList([pointwise(widths[0], mask_channels, geometry.dims)])

    def encode(self, image: Tensor) -> list[Tensor]:
        """(B, C, *size) to the features that join the U-Net at each level."""
        x, features = channels_last(image), []
        at_input = self.image_entry(x)
        for stage in self.encoder:
            features.append(x := stage(x))
        return [features[0] + at_input, *features[1:]]

    def forward(self, x_t: Tensor, timesteps: Tensor, features: Sequence[Tensor]) -> Tensor:
        """`timesteps` is (B,), or (1,) for the whole batch."""
        time = self.time(time_embedding(timesteps.to(x_t.dtype), self.time_size))
        x, skips = channels_last(x_t), []
        for stage, joining in zip(self.down, features, strict=True):
            skips.append(x := stage(x, joining, time))
        for stage, skip in zip(reversed(self.up), skips[-2::-1], strict=True):
            x = stage(x, skip, time)
        return self.seg_layers[0](x)
