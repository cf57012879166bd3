"""How much memory a training step takes, and how to make it fit. No choice here changes the result."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import psutil
import torch
from torch import Tensor

from nnunet_ext import cgroups
from nnunet_ext.networks.base import Segmenter
from nnunet_ext.networks.recomputing import set_recomputing

GIGABYTE = 2**30
# docs/results.md compares the estimates from these with measured peaks.
FRAMEWORK_BYTES = GIGABYTE  # the CUDA context and cuDNN's workspaces
BYTES_PER_PARAMETER = 22  # weights, gradients, two moments and the average in fp32, and a 16-bit copy
OVERHEAD = 1.5  # over the kept activations: gradients in flight, what autocast keeps in fp32, and gaps
RECOMPUTED_SHARE = 0.3  # of all activations, that the largest block needs at once


class Cost(NamedTuple):
    fixed: float  # bytes
    per_voxel: float  # bytes, for each voxel of the batch

    @classmethod
    def of(cls, network: Segmenter, dtype: torch.dtype, *, recomputing: bool = False) -> Self:
        numbers = _activations(network, recomputing=False)
        if recomputing:
            numbers = _activations(network, recomputing=True) + RECOMPUTED_SHARE * numbers
        parameters = sum(parameter.numel() for parameter in network.parameters())
        return cls(FRAMEWORK_BYTES + BYTES_PER_PARAMETER * parameters, OVERHEAD * dtype.itemsize * numbers)

    def samples_within(self, memory: float, patch: Sequence[int]) -> int:
        return max(0, int((memory - self.fixed) // (self.per_voxel * math.prod(patch))))


def _activations(network: Segmenter, *, recomputing: bool) -> float:
    """How many numbers for each voxel a step keeps for its backward pass. Nothing is computed to find out."""
    probe, size = deepcopy(network).to("meta").train(), [4 * step for step in network.divisor]
    set_recomputing(probe, recomputing)
    kept = {}

    def note(tensor: Tensor) -> None:
        if tensor.is_floating_point():
            kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes() // tensor.element_size()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        probe.training_pass(torch.zeros(1, network.in_channels, *size, device="meta"))
    weights = {parameter.untyped_storage() for parameter in probe.parameters()}
    return sum(count for storage, count in kept.items() if storage not in weights) / math.prod(size)


class Fit(NamedTuple):
    micro_batch: int
    recomputing: bool


def fit(
    network: Segmenter, dtype: torch.dtype, patch: Sequence[int], batch: int, free: float, *, divisible: bool
) -> Fit:
    """Micro-batches come first, since they repeat no work. `divisible`: whether samples are independent."""
    sizes = [size for size in range(batch, 0, -1) if batch % size == 0] if divisible else [batch]
    for recomputing in (False, True):
        room = Cost.of(network, dtype, recomputing=recomputing).samples_within(free, patch)
        if fitting := [size for size in sizes if size <= room]:
            return Fit(fitting[0], recomputing)
    return Fit(sizes[-1], recomputing=True)  # the estimate is cautious, so this may still work


def free_bytes(device: torch.device) -> float:
    """What this process may use, counting the part of FRAMEWORK_BYTES that it holds already."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, cgroups.get_available_memory()) + FRAMEWORK_BYTES
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
    return min(free + torch.cuda.memory_reserved(device), allowed) + FRAMEWORK_BYTES / 2
