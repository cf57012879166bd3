"""Where a network looks: nnU-Net's tiles, mirrors and weights, and windows within those tiles."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window
from torch import Tensor

from nnunet_ext.evaluation.overlap import Box
from nnunet_ext.networks.base import Size


class Tile(NamedTuple):
    corner: Size  # in the volume
    window: Box  # the part of the tile to predict, counted from its corner

    @property
    def box(self) -> Box:
        return tuple(slice(c + w.start, c + w.stop) for c, w in zip(self.corner, self.window, strict=True))

    @property
    def shape(self) -> Size:
        return tuple(w.stop - w.start for w in self.window)


class View(NamedTuple):
    """A tile as the network sees it: with two axes if the patch has two, and mirrored."""

    tile: Tile
    dims: int
    mirror: Size  # axes, counted from a tensor's end

    def of_volume(self, volume: Tensor) -> Tensor:
        return volume[:, *self.tile.box].reshape(-1, *self.tile.shape[-self.dims :]).flip(self.mirror)

    def of_patch(self, patch: Tensor) -> Tensor:
        return patch[:, *self.tile.window[-self.dims :]].flip(self.mirror)


@dataclass(frozen=True)
class Tiling:
    patch: Size  # with two axes, the volume is taken slice by slice along its first
    step: float
    mirror_axes: Size  # of the patch
    gaussian: bool = True

    @property
    def mirrors(self) -> list[Size]:
        """Each followed by its opposite, so that the first few already differ as much as they can."""
        axes = [axis - len(self.patch) for axis in self.mirror_axes]
        some = [c for count in range(len(axes) + 1) for c in itertools.combinations(axes, count)]
        return list(dict.fromkeys(m for c in some for m in (c, tuple(a for a in axes if a not in c))))

    @property
    def extent(self) -> Size:
        return (1, *self.patch)[-3:]

    def pad(self, volume: Tensor) -> tuple[Tensor, Box]:
        """Centres a volume (C, D, H, W) in one that holds a tile. Also returns where it lies in there."""
        short = [max(0, e - n) for e, n in zip(self.extent, volume.shape[1:], strict=True)]
        padding = [side for s in reversed(short) for side in (s // 2, s - s // 2)]
        inside = tuple(slice(s // 2, s // 2 + n) for s, n in zip(short, volume.shape[1:], strict=True))
        return F.pad(volume, padding), inside

    def tiles(self, size: Sequence[int]) -> list[Tile]:
        starts = compute_steps_for_sliding_window(size[-len(self.patch) :], self.patch, self.step)
        whole = tuple(slice(0, e) for e in self.extent)
        return [Tile(corner, whole) for corner in itertools.product(*[range(size[0]), *starts][-3:])]

    def tiles_around(self, wanted: Tensor, context: int | None, divisor: Size) -> list[Tile]:
        """The tiles that hold a wanted voxel, each cut down to those voxels and `context` more on every side.

        Windows start on multiples of `divisor`, so that a network's strides fall as on the whole tile.
        """
        tiles = []
        wanted = wanted.cpu()
        for tile in self.tiles(wanted.shape):
            part = wanted[tile.box]
            if not part.any():
                continue
            window = []
            for axis, (extent, step) in enumerate(zip(self.extent, (1, *divisor)[-3:], strict=True)):
                found = part.movedim(axis, 0).flatten(1).any(1).nonzero()
                margin = extent if context is None else context
                start = max(0, int(found[0]) - margin) // step * step
                window.append(
                    slice(start, min(extent, math.ceil((int(found[-1]) + 1 + margin) / step) * step))
                )
            tiles.append(Tile(tile.corner, tuple(window)))
        return tiles

    def views(self, tiles: Sequence[Tile], mirrors: int | None = None) -> list[View]:
        """Every tile under the first `mirrors` mirrors, or under all."""
        return [View(tile, len(self.patch), mirror) for tile in tiles for mirror in self.mirrors[:mirrors]]

    def profiles(self, device: torch.device) -> list[Tensor]:
        """For each axis, a Gaussian with a deviation of an eighth of the patch, to favour its centre."""
        distances = ((torch.arange(n, device=device) - n // 2) / (n / 8) for n in self.extent)
        return [torch.exp(-0.5 * self.gaussian * distance**2) for distance in distances]

    def weights(self, device: torch.device) -> Tensor:
        return torch.einsum("i,j,k->ijk", *self.profiles(device))


def batches(views: Sequence[View], voxels: int) -> Iterator[list[View]]:
    """Of one shape each, and with at most so many voxels, or one view."""
    by_shape = defaultdict(list)
    for view in views:
        by_shape[view.tile.shape].append(view)
    for shape, alike in by_shape.items():
        size = max(1, voxels // math.prod(shape))
        yield from (alike[start : start + size] for start in range(0, len(alike), size))
