"""The hierarchical feature alignment decoder (section 3.2.3)."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.layers import ConvUnit, Norm, pointwise, upsample
from nnunet_ext.networks.recomputing import Recomputable


class Block(Recomputable, nn.Sequential):
    def compute(self, *joining: Tensor) -> Tensor:
        return self[1](self[0](*joining))


class Decoder(nn.Module):
    """From the deepest level up: join, a block, times MScAM's attention, up-sample.

    `joined[level]` counts the encoder channels that enter at a level. The finest `heads` levels get an
    output layer; nnU-Net's fine-tuning knows these by the name `seg_layers`.
    """

    def __init__(
        self,
        joined: Sequence[int],
        widths: Sequence[int],
        out_channels: int,
        geometry: Geometry,
        *,
        norm: Norm,
        heads: int,
    ) -> None:
        super().__init__()
        self.deep_supervision = False
        self.blocks = nn.ModuleList()
        for level, (width, kernel) in enumerate(zip(widths, geometry.kernels, strict=True)):
            from_below = width if level < len(geometry.strides) else 0
            first = ConvUnit(from_below + joined[level], width, kernel, norm)
            self.blocks.append(Block(first, ConvUnit(width, width, kernel, norm)))
        self.ups = nn.ModuleList(
            upsample(widths[level + 1], widths[level], stride)
            for level, stride in enumerate(geometry.strides)
        )
        self.seg_layers = nn.ModuleList(pointwise(w, out_channels, geometry.dims) for w in widths[:heads])

    def forward(self, features: list[list[Tensor]], attention: dict[int, Tensor]) -> Tensor | list[Tensor]:
        """Takes each level's encoder maps off `features`, so that they are freed as soon as they are used."""
        heads = len(self.seg_layers) if self.deep_supervision else 1
        logits: list[Tensor] = []
        for level in reversed(range(len(self.blocks))):
            x = self.blocks[level](*features.pop())
            if level in attention:
                x = x * attention.pop(level)
            if level < heads:
                logits.insert(0, self.seg_layers[level](x))
            if level > 0:
                features[-1].insert(0, self.ups[level - 1](x))
        return logits if self.deep_supervision else logits[0]
