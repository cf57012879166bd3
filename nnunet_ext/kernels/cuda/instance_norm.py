"""Instance norm fused with a leaky ReLU, on channels-last tensors (B, *size, C).

`moments` (B, 2, C) holds each channel's mean and inverse standard deviation.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads the annotations of a kernel as its own types, so only the constants have any.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.kernels.cuda.selection import run_selected
from nnunet_ext.networks import norms

EPSILON = tl.constexpr(norms.EPSILON)
TILE_ELEMENTS = 4096
PROGRAM_COUNT = 1056  # eight for each multiprocessor of an H100
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@torch.library.custom_op("nnunet_ext::instance_norm", mutates_args=())
def normalize(x: Tensor, weight: Tensor, bias: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    """The output and the moments."""
    arguments = x.contiguous(), weight, bias, slope
    output, moments = run_selected("norm forward", compute_forward, compute_forward_in_torch, *arguments)
    return output, moments


@torch.library.custom_op("nnunet_ext::instance_norm_backward", mutates_args=())
def _normalize_backward(
    x: Tensor, weight: Tensor, bias: Tensor, slope: float, moments: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    arguments = x.contiguous(), weight, bias, slope, moments, grad_output.contiguous()
    grad_x, sums = run_selected("norm backward", compute_backward, compute_backward_in_torch, *arguments)
    return grad_x, sums


def _allocate_outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[0], 2, x.shape[-1], dtype=torch.float32)


def _save_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.slope = inputs[3]


def _compute_gradients(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, moments = ctx.saved_tensors
    grad_x, sums = _normalize_backward(x, weight, bias, ctx.slope, moments, grad_output)
    grad_bias, grad_weight = sums.sum(0)
    return grad_x, grad_weight, grad_bias, None


normalize.register_fake(_allocate_outputs)
normalize.register_autograd(_compute_gradients, setup_context=_save_context)
_normalize_backward.register_fake(_allocate_outputs)


def compute_forward_in_torch(x: Tensor, weight: Tensor, bias: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    values = x.flatten(1, -2).to(torch.float32, copy=True)
    variance, mean = torch.var_mean(values, 1, correction=0, keepdim=True)
    moments = torch.cat([mean, (variance + norms.EPSILON).rsqrt()], dim=1)
    values.sub_(mean).mul_(moments[:, 1:] * weight).add_(bias)
    return torch.nn.functional.leaky_relu_(values, slope).to(x.dtype).view(x.shape), moments


def compute_backward_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor, slope: float, moments: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and each sample's gradients of bias and weight (B, 2, C)."""
    values, grad = (x.flatten(1, -2) - moments[:, :1]).mul_(moments[:, 1:]), grad_output.flatten(1, -2)
    grad = torch.where(bias.addcmul(values, weight) > 0, 1.0, slope).mul_(grad)
    sums = torch.stack([grad.sum(1), (grad * values).sum(1)], dim=1)
    means = sums / values.shape[1]
    grad.sub_(means[:, :1]).addcmul_(values, means[:, 1:], value=-1).mul_(moments[:, 1:] * weight)
    return grad.to(x.dtype).view(x.shape), sums


def compute_forward(x: Tensor, weight: Tensor, bias: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    output, moments = _allocate_outputs(x)
    _launch_kernels(x, weight, bias, slope, moments, None, output)
    return output, moments


def compute_backward(
    x: Tensor, weight: Tensor, bias: Tensor, slope: float, moments: Tensor, grad_output: Tensor
) -> tuple[Tensor, Tensor]:
    grad_x = torch.empty_like(x)
    return grad_x, _launch_kernels(x, weight, bias, slope, moments, grad_output, grad_x)


def _launch_kernels(
    x: Tensor, weight: Tensor, bias: Tensor, slope: float,
    moments: Tensor, grad_output: Tensor | None, output: Tensor,
) -> Tensor:  # fmt: skip
    """Fills `output`, and returns the sums (B, 2, C) of `_sum_kernel`."""
    batch_size, channels = x.shape[0], x.shape[-1]
    voxel_count, block_c = x.shape[1:-1].numel(), triton.next_power_of_2(channels)
    block_v = max(1, TILE_ELEMENTS // block_c)
    grid = min(-(-voxel_count // block_v), -(-PROGRAM_COUNT // batch_size)), batch_size
    inputs, constants = (
        (x, weight, bias, slope, moments, grad_output, voxel_count),
        (channels, block_v, block_c),
    )
    partial_sums = x.new_empty(batch_size, grid[0], 2, channels, dtype=torch.float32)
    _sum_kernel[grid](*inputs, partial_sums, *constants, **LAUNCH_OPTIONS)
    sums = partial_sums.sum(1)
    _apply_kernel[grid](*inputs, sums, output, *constants, **LAUNCH_OPTIONS)
    return sums


@triton.jit
def _locate_tile(tile, voxel_count, C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr):
    voxels, channels = tile * BLOCK_V + tl.arange(0, BLOCK_V), tl.arange(0, BLOCK_C)
    return voxels[:, None] * C + channels[None, :], (voxels < voxel_count)[:, None] & (channels < C)[None, :]


@triton.jit
def _load_channels(pointer, C: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = tl.arange(0, BLOCK_C)[None, :]
    return tl.load(pointer + channels, channels < C, 0.0).to(tl.float32)


@triton.jit
def _load_pair(pairs, C: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's sample of a tensor (B, 2, C)."""
    pairs += tl.program_id(1) * 2 * C
    return _load_channels(pairs, C, BLOCK_C), _load_channels(pairs + C, C, BLOCK_C)


@triton.jit
def _store_pair(pair, first, second, C: tl.constexpr, BLOCK_C: tl.constexpr):
    channels = tl.arange(0, BLOCK_C)[None, :]
    tl.store(pair + channels, first, channels < C)
    tl.store(pair + C + channels, second, channels < C)


@triton.jit
def _sum_kernel(
    x, weight, bias, slope, moments, grad_output, voxel_count, partial_sums,
    C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Sums x and its square or, given `grad_output`, the gradients of bias and weight.

    The first voxel is subtracted from x, so that a large mean cancels no digits of the variance.
    """
    base = tl.program_id(1).to(tl.int64) * voxel_count * C
    if grad_output is None:
        mean = _load_channels(x + base, C, BLOCK_C)
    else:
        mean, inverse_std = _load_pair(moments, C, BLOCK_C)
        scale, shift = _load_channels(weight, C, BLOCK_C), _load_channels(bias, C, BLOCK_C)
    first, second = tl.zeros([BLOCK_V, BLOCK_C], tl.float32), tl.zeros([BLOCK_V, BLOCK_C], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(voxel_count, BLOCK_V), tl.num_programs(0)):
        offsets, mask = _locate_tile(tile, voxel_count, C, BLOCK_V, BLOCK_C)
        value = tl.where(mask, tl.load(x + base + offsets, mask).to(tl.float32) - mean, 0.0)
        if grad_output is None:
            term = value
        else:
            value *= inverse_std
            term = tl.load(grad_output + base + offsets, mask, 0.0).to(tl.float32)
            term = tl.where(value * scale + shift > 0, term, term * slope)
        first += term
        second += term * value
    partial_sums += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * C
    _store_pair(partial_sums, tl.sum(first, 0)[None, :], tl.sum(second, 0)[None, :], C, BLOCK_C)


@triton.jit
def _apply_kernel(
    x, weight, bias, slope, moments, grad_output, voxel_count, sums, output,
    C: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Stores the output and the moments or, given `grad_output`, the gradient of x."""
    base = tl.program_id(1).to(tl.int64) * voxel_count * C
    first, second = _load_pair(sums, C, BLOCK_C)
    first, second = first / voxel_count, second / voxel_count
    if grad_output is None:
        mean = _load_channels(x + base, C, BLOCK_C) + first
        inverse_std = tl.rsqrt(tl.maximum(second - first * first, 0.0) + EPSILON)
        if tl.program_id(0) == 0:
            _store_pair(moments + tl.program_id(1) * 2 * C, mean, inverse_std, C, BLOCK_C)
    else:
        mean, inverse_std = _load_pair(moments, C, BLOCK_C)
    scale, shift = _load_channels(weight, C, BLOCK_C), _load_channels(bias, C, BLOCK_C)
    for tile in range(tl.program_id(0), tl.cdiv(voxel_count, BLOCK_V), tl.num_programs(0)):
        offsets, mask = _locate_tile(tile, voxel_count, C, BLOCK_V, BLOCK_C)
        value = (tl.load(x + base + offsets, mask).to(tl.float32) - mean) * inverse_std
        result = value * scale + shift
        if grad_output is None:
            result = tl.where(result > 0, result, result * slope)
        else:
            grad = tl.load(grad_output + base + offsets, mask).to(tl.float32)
            result = (tl.where(result > 0, grad, grad * slope) - first - value * second) * (
                scale * inverse_std
            )
        tl.store(output + base + offsets, result.to(output.dtype.element_ty), mask)
