"""MScAM, the multimodal sequence-interacted cross-attention module (section 3.2.1)."""

import torch
from torch import Tensor, nn

from nnunet_ext.networks.base import Size, channels_last
from nnunet_ext.networks.layers import conv
from nnunet_ext.networks.recomputing import Recomputable

REDUCTION = 8
SPATIAL_KERNEL = 7


class MScAM(Recomputable):
    def __init__(self, channels: int, kernel: Size) -> None:
        super().__init__()
        hidden = max(channels // REDUCTION, 4)
        self.mlp = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
        self.conv = conv(2, 1, tuple(SPATIAL_KERNEL if k > 1 else 1 for k in kernel), bias=True)

    def compute(self, *maps: Tensor) -> Tensor:
        """From each stem's map (B, C, *size) at one scale, the attention A of the same shape."""
        f = maps[0] * maps[1] if len(maps) == 2 else maps[0]  # Eq. 1
        f = f.movedim(1, -1)
        space = tuple(range(1, f.ndim - 1))

        by_channel = self.mlp(f.mean(space, keepdim=True)) + self.mlp(f.amax(space, keepdim=True))
        f_c = by_channel.sigmoid() * f  # Eq. 2

        pooled = channels_last(torch.stack([f_c.mean(-1), f_c.amax(-1)], dim=1))
        f_s = self.conv(pooled).movedim(1, -1).sigmoid() * f  # Eq. 3

        return (f_s + f).sigmoid().movedim(-1, 1)  # Eq. 4, with F_S as in the prose
