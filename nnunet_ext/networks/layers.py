"""Layers for 2-D and 3-D alike. A kernel or a stride has one entry for each axis."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_ext.kernels.cuda import convolutions
from nnunet_ext.networks.base import Size, runs_in_numba, runs_on_tensor_cores
from nnunet_ext.networks.norms import InstanceNorm, batch_norm

Norm = Literal["instance", "batch"]

_WINOGRAD_MIN_VOXELS = {2: 250, 3: 1500}  # by the axes; below, transforming the filters costs what is saved


class _FastConv:
    """Gives a torch convolution a faster algorithm where that pays, and fp32 where bf16 fails."""

    def forward(self: Any, *inputs: Tensor, add_bias: bool = True) -> Tensor:
        """Several `inputs` stand for their concatenation along the channels."""
        bias = self.bias if add_bias else None
        if runs_on_tensor_cores(inputs[0]):
            return convolutions.convolve(self, inputs, self.weight, bias)
        return self.convolve(inputs[0] if len(inputs) == 1 else torch.cat(inputs, dim=1), self.weight, bias)

    def convolve(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._upsets_onednn(x):
            with torch.autocast("cpu", enabled=False):
                return self._conv_forward(x.float(), weight, bias).bfloat16()
        if not self._suits_winograd(x):
            return self._conv_forward(x, weight, bias)
        from nnunet_ext.networks import winograd  # loads Numba

        return winograd.convolve(x, weight, bias, self.dilation)

    def _upsets_onednn(self: Any, x: Tensor) -> bool:
        """Its bf16 gradient for a kernel larger than the map is wrong, overwrites memory or hangs."""
        return (
            x.device.type == "cpu"
            and torch.is_autocast_enabled("cpu")
            and any(size < k for size, k in zip(x.shape[2:], self.kernel_size, strict=True))
        )

    def _suits_winograd(self: Any, x: Tensor) -> bool:
        return (
            runs_in_numba(x)
            and x.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")  # bf16 is too coarse for the transforms
            and self.kernel_size in ((3, 3), (3, 3, 3), (1, 3, 3))
            and (max(self.stride), self.groups, self.padding_mode) == (1, 1, "zeros")
            and self.padding
            == tuple(k // 2 * d for k, d in zip(self.kernel_size, self.dilation, strict=True))
            and x[:, 0].numel() >= _WINOGRAD_MIN_VOXELS[self.kernel_size.count(3)]
        )


class Conv2d(_FastConv, nn.Conv2d):
    pass


class Conv3d(_FastConv, nn.Conv3d):
    pass


class _FastUpsample:
    """For a transposed convolution whose kernel equals its stride."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if runs_on_tensor_cores(x):
            return convolutions.upsample(x, self.weight, self.bias)
        return (F.conv_transpose3d if x.ndim == 5 else F.conv_transpose2d)(
            x, self.weight, self.bias, self.stride
        )


class Upsample2d(_FastUpsample, nn.ConvTranspose2d):  # type: ignore[misc]
    pass


class Upsample3d(_FastUpsample, nn.ConvTranspose3d):  # type: ignore[misc]
    pass


def conv(
    in_channels: int,
    out_channels: int,
    kernel: Size,
    *,
    stride: Size | int = 1,
    dilation: int = 1,
    bias: bool = False,
) -> nn.Module:
    """A convolution that divides the size by its stride. Axes with a kernel of 1 are not dilated."""
    dilations = tuple(dilation if k > 1 else 1 for k in kernel)
    padding = tuple((k - 1) // 2 * d for k, d in zip(kernel, dilations, strict=True))
    layer = Conv3d if len(kernel) == 3 else Conv2d
    return layer(in_channels, out_channels, kernel, stride, padding, dilations, bias=bias)  # type: ignore[arg-type]


def pointwise(in_channels: int, out_channels: int, dims: int, *, bias: bool = True) -> nn.Module:
    return conv(in_channels, out_channels, (1,) * dims, bias=bias)


def upsample(in_channels: int, out_channels: int, stride: Size) -> nn.Module:
    layer = Upsample3d if len(stride) == 3 else Upsample2d
    return layer(in_channels, out_channels, stride, stride, bias=False)  # type: ignore[arg-type]


class AveragePool(nn.Module):
    """Torch's 3-D layer has no channels-last kernel on the CPU, and none for bf16."""

    def __init__(self, stride: Size) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return pool_blocks(x, self.stride, Tensor.mean)


def pool_blocks(x: Tensor, stride: Size, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Reduces each block of size `stride`. As in torch's pooling, an incomplete last block is dropped."""
    x = x.movedim(1, -1)
    for axis, step in enumerate(stride, start=1):
        if remainder := x.shape[axis] % step:
            x = x.narrow(axis, 0, x.shape[axis] - remainder)
        x = reduce(x.unflatten(axis, (-1, step)), axis + 1)
    return x.movedim(-1, 1)


class ConvUnit(nn.Module):
    """Convolution, normalisation and, unless `relu` is false, ReLU."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Size,
        norm: Norm,
        *,
        dilation: int = 1,
        relu: bool = True,
    ) -> None:
        super().__init__()
        self.conv = conv(in_channels, out_channels, kernel, dilation=dilation)
        self.slope = 0 if relu else 1
        if norm == "instance":
            self.norm: nn.Module = InstanceNorm(out_channels, self.slope)
        else:
            self.norm = (nn.BatchNorm3d if len(kernel) == 3 else nn.BatchNorm2d)(out_channels)

    def forward(self, *inputs: Tensor, **joining: Tensor | None) -> Tensor:
        """With batch norm, a `shift` or a `residual` may join before the ReLU."""
        if isinstance(self.norm, InstanceNorm):
            return self.norm(self.conv(*inputs), **joining)
        return batch_norm(self.norm, self.conv(*inputs), self.slope, **joining)
