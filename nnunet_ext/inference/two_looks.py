"""The `fast` preset: one look at everything, then a few more where that found tumour."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.inference.sweep import Sweep
from nnunet_ext.inference.tiles import Tile, Tiling, View
from nnunet_ext.networks.base import Size

SUSPICION = 0.1  # the tumour probability that earns a second look
# The second look's share of the views that `exact` takes: the least, and the most while it costs little.
LEAST, MOST = 1 / 20, 1 / 6
CHEAP_VOXELS = 3 * 128**3
TRUST = 0.001  # the first look's weight, where that of a tile's centre is 1


@dataclass(frozen=True)
class TwoLooks:
    exclusive: bool  # whether the outputs are classes, the background first, rather than regions
    divisor: Size | None  # of the sizes that the network takes; None if it takes only its patch

    def logits(self, sweep: Sweep, nowhere: Tensor) -> Tensor:
        def predict(images: Tensor, _: list[View]) -> Tensor:
            return sweep.network(images)

        coarse = Tiling(self._fitted(sweep.tiling.patch, sweep.volume.shape[1:]), 1, ())
        padded, inside = coarse.pad(sweep.volume)
        glance = replace(sweep, volume=padded, tiling=coarse)
        views = coarse.views(coarse.tiles(padded.shape[1:]))
        first = glance(predict, views, nowhere, "Looking")[:, *inside]
        tumour = 1 - first.softmax(0)[0] if self.exclusive else first.amax(0).sigmoid()
        exact = len(sweep.tiling.views(sweep.tiling.tiles(tumour.shape)))
        cheap = CHEAP_VOXELS // math.prod(sweep.tiling.patch)
        count = max(1, round(LEAST * exact), min(round(MOST * exact), cheap))
        return sweep(
            predict, _best_views(sweep.tiling, tumour > SUSPICION, count), first, "Looking again", TRUST
        )

    def _fitted(self, patch: Size, size: Size) -> Size:
        """The tile that covers the volume with the least work, without overlap.

        It stays near the patch, on whose size instance norm's statistics depend, and takes no more memory.
        """
        if self.divisor is None:
            return patch
        size = size[-len(patch) :]
        sides = [
            range(math.ceil(0.75 * p / d) * d, math.ceil(min(1.5 * p, max(n, p)) / d) * d + 1, d)
            for p, n, d in zip(patch, size, self.divisor, strict=True)
        ]
        tiles = [tile for tile in itertools.product(*sides) if math.prod(tile) <= math.prod(patch)]
        return min(tiles, key=lambda tile: (np.prod(np.ceil(np.divide(size, tile)) * tile), -math.prod(tile)))


def _best_views(tiling: Tiling, wanted: Tensor, count: int) -> list[View]:
    """Places one tile after another where it adds most weight to the wanted voxels that have least."""
    # A grid of 16 steps to a patch is fine enough to place tiles by.
    steps = [max(1, extent // 16) for extent in tiling.extent]
    need = torch.nn.functional.max_pool3d(wanted[None].float(), steps, ceil_mode=True)[0].cpu()
    starts, reach = [], []  # for each axis: where a tile may start, and the weight that it gives each step
    for profile, step, n in zip(tiling.profiles(need.device), steps, wanted.shape, strict=True):
        starts.append(sorted({*range(0, n - len(profile), step), n - len(profile)}))
        reach.append(torch.zeros(len(starts[-1]), n))
        for row, start in zip(reach[-1], starts[-1], strict=True):
            row[start : start + len(profile)] = profile
        reach[-1] = reach[-1][:, ::step]

    views, weight = [], torch.full_like(need, TRUST)
    whole = tuple(slice(0, extent) for extent in tiling.extent)
    mirrors = itertools.cycle(tiling.mirrors[1:] + tiling.mirrors[:1])  # the first look had no mirror
    for _ in range(count if need.any() else 0):
        gain = torch.einsum("ijk,ai,bj,ck->abc", need / weight.sqrt(), *(r.sqrt() for r in reach))
        best = np.unravel_index(int(gain.argmax()), gain.shape)
        weight += torch.einsum("i,j,k->ijk", *(r[index] for r, index in zip(reach, best, strict=True)))
        corner = tuple(axis[index] for axis, index in zip(starts, best, strict=True))
        views.append(View(Tile(corner, whole), len(tiling.patch), next(mirrors)))
    return views
