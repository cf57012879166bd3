"""Which tokens attend to each other.

Swin pads a map to whole windows, rolls it, and masks the pairs that padding or rolling brought together.
What the masks leave is a tiling with smaller windows along the borders. We list those windows directly,
grouped by shape, so attention needs no mask and spends nothing on padding.
"""

import itertools
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nnunet_ext.networks.base import Size


class Group(NamedTuple):
    tokens: Tensor  # (windows, *sides): each token's place among the flattened (B, *size)
    offsets: Tensor  # (n, n): the row of the position-bias table for each pair of a window's n tokens


class Windows(NamedTuple):
    """As in Swin, an axis that fits in one window is not shifted."""

    shape: Size  # of the tokens: (B, *size)
    window: int
    shift: int
    device: torch.device

    def by_shape(self) -> list[Group]:
        return _groups(self)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # or a layout made for a prediction could not serve in training
def _groups(windows: Windows) -> list[Group]:
    (batch, *size), window, shift, device = windows
    groups = []
    for cuts in itertools.product(*[_cuts(n, window, shift if n > window else 0) for n in size]):
        corners, within = torch.arange(batch), torch.tensor(0)
        for n, (length, starts) in zip(size, cuts, strict=True):
            corners = (corners[:, None] * n + torch.tensor(starts)).flatten()
            within = within[..., None] * n + torch.arange(length)
        tokens = corners.view(-1, *[1] * len(size)) + within
        groups.append(Group(tokens.to(device), _offsets(within.shape, window, device)))
    return groups


@lru_cache(maxsize=512)
@torch.inference_mode(False)
def _offsets(sides: Size, window: int, device: torch.device) -> Tensor:
    position = torch.tensor(0)
    for length in sides:
        position = position[..., None] * (2 * window - 1) + torch.arange(length)
    position = position.flatten()
    return (position[:, None] - position + table_rows(window, len(sides)) // 2).to(device)


def _cuts(n: int, window: int, shift: int) -> list[tuple[int, list[int]]]:
    """The windows along one axis: each length that occurs, and where the windows of that length start."""
    edges = [0, *range(shift or window, n, window), n]
    starts: dict[int, list[int]] = {}
    for start, stop in itertools.pairwise(edges):
        starts.setdefault(stop - start, []).append(start)
    return list(starts.items())


def table_rows(window: int, dims: int) -> int:
    return (2 * window - 1) ** dims
