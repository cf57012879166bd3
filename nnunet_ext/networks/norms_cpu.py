"""The loops of norms.py, in Numba: two passes over a tensor in each direction, whatever joins the norm.

Sums are short in fp32 and long in float64, or a scan's constant background would make them drift.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_ext.networks.base import channels_last
from nnunet_ext.networks.loops import compiled, empty, follow_torch, inlined

LANES = 256  # about this many numbers make a row; the channels alone would be too few to vectorise
ROWS = 64  # of one task
Array = np.ndarray
Moments = tuple[Array, Array]  # the mean and the variance: (B, C), or (1, C) for the whole batch


def moments(x: Tensor, *, pooled: bool) -> Moments:
    rows = _rows(x)
    means = _gated_sums(rows, rows, rows, _factors(x, 0, 0, 0), 1, rows) / x[0, 0].numel()
    mean, mean_square = means.mean(1, keepdims=True) if pooled else means
    return mean, np.maximum(mean_square - mean**2, 0)


def normalise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    slope: float,
    moments: Moments,
    epsilon: float,
) -> Tensor:
    """With autograd, `moments` must be those of `x`. `bias` may have a row for each sample."""
    residual = None if residual is None else channels_last(residual.to(x.dtype))
    statistics = moments[0], (moments[1] + epsilon) ** -0.5
    if torch.is_grad_enabled():
        return _Normalise.apply(x, weight, bias, residual, slope, statistics, epsilon)
    _combine(*_terms(x, weight, bias, residual, statistics), slope, _rows(x))
    return x


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        slope: float,
        statistics: Any,
        epsilon: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, residual)
        ctx.slope, ctx.statistics, ctx.epsilon = slope, statistics, epsilon
        y = empty(x)
        _combine(*_terms(x, weight, bias, residual, statistics), slope, _rows(y))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, residual), (mean, inverse_std) = ctx.saved_tensors, ctx.statistics
        if torch.is_grad_enabled():  # `create_graph=True`; autograd cannot differentiate the Numba loops
            plain = partial(_normalise_plainly, pooled=len(mean) == 1, slope=ctx.slope, epsilon=ctx.epsilon)
            inputs = (x, weight, bias) if residual is None else (x, weight, bias, residual)
            return *torch.func.vjp(plain, *inputs)[1](grad), *[None] * (7 - len(inputs))
        grad = channels_last(grad)
        passed = grad if ctx.slope == 1 else empty(x)  # the gradient before the activation
        terms = _terms(x, weight, bias, residual, ctx.statistics)
        along_one, along_x = _gated_sums(_rows(grad), *terms, ctx.slope, _rows(passed))
        along_normalised = (along_x - mean * along_one) * inverse_std

        means = np.stack([along_one, along_normalised]) / x[0, 0].numel()
        level, tilt = means.mean(1, keepdims=True) if len(mean) == 1 else means
        gain = weight.detach().numpy() * inverse_std
        tilt = -gain * inverse_std * tilt
        grad_x = passed if residual is None and passed is not grad else empty(x)
        _combine(
            _rows(passed), _rows(x), _factors(x, gain, tilt, -gain * level - tilt * mean), 1, _rows(grad_x)
        )
        grad_weight, grad_bias = torch.from_numpy(along_normalised), torch.from_numpy(along_one)
        return grad_x, grad_weight.sum(0), grad_bias, None if residual is None else passed, None, None, None


def _normalise_plainly(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | float = 0,
    *,
    pooled: bool,
    slope: float,
    epsilon: float,
) -> Tensor:
    """The forward pass of `_Normalise` in torch's operators."""
    axes = [*[0] * pooled, *range(2, x.ndim)]
    variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    shape = -1, x.shape[1], *[1] * (x.ndim - 2)
    y = (x - mean) * (variance + epsilon).rsqrt() * weight.view(shape) + bias.view(shape) + residual
    return F.leaky_relu(y, slope).to(x.dtype)


def _terms(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, statistics: Any
) -> tuple[Array, Array, Array]:
    """The `a`, `b` and `factors` that give what the activation takes."""
    mean, inverse_std = statistics
    gain = weight.detach().numpy() * inverse_std
    factors = _factors(x, gain, residual is not None, bias.detach().float().numpy() - mean * gain)
    return _rows(x), _rows(x if residual is None else residual), factors


def _factors(x: Tensor, on_a: Any, on_b: Any, constant: Any) -> Array:
    """(B, 3, voxels of a row, C)."""
    factors = np.empty((len(x), 3, -(-LANES // x.shape[1]), x.shape[1]), np.float32)
    for index, values in enumerate((on_a, on_b, constant)):
        factors[:, index].swapaxes(0, 1)[...] = values
    return factors


def _rows(x: Tensor) -> Array:
    """(B, voxels * C). NumPy has no bf16, so that comes as its bits."""
    x = x.detach().movedim(1, -1).view(len(x), -1)
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def _combine(a: Array, b: Array, factors: Array, slope: float, out: Array) -> None:
    follow_torch()
    _combine_rows(a, b, factors.reshape(len(a), 3, -1), np.float32(slope), out)


def _gated_sums(grad: Array, a: Array, b: Array, factors: Array, slope: float, out: Array) -> Array:
    """Writes `grad` times the activation's slope to `out`. Gives its sums (2, B, C), alone and times `a`."""
    follow_torch()
    sums = np.zeros((len(a), -(-a.shape[1] // (ROWS * factors[0, 0].size)), 2, factors.shape[-1]))
    _gate_rows(grad, a, b, factors.reshape(len(a), 3, -1), np.float32(slope), out, sums)
    return sums.sum(1).swapaxes(0, 1)


@compiled
def _combine_rows(a: Array, b: Array, factors: Array, slope: np.float32, out: Array) -> None:
    lanes = factors.shape[2]
    parts = -(-a.shape[1] // (ROWS * lanes))
    for task in numba.prange(len(a) * parts):
        sample, part = divmod(np.intp(task), parts)
        row = np.empty(lanes, np.float32)  # `out` may be `a`, which would keep a direct loop from vectorising
        for start in range(part * ROWS * lanes, min(a.shape[1], (part + 1) * ROWS * lanes), lanes):
            count = min(lanes, a.shape[1] - start)
            for n in range(count):
                value = _affine(a, b, factors, sample, start, n)
                row[n] = value if value > 0 else slope * value
            _store(row, count, out, sample, start)


@compiled
def _gate_rows(
    grad: Array, a: Array, b: Array, factors: Array, slope: np.float32, out: Array, sums: Array
) -> None:
    lanes, parts, channels = factors.shape[2], sums.shape[1], sums.shape[3]
    for task in numba.prange(len(a) * parts):
        sample, part = divmod(np.intp(task), parts)
        row, alone, times_a = (
            np.empty(lanes, np.float32),
            np.empty(lanes, np.float32),
            np.empty(lanes, np.float32),
        )
        for n in range(lanes):
            alone[n] = times_a[n] = 0
        for start in range(part * ROWS * lanes, min(a.shape[1], (part + 1) * ROWS * lanes), lanes):
            count = min(lanes, a.shape[1] - start)
            for n in range(count):
                row[n] = _load(grad, sample, start + n)
            if slope != 1:
                for n in range(count):
                    row[n] *= np.float32(1) if _affine(a, b, factors, sample, start, n) > 0 else slope
                _store(row, count, out, sample, start)
            for n in range(count):
                alone[n] += row[n]
                times_a[n] += row[n] * _load(a, sample, start + n)
        for first in range(0, lanes, channels):
            for n in range(channels):
                sums[sample, part, 0, n] += alone[np.uintp(first + n)]
                sums[sample, part, 1, n] += times_a[np.uintp(first + n)]


@inlined
def _affine(a: Array, b: Array, factors: Array, sample: int, start: int, n: int) -> np.float32:
    return (
        _load(a, sample, start + n) * factors[sample, 0, n]
        + _load(b, sample, start + n) * factors[sample, 1, n]
        + factors[sample, 2, n]
    )


@inlined
def _load(source: Array, sample: int, index: int) -> np.float32:
    value = source[np.uintp(sample), np.uintp(index)]
    if isinstance(value, np.uint16):
        return np.uint32(np.uint32(value) << 16).view(np.float32)
    return np.float32(value)


@inlined
def _store(row: Array, count: int, out: Array, sample: int, start: int) -> None:
    for n in range(count):
        if isinstance(out[0, 0], np.uint16):
            out[np.uintp(sample), np.uintp(start + n)] = (np.float32(row[n]).view(np.uint32) + 0x8000) >> 16
        else:
            out[np.uintp(sample), np.uintp(start + n)] = row[n]
