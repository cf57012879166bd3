"""Convolution by Winograd's minimal filtering F(4, 3) on every axis (Lavin and Gray, 2016).

On a CPU without bf16, convolutions already run at the arithmetic limit, so only less arithmetic is faster.
A block of 4 outputs needs 6 inputs, and is

    y = A^T [ (G w) * (B^T x) ],

where * is one product over the channels at each of 6 points. In 3-D, 216 products replace 1,728.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_ext.networks import winograd_transforms as transforms
from nnunet_ext.networks.base import Size, channels_last
from nnunet_ext.networks.lanes import WIDTH
from nnunet_ext.networks.loops import empty, follow_torch
from nnunet_ext.networks.winograd_transforms import BLOCK, OUTSIDE, POINTS, Axes, G

_MOST_CACHED_FILTERS = 1 << 20  # numbers that each core can read for itself; beyond, BLAS shares them out
_NUMBERS_PER_CHUNK = 3 << 20  # 12 MB, which stays in the shared cache
_MIN_BLOCKS_PER_CHUNK = 128  # fewer would make the products wait for the filters


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: Size) -> Tensor:
    """As `F.conv2d` or `F.conv3d` with `padding="same"`, in fp32, for kernels 3x3, 3x3x3 and 1x3x3."""
    if (x.ndim, x.shape[1]) != (weight.ndim, weight.shape[1]):  # the loops check no bounds
        raise ValueError(f"an input {tuple(x.shape)} does not fit the weights {tuple(weight.shape)}")
    if len(weight) % WIDTH:
        padded = None if bias is None else _padded(bias, 0)
        return channels_last(convolve(x, _padded(weight, 0), padded, dilation)[:, : len(weight)])
    return _Convolution.apply(_padded(x, 1), _padded(weight, 1), bias, dilation)


def _padded(x: Tensor, axis: int) -> Tensor:
    missing = -x.shape[axis] % WIDTH
    return F.pad(x.movedim(axis, -1), (0, missing)).movedim(-1, axis) if missing else x


class _Convolution(torch.autograd.Function):
    """Keeps only the input and the weights, as a plain convolution does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: Size) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dilation = dilation
        ctx.axes = _axes(x.shape[:1] + x.shape[2:], weight.shape[2:], dilation)
        y = empty(x, len(weight))
        _run(x, ctx.axes, _filters(weight.transpose(0, 1)), bias, y, None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Both gradients convolve `grad` with something flipped, so they share its transform."""
        (x, weight), (for_x, _, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        space = tuple(range(2, x.ndim))
        grad_x: Tensor | None
        if torch.is_grad_enabled():  # `create_graph=True`; autograd cannot differentiate the Numba loops
            grad_x, grad_weight = _compute_differentiable_gradients(grad, x, weight, ctx.dilation)
        else:
            grad_x = empty(x) if for_x else None
            grad_filters = _run(grad, ctx.axes, _filters(weight.flip(space)), None, grad_x, x)
            taps = _on_every_axis(weight.shape[2:].count(3)).T @ grad_filters.flatten(1)
            grad_weight = taps.flip(0).T.reshape(weight.shape)
        return grad_x, grad_weight, grad.sum((0, *space)) if for_bias else None, None


def _compute_differentiable_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, dilation: Size
) -> tuple[Tensor, Tensor]:
    padding = [size // 2 * step for size, step in zip(weight.shape[2:], dilation, strict=True)]
    return torch.ops.aten.convolution_backward(
        grad, x, weight, None, [1], padding, dilation, False, [0], 1, (True, True, False)
    )[:2]


def _run(
    source: Tensor, axes: Axes, filters: Tensor, bias: Tensor | None, out: Tensor | None, x: Tensor | None
) -> Tensor:
    """Convolves `source` into `out`. Returns its products with `x`, if any, in the shape of `filters`."""
    follow_torch()
    voxels, results, others = _voxels(source), _voxels(out), _voxels(x)
    bias = torch.empty(0) if bias is None else bias.detach()
    shape = (len(filters) if x is not None else 0, *filters.shape[1:])
    if filters.numel() <= _MOST_CACHED_FILTERS:
        sums = torch.zeros(torch.get_num_threads(), *shape)
        transforms.convolve(voxels, axes, filters.numpy(), bias.numpy(), results, others, sums.numpy())
        return sums.sum(0)

    def spread(voxels: np.ndarray, chunk: range, as_output: bool) -> Tensor:
        points = torch.empty(len(filters), len(chunk), voxels.shape[1])
        transforms.spread(voxels, axes, chunk.start, as_output, points.numpy())
        return points

    sums = torch.zeros(shape)
    for chunk in _chunks(math.prod(map(len, axes)), filters):
        points = spread(voxels, chunk, as_output=False)
        if x is not None:
            sums.baddbmm_(points.mT, spread(others, chunk, as_output=True))
        if out is not None:
            products = points @ filters
            products[transforms.point_one(len(filters)), :, : len(bias)] += bias
            transforms.gather(products.numpy(), axes, chunk.start, results)
    return sums


def _chunks(blocks: int, filters: Tensor) -> Iterator[range]:
    fitting = max(_MIN_BLOCKS_PER_CHUNK, _NUMBERS_PER_CHUNK // (len(filters) * sum(filters.shape[1:])))
    size = math.ceil(blocks / max(1, blocks // fitting))
    return (range(blocks)[start : start + size] for start in range(0, blocks, size))


@lru_cache(maxsize=256)
def _axes(shape: Size, kernel: Size, dilation: Size) -> Axes:
    """Where the blocks lie in voxels of `shape` (B, *size): along each axis, their offsets once flattened.

    Each is (blocks, 6), or (planes, 1) for an axis of slices.
    """
    *_, height, width = shape
    planes = math.prod(shape[:-2])
    if kernel.count(3) == 3:
        first = np.concatenate([_line(shape[1], dilation[0], start) for start in range(0, planes, shape[1])])
    else:
        first = np.arange(planes)[:, None]
    return first * height * width, _line(height, dilation[-2]) * width, _line(width, dilation[-1])


def _line(length: int, dilation: int, start: int = 0) -> np.ndarray:
    """A dilated convolution is a plain one over the interleaved runs, laid end to end with a zero between."""
    runs = [
        [OUTSIDE, *range(start + phase, start + length, dilation)] for phase in range(min(dilation, length))
    ]
    line = np.concatenate([*runs, [OUTSIDE] * BLOCK])
    return np.lib.stride_tricks.sliding_window_view(line, POINTS)[::BLOCK].copy()


def _voxels(x: Tensor | None) -> np.ndarray:
    """(B, C, *size) to (N, C), which is a view of a channels-last tensor."""
    if x is None:
        return np.empty((0, 0), np.float32)
    return x.detach().movedim(1, -1).contiguous().flatten(0, -2).numpy()


def _filters(weight: Tensor) -> Tensor:
    """G w, from (in, out, *kernel) to (points, in, out)."""
    taps = weight.detach().flatten(2).flatten(0, 1).T
    return (_on_every_axis(weight.shape[2:].count(3)) @ taps).unflatten(1, weight.shape[:2])


@cache
def _on_every_axis(axes: int) -> Tensor:
    return torch.tensor(reduce(np.kron, [np.array(G)] * axes), dtype=torch.float32)
