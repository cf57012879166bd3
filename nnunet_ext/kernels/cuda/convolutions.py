"""Convolutions in forms that suit 16-bit tensor cores. The stored weights keep their shapes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # channels in 16 bytes
MAX_NARROW_CHANNELS = 32
MIN_NARROW_WIDTH = 32  # half of the kernel's block along the last axis


def convolve(conv: Any, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """The convolution of the `inputs`, concatenated along their channels, with the geometry of `conv`."""
    dtype = torch.get_autocast_dtype(inputs[0].device.type)
    parts, weight = [x.movedim(1, -1).to(dtype) for x in inputs], weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    is_dense = (max(conv.stride), conv.groups, conv.padding_mode) == (
        1,
        1,
        "zeros",
    ) and conv.padding == tuple(k // 2 * d for k, d in zip(conv.kernel_size, conv.dilation, strict=True))
    if is_dense and _is_narrow(conv, parts):
        output = _convolve_narrow(parts, weight, conv.dilation[0])
        return (output if bias is None else output + bias).movedim(-1, 1)
    x = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    if is_dense and max(conv.kernel_size) == 1:
        return _convolve_pointwise(x, weight.flatten(1), bias).movedim(-1, 1)
    if is_dense and conv.out_channels == 1 and conv.dilation == (1, 1, 1) and conv.in_channels < ALIGNMENT:
        output = _convolve_banded(x, weight[0])[:, None]
        return output if bias is None else output + bias
    if conv.groups == 1:
        x, weight = _pad_input_channels(x, weight)
    return conv._conv_forward(x.movedim(-1, 1), weight, bias)


def upsample(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A transposed convolution whose kernel equals its stride: a matrix product and a permutation."""
    stride, dims = weight.shape[2:], x.ndim - 2
    bias = None if bias is None else bias.repeat(stride.numel())
    output = F.linear(x.movedim(1, -1), weight.movedim(1, -1).flatten(1).T, bias).unflatten(-1, (*stride, -1))
    interleaved = [axis + offset for axis in range(1, dims + 1) for offset in (0, dims)]
    size = [length * step for length, step in zip(x.shape[2:], stride, strict=True)]
    return output.permute(0, *interleaved, -1).reshape(x.shape[0], *size, -1).movedim(-1, 1)


def _is_narrow(conv: Any, parts: Sequence[Tensor]) -> bool:
    return (
        conv.kernel_size == (3, 3, 3)
        and min(conv.dilation) == max(conv.dilation)
        and conv.out_channels % ALIGNMENT == 0
        and max(conv.out_channels, *[part.shape[-1] for part in parts]) <= MAX_NARROW_CHANNELS
        and parts[0].shape[-2] >= MIN_NARROW_WIDTH
        and parts[0].shape[1:-1].numel() * MAX_NARROW_CHANNELS < 2**31  # offsets are 32-bit
    )


def _convolve_narrow(parts: Sequence[Tensor], weight: Tensor, dilation: int) -> Tensor:
    from nnunet_ext.kernels.cuda import narrow_conv

    output: Any = None
    for part, part_weight in zip(parts, weight.split([x.shape[-1] for x in parts], dim=1), strict=True):
        output = narrow_conv.convolve(*_pad_input_channels(part, part_weight), output, dilation)
    return output


def _convolve_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out_channels = weight.shape[0]
    x, weight = _pad_input_channels(x, weight)
    if not (padding := -out_channels % ALIGNMENT):
        return F.linear(x, weight, bias)
    bias = None if bias is None else F.pad(bias, (0, padding))
    return F.linear(x, F.pad(weight, (0, 0, 0, padding)), bias)[..., :out_channels].contiguous()


def _convolve_banded(x: Tensor, weight: Tensor) -> Tensor:
    """(B, D, H, W, C) to (B, D, H, W), as a 2-D convolution whose channels are W, with a banded weight."""
    index, taps = (torch.arange(n, device=x.device) for n in (x.shape[3], weight.shape[3]))
    band = index - index[:, None] + weight.shape[3] // 2 == taps[:, None, None]
    banded = torch.einsum("cdhk,koi->odhic", weight, band.to(weight.dtype)).flatten(3).movedim(-1, 1)
    padding = [size // 2 for size in weight.shape[1:3]]
    return F.conv2d(x.flatten(3).movedim(-1, 1), banded, None, 1, padding).movedim(1, -1)


def _pad_input_channels(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Pads C of `x` (B, *size, C) and `weight` (N, C, ...) with zeros to a multiple of ALIGNMENT."""
    if not (padding := -x.shape[-1] % ALIGNMENT):
        return x, weight
    return F.pad(x, (0, padding)), F.pad(weight, (0, 0) * (weight.ndim - 2) + (0, padding))
