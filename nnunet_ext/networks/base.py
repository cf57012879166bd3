"""What every network of ours offers to the trainer, the planner and the predictor."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from nnunet_ext.kernels.cuda.selection import can_launch_triton

Size = tuple[int, ...]


@dataclass(frozen=True)
class Geometry:
    """How a network steps down. Level 0 is the input's grid; `strides[i]` leads from level i to i + 1."""

    strides: tuple[Size, ...]
    kernels: tuple[Size, ...]  # one for each level, so one more than the strides

    @classmethod
    def isotropic(cls, dims: int, steps: int) -> Self:
        return cls(((2,) * dims,) * steps, ((3,) * dims,) * (steps + 1))

    @property
    def dims(self) -> int:
        return len(self.kernels[0])

    @property
    def divisor(self) -> Size:
        """Each axis of an input must be a multiple of this."""
        return tuple(np.prod(self.strides, axis=0).tolist())


class Segmenter(nn.Module):
    """In eval mode, `forward` maps an image (B, C, *size) to logits (B, K, *size)."""

    def __init__(self, geometry: Geometry, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.geometry, self.in_channels, self.out_channels = geometry, in_channels, out_channels
        self.divisor = geometry.divisor

    def prepare(self, image: Tensor) -> Tensor:
        """Checks the image's shape, and returns it channels-last."""
        size = tuple(image.shape[2:])
        if len(size) != len(self.divisor) or any(n % d for n, d in zip(size, self.divisor, strict=True)):
            raise ValueError(f"the image's size {size} must be a multiple of {self.divisor}")
        return channels_last(image)

    def supervise_deeply(self, enabled: bool) -> None:
        """Makes `forward` return logits at several scales, if the network has outputs for them."""

    def training_pass(self, image: Tensor) -> object:
        """Runs all that a training step keeps activations for."""
        return self(image)


def memory_format(dims: int) -> torch.memory_format:
    return torch.channels_last_3d if dims == 3 else torch.channels_last


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=memory_format(x.ndim - 2))


def batch_voxels(device: torch.device) -> int:
    """How many voxels to predict at once: on a CPU what stays in the cache, on a GPU what keeps it busy."""
    return 1 << 16 if device.type == "cpu" else 1 << 23


def runs_eagerly_on_cpu(x: Tensor) -> bool:
    """Whether our hand-written CPU paths apply. CUDA and the compiler do better with the plain operators."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def supports_numba(x: Tensor) -> bool:
    """Only on Linux does torch share Numba's OpenMP runtime."""
    return sys.platform == "linux" and x.is_cpu and x.dtype != torch.float64


def runs_in_numba(x: Tensor) -> bool:
    return runs_eagerly_on_cpu(x) and supports_numba(x) and x.dtype != torch.float16


def runs_in_triton(x: Tensor) -> bool:
    """Our Triton kernels need Ampere or later, and use 32-bit offsets."""
    return (
        x.is_cuda
        and x.dtype != torch.float64
        and x.numel() < 2**31
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
        and (torch.compiler.is_compiling() or can_launch_triton())
    )


def runs_on_tensor_cores(x: Tensor) -> bool:
    return runs_in_triton(x) and torch.is_autocast_enabled(x.device.type)


def select_channels(image: Tensor, channels: Sequence[int]) -> Tensor:
    """Returns channels-last. Indexing by a list would copy it to the device, and wait for that."""
    return torch.stack([image[:, channel] for channel in channels], dim=-1).movedim(-1, 1)


def unwrap(network: nn.Module) -> nn.Module:
    """The network inside any DistributedDataParallel and torch.compile wrappers."""
    if isinstance(network, nn.parallel.DistributedDataParallel):
        return unwrap(network.module)
    return unwrap(inner) if (inner := getattr(network, "_orig_mod", None)) is not None else network
