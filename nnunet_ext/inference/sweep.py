"""One pass of a network over a volume: all folds, tiles and mirrors, averaged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext import hardware
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.overlap import Box
from nnunet_ext.inference.tiles import Tiling, View, batches
from nnunet_ext.networks.base import batch_voxels
from nnunet_ext.progress import progress
from nnunet_ext.settings.common import Precision

_PARAMETERS_PER_VOXEL = 200  # at most, or a batch would spend its time fetching a wide network's weights
Weights = Mapping[str, Tensor]
Predict = Callable[[Tensor, list[View]], Tensor]  # a batch of images and their views, to (B, K, *size)


class _WeightedSum:
    """Of predictions (K, D, H, W), in fp32. It starts with `prior` at the weight `trust`."""

    def __init__(self, prior: Tensor, trust: float, size: torch.Size, tile_weights: Tensor) -> None:
        self.tile_weights = tile_weights
        try:
            self._allocate(prior, trust, size)
        except torch.OutOfMemoryError:
            self.tile_weights = tile_weights.cpu()
            self._allocate(prior.cpu(), trust, size)

    def _allocate(self, prior: Tensor, trust: float, size: torch.Size) -> None:
        self.weight = self.tile_weights.new_full(size, trust)
        self.total = prior * self.weight

    def move_to_cpu(self) -> None:
        self.total, self.weight, self.tile_weights = (
            self.total.cpu(),
            self.weight.cpu(),
            self.tile_weights.cpu(),
        )

    def add(self, views: Sequence[View], predictions: Tensor) -> None:
        for (tile, _, mirror), prediction in zip(views, predictions.to(self.total.device), strict=True):
            upright = prediction.float().contiguous().flip(mirror).reshape(-1, *tile.shape)
            self.total[:, *tile.box].addcmul_(upright, self.tile_weights[tile.window])
            self.weight[tile.box].add_(self.tile_weights[tile.window])

    def compute_mean(self, prior: Tensor) -> Tensor:
        """Overwrites the sum. `prior` fills in the voxels without weight."""
        mean = self.total.div_(self.weight)
        return torch.where(self.weight > 0, mean, prior.to(mean.device), out=mean)


@dataclass(frozen=True)
class Sweep:
    network: nn.Module
    folds: Sequence[Weights]  # none means the network's present weights
    volume: Tensor  # (C, D, H, W), padded to hold a tile
    inside: Box  # where the unpadded volume lies
    tiling: Tiling
    dtype: torch.dtype
    show_progress: bool

    def __call__(
        self, predict: Predict, views: Sequence[View], prior: Tensor, description: str, trust: float = 0
    ) -> Tensor:
        """The weighted mean (K, D, H, W) of `predict`.

        `prior` fills in what no view reaches, and elsewhere joins the mean with the weight `trust`.
        """
        device, trust = self.volume.device, trust * (len(self.folds) or 1)
        sums = _WeightedSum(prior, trust, self.volume.shape[1:], self.tiling.weights(device))
        parameters = sum(parameter.numel() for parameter in self.network.parameters())
        voxels = max(batch_voxels(device), parameters // _PARAMETERS_PER_VOXEL)
        work = [(fold, batch) for fold in self.folds or [{}] for batch in batches(views, voxels)]
        loaded, max_views = None, len(views)
        for done, (fold, remaining) in enumerate(progress(work, description, show=self.show_progress)):
            if done < 2 and device.type == "cpu":  # the first batch's caches split the heap's gaps anew
                hardware.release_free_memory()
            if fold and fold is not loaded:
                self.network.load_state_dict(loaded := fold)
            while remaining:
                batch = remaining[:max_views]
                if (predictions := self._try_predict(predict, batch)) is not None:
                    sums.add(batch, predictions)
                    remaining, predictions = remaining[len(batch) :], None
                elif len(batch) > 1:
                    max_views = len(batch) // 2
                elif not sums.total.is_cpu:
                    sums.move_to_cpu()
                else:
                    raise UserError(
                        f"one patch of {self.tiling.patch} does not fit the free memory of {device}."
                    )
        if not sums.total.isfinite().all():
            raise UserError(
                f"the network gave NaN or infinite values in {self.dtype}. Its weights may be damaged."
            )
        return sums.compute_mean(prior)

    def _try_predict(self, predict: Predict, batch: list[View]) -> Tensor | None:
        """None if the device ran out of memory."""
        with suppress(torch.OutOfMemoryError), hardware.autocast(self.dtype, self.volume.device):
            return predict(torch.stack([view.of_volume(self.volume) for view in batch]), batch)
        return None

    def unpadded(self, result: Tensor) -> Tensor:
        return result[:, *self.inside].cpu()


@contextmanager
def sweeping(
    network: nn.Module,
    volume: Tensor,
    tiling: Tiling,
    *,
    precision: Precision = "auto",
    folds: Sequence[Weights] = (),
    show_progress: bool = False,
) -> Iterator[Sweep]:
    """Readies `network` and the machine for passes over a volume (C, D, H, W), on the network's device."""
    device = next(network.parameters()).device
    if device.type == "cpu":
        hardware.prepare_cpu()
    if not volume.isfinite().all():
        raise UserError("the scans hold NaN or infinite values.")
    if len(folds) == 1:
        network.load_state_dict(folds[0])
        folds = ()
    dtype = hardware.compute_dtype(precision, device)
    with torch.inference_mode(), configure_cudnn(dtype):
        padded, inside = tiling.pad(volume.to(device, torch.float32))
        yield Sweep(network.eval(), folds, padded, inside, tiling, dtype, show_progress)


@contextmanager
def configure_cudnn(dtype: torch.dtype) -> Iterator[None]:
    """Not `cudnn.flags`, which also sets TF32, and raises once a caller has set `fp32_precision`."""
    cudnn: Any = torch.backends.cudnn
    previous = cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision
    # The timed search picks other kernels from run to run, and would start again for each window's shape.
    cudnn.benchmark, cudnn.deterministic = False, True
    if dtype == torch.float32:
        cudnn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision = previous
