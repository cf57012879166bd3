"""The convolutional encoder branch (section 3.2.2)."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_ext.networks.base import Geometry, Size
from nnunet_ext.networks.hybrid_swin.tdsm import TDsM
from nnunet_ext.networks.layers import ConvUnit, Norm, pointwise
from nnunet_ext.networks.recomputing import Recomputable


class DilatedBlock(Recomputable):
    """Convolutions dilated by 1, 2 and 5 with two ReLUs between them, plus the input, then one more."""

    def __init__(self, in_channels: int, channels: int, kernel: Size, norm: Norm) -> None:
        super().__init__()
        self.dilated = nn.Sequential(
            ConvUnit(in_channels, channels, kernel, norm),
            ConvUnit(channels, channels, kernel, norm, dilation=2),
            ConvUnit(channels, channels, kernel, norm, dilation=5, relu=False),
        )
        same_width = in_channels == channels
        self.shortcut = (
            nn.Identity() if same_width else pointwise(in_channels, channels, len(kernel), bias=False)
        )
        self.last = ConvUnit(channels, channels, kernel, norm)

    def compute(self, x: Tensor) -> Tensor:
        return self.last(self.dilated(x).add_(self.shortcut(x)))


class CNNBranch(nn.Module):
    def __init__(
        self, in_channels: int, widths: Sequence[int], geometry: Geometry, *, norm: Norm, tdsm: bool
    ) -> None:
        super().__init__()
        self.blocks, self.downs = nn.ModuleList(), nn.ModuleList()
        for level, stride in enumerate(geometry.strides):
            width, kernel = widths[level], geometry.kernels[level]
            self.blocks.append(DilatedBlock(width if level else in_channels, width, kernel, norm))
            self.downs.append(TDsM(width, widths[level + 1], kernel, stride, triple=tdsm))

    def forward(self, x: Tensor) -> list[Tensor]:
        """One map (B, widths[level], *size) for each level: the blocks' outputs, then the last TDsM's."""
        maps = []
        for block, down in zip(self.blocks, self.downs, strict=True):
            maps.append(block(x))
            x = down(maps[-1])
        return [*maps, x]
