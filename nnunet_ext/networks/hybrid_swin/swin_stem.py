"""One stem of the dual-stem Swin Transformer branch (section 3.2.1). Tokens are (B, *size, C)."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from nnunet_ext.networks.base import Size, runs_eagerly_on_cpu
from nnunet_ext.networks.hybrid_swin.attention import WindowAttention
from nnunet_ext.networks.recomputing import Recomputable, recomputed

_TOKENS_PER_CHUNK = 4096  # so that the MLP's hidden layer stays in a CPU's cache
_FEW_NUMBERS = 1 << 19  # in a map whose MLP keeps only 20 MB


class SwinBlock(Recomputable):
    def __init__(self, channels: int, heads: int, window: int, dims: int, *, shifted: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(channels)
        self.attention = WindowAttention(channels, heads, window, window // 2 if shifted else 0, dims)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 4 * channels),
            nn.GELU(),
            nn.Linear(4 * channels, channels),
        )

    def compute(self, x: Tensor) -> Tensor:
        tokens = (x + self.attention(self.attention_norm(x))).flatten(0, -2)
        chunks = tokens.split(_TOKENS_PER_CHUNK) if runs_eagerly_on_cpu(x) else [tokens]
        # The MLP would keep over half of the block's activations, and is cheap to repeat.
        keeps = self.recomputes or (x.is_cpu and x.numel() <= _FEW_NUMBERS)
        mlp = self.mlp if keeps else partial(recomputed, self.mlp, self.mlp)
        return torch.cat([chunk + mlp(chunk) for chunk in chunks]).view(x.shape)


class PatchMerging(nn.Module):
    """Makes one token of each `stride`-sized patch. Without the norm, this is the patch embedding."""

    def __init__(self, in_channels: int, out_channels: int, stride: Size, *, norm: bool = True) -> None:
        super().__init__()
        self.stride = stride
        joined = in_channels * math.prod(stride)
        self.norm = nn.LayerNorm(joined) if norm else nn.Identity()
        self.project = nn.Linear(joined, out_channels, bias=not norm)

    def forward(self, x: Tensor) -> Tensor:
        for axis, step in enumerate(self.stride, start=1):
            x = x.unflatten(axis, (-1, step)).movedim(axis + 1, -2)
        return self.project(self.norm(x.flatten(len(self.stride) + 1)))


class SwinStem(nn.Module):
    """Maps an image to one map for each stride: the embedding, then the result of each stage and merge."""

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        strides: Sequence[Size],
        *,
        depths: Sequence[int],
        window: int,
        head_size: int,
    ) -> None:
        super().__init__()
        dims = len(strides[0])
        self.stages = nn.ModuleList([PatchMerging(in_channels, widths[0], strides[0], norm=False)])
        for stage, (width, next_width) in enumerate(itertools.pairwise(widths)):
            blocks = [
                SwinBlock(width, width // head_size, window, dims, shifted=index % 2 == 1)
                for index in range(depths[stage])
            ]
            self.stages.append(nn.Sequential(*blocks, PatchMerging(width, next_width, strides[stage + 1])))

    def forward(self, image: Tensor) -> list[Tensor]:
        """(B, C, *size) to maps (B, widths[i], *size of level i + 1)."""
        x, maps = image.movedim(1, -1), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x.movedim(-1, 1))
        return maps
