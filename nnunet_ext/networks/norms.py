"""Instance and batch normalisation, joined to what follows them, on channels-last tensors.

`slope` is that of the leaky ReLU at the end: 0 gives the plain ReLU, and 1 none. Without autograd they may
overwrite their input, which is meant to be a convolution's result.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_ext.networks.base import channels_last, runs_in_numba, runs_in_triton

EPSILON = 1e-5
_MOST_SEPARATE_SAMPLES = 4  # on a GPU, where more would be bound by their launches


class InstanceNorm(nn.Module):
    """Torch's own converts to channels-first and back."""

    def __init__(self, channels: int, slope: float = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.slope = slope

    def forward(self, x: Tensor) -> Tensor:
        if runs_in_numba(x):
            from nnunet_ext.networks import norms_cpu

            moments = norms_cpu.moments(x := channels_last(x), pooled=False)
            return norms_cpu.normalise(x, self.weight, self.bias, None, self.slope, moments, EPSILON)
        if runs_in_triton(x):
            from nnunet_ext.kernels.cuda.instance_norm import normalize

            return normalize(x.movedim(1, -1), self.weight, self.bias, float(self.slope))[0].movedim(-1, 1)
        plain = torch.compiler.is_compiling() or x.is_cpu
        return _activated(self._plain(x) if plain else self._for_gpu(x), self.slope)

    def _plain(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32)).movedim(1, -1)
        variance, mean = torch.var_mean(wide, tuple(range(1, x.ndim - 1)), correction=0, keepdim=True)
        y = (wide - mean) * (variance + EPSILON).rsqrt() * self.weight + self.bias
        return y.movedim(-1, 1).to(x.dtype)

    def _for_gpu(self, x: Tensor) -> Tensor:
        """Batch norm has fast channels-last kernels, and on one sample is instance norm."""
        options = self.weight, self.bias, None, None, True, 0.0, EPSILON, True
        if len(x) > _MOST_SEPARATE_SAMPLES:
            return channels_last(torch.instance_norm(x, *options))
        samples = [torch.batch_norm(channels_last(sample), *options) for sample in x.split(1)]
        return torch.cat(samples) if len(x) > 1 else samples[0]


def batch_norm(
    layer: Any, x: Tensor, slope: float, *, shift: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """`layer(x)` plus `shift` (B or 1, C) and `residual`, then the activation.

    A function, since DDP replaces the layers with its own.
    """
    synced = isinstance(layer, nn.SyncBatchNorm)
    if synced or not runs_in_numba(x) or (torch.is_grad_enabled() and not layer.training):
        y = layer(x) if synced else nn.modules.batchnorm._BatchNorm.forward(layer, x)
        if shift is not None:
            y += shift.view(-1, y.shape[1], *[1] * (y.ndim - 2))
        return _activated(y if residual is None else y.add_(residual), slope)
    from nnunet_ext.networks import norms_cpu

    x = channels_last(x)
    if layer.training:
        mean, variance = moments = norms_cpu.moments(x, pooled=True)
        count = x[:, 0].numel()
        if count == 1:
            raise ValueError("batch norm cannot train on a single voxel")
        layer.num_batches_tracked += 1
        layer.running_mean.lerp_(torch.from_numpy(mean[0]).float(), layer.momentum)
        layer.running_var.lerp_(torch.from_numpy(variance[0] * count / (count - 1)).float(), layer.momentum)
    else:
        moments = layer.running_mean.numpy()[None], layer.running_var.numpy()[None]
    bias = layer.bias if shift is None else layer.bias + shift
    return norms_cpu.normalise(x, layer.weight, bias, residual, slope, moments, layer.eps)


def _activated(x: Tensor, slope: float) -> Tensor:
    return x if slope == 1 else F.leaky_relu_(x, slope) if slope else x.relu_()
