"""3 x 3 x 3 convolution for at most 32 channels. Tensors are (B, D, H, W, C), with C a multiple of 8.

An implicit GEMM reads its input 27 times from L2. Here a program moves along H with three accumulators, so it
reads the input 9 times, and its weights stay in shared memory.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads the annotations of a kernel as its own types, so only the constants have any.

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.grad import conv3d_weight

from nnunet_ext.kernels.cuda.selection import run_selected

BLOCK_N = tl.constexpr(32)
FORWARD_OPTIONS = {"BLOCK_W": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 2}
WEIGHT_GRADIENT_OPTIONS = {"BLOCK_W": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3}


@torch.library.custom_op("nnunet_ext::narrow_conv", mutates_args=())
def convolve(x: Tensor, weight: Tensor, addend: Tensor | None, dilation: int) -> Tensor:
    """`weight` is (N, C, 3, 3, 3). With `addend`, concatenated inputs need no concatenation."""
    arguments = x.contiguous(), weight, None if addend is None else addend.contiguous(), dilation
    return run_selected("convolution", compute_forward, compute_forward_in_torch, *arguments)[0]


@torch.library.custom_op("nnunet_ext::narrow_conv_weight_gradient", mutates_args=())
def _convolve_backward(x: Tensor, grad_output: Tensor, dilation: int) -> Tensor:
    """(N, 3, 3, 3, C)."""
    implementations = compute_weight_gradient, compute_weight_gradient_in_torch
    arguments = x.contiguous(), grad_output.contiguous(), dilation
    return run_selected("convolution weight gradient", *implementations, *arguments)[0]


def _save_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.has_addend, ctx.dilation = inputs[2] is not None, inputs[3]


def _compute_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    grad_x = None
    if ctx.needs_input_grad[0]:
        grad_x = convolve(grad_output, weight.flip(2, 3, 4).transpose(0, 1), None, ctx.dilation)
    grad_weight = _convolve_backward(x, grad_output, ctx.dilation).movedim(-1, 1)
    return grad_x, grad_weight, grad_output if ctx.has_addend else None, None


convolve.register_fake(lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]))
convolve.register_autograd(_compute_gradients, setup_context=_save_context)
_convolve_backward.register_fake(lambda x, grad, _: x.new_empty(grad.shape[-1], 3, 3, 3, x.shape[-1]))


def compute_forward_in_torch(
    x: Tensor, weight: Tensor, addend: Tensor | None, dilation: int
) -> tuple[Tensor]:
    output = F.conv3d(x.movedim(-1, 1), weight, None, 1, dilation, dilation).movedim(1, -1).contiguous()
    return (output if addend is None else output.add_(addend),)


def compute_weight_gradient_in_torch(x: Tensor, grad_output: Tensor, dilation: int) -> tuple[Tensor]:
    shape = grad_output.shape[-1], x.shape[-1], 3, 3, 3
    gradient = conv3d_weight(x.movedim(-1, 1), shape, grad_output.movedim(-1, 1), 1, dilation, dilation)
    return (gradient.movedim(1, -1).contiguous(),)


def compute_forward(x: Tensor, weight: Tensor, addend: Tensor | None, dilation: int) -> tuple[Tensor]:
    (batch_size, *size, channels), outputs, options = x.shape, weight.shape[0], FORWARD_OPTIONS
    k = -(-9 * channels // 32) * 32
    chunk_count = k // options["BLOCK_K"] + (k % options["BLOCK_K"]).bit_count()
    packed = weight.permute(3, 2, 4, 1, 0).reshape(3, -1, outputs)
    packed = F.pad(packed, (0, BLOCK_N.value - outputs, 0, k - 9 * channels)).contiguous()
    output = x.new_empty(batch_size, *size, outputs)
    grid = -(-size[2] // options["BLOCK_W"]) * dilation, size[0], batch_size
    _forward_kernel[grid](
        x, packed, addend, output, *size, channels, outputs, dilation, k, chunk_count, **options
    )
    return (output,)


def compute_weight_gradient(x: Tensor, grad_output: Tensor, dilation: int) -> tuple[Tensor]:
    (batch_size, *size, channels), outputs, options = x.shape, grad_output.shape[-1], WEIGHT_GRADIENT_OPTIONS
    chunk_count, block_count = -(-9 * channels // options["BLOCK_K"]), -(-size[2] // options["BLOCK_W"])
    shape = batch_size * size[0] * block_count, 3, chunk_count * options["BLOCK_K"], BLOCK_N.value
    partial_sums = x.new_empty(shape, dtype=torch.float32)
    _weight_gradient_kernel[block_count * chunk_count, size[0], batch_size](
        x, grad_output, partial_sums, *size, channels, outputs, dilation, chunk_count, **options
    )
    gradient = partial_sums.sum(0)[:, : 9 * channels, :outputs].unflatten(1, (3, 3, channels))
    return (gradient.permute(4, 1, 0, 2, 3).to(x.dtype).contiguous(),)


@triton.constexpr_function
def _get_chunk_start(total, largest, index):
    """Splits `total` into descending powers of two, none above `largest`."""
    start = 0
    for _ in range(index):
        start += min(largest, (1 << (total - start).bit_length()) >> 1)
    return start


@triton.jit
def _get_chunk(K: tl.constexpr, BLOCK_K: tl.constexpr, INDEX: tl.constexpr):
    return tl.arange(_get_chunk_start(K, BLOCK_K, INDEX), _get_chunk_start(K, BLOCK_K, INDEX + 1))


@triton.jit
def _is_below(index, limit):
    """As a (1, 1) tile, since Triton's interpreter cannot broadcast the comparison of two scalars."""
    return tl.full([1, 1], index, tl.int32) < limit


@triton.jit
def _locate_taps(columns, d, w, D, H, W, C: tl.constexpr, DILATION: tl.constexpr):
    """Offsets and mask at h = 0 of the GEMM columns, which are ordered (kd, kw, channel)."""
    tap = columns // C
    source_d, source_w = d + (tap // 3 - 1) * DILATION, w[:, None] + ((tap % 3 - 1) * DILATION)[None, :]
    mask = ((tap < 9) & (source_d >= 0) & (source_d < D))[None, :] & (source_w >= 0) & (source_w < W)
    return (source_d * (H * W * C) + columns % C)[None, :] + source_w * C, mask


@triton.jit
def _forward_kernel(
    x, weight, addend, output,
    D, H, W, C: tl.constexpr, N: tl.constexpr,
    DILATION: tl.constexpr, K: tl.constexpr, CHUNKS: tl.constexpr,
    BLOCK_W: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`weight` is (kh, K, BLOCK_N), padded with zeros."""
    w = tl.program_id(0) // DILATION * BLOCK_W + tl.arange(0, BLOCK_W)
    first_h, d, sample = tl.program_id(0) % DILATION, tl.program_id(1), tl.program_id(2).to(tl.int64)
    x += sample * (D * H * W * C)
    n, weights = tl.arange(0, BLOCK_N), ()
    for index in tl.static_range(3 * CHUNKS):
        rows = index // CHUNKS * K + _get_chunk(K, BLOCK_K, index % CHUNKS)
        weights += (tl.load(weight + rows[:, None] * BLOCK_N + n[None, :]),)  # type: ignore[assignment]
    base = (sample * D + d) * (H * W * N)
    offsets, valid = w[:, None] * N + n[None, :], (w[:, None] < W) & (n[None, :] < N)
    previous, current = tl.zeros([BLOCK_W, BLOCK_N], tl.float32), tl.zeros([BLOCK_W, BLOCK_N], tl.float32)
    for h in range(first_h, H + DILATION, DILATION):
        following = tl.zeros([BLOCK_W, BLOCK_N], tl.float32)
        for chunk in tl.static_range(CHUNKS):
            taps, mask = _locate_taps(_get_chunk(K, BLOCK_K, chunk), d, w, D, H, W, C, DILATION)
            tile = tl.load(x + h * (W * C) + taps, mask & _is_below(h, H), 0.0)
            previous = tl.dot(tile, weights[2 * CHUNKS + chunk], previous)
            current = tl.dot(tile, weights[CHUNKS + chunk], current)
            following = tl.dot(tile, weights[chunk], following)
        row, is_stored = base + (h - DILATION) * (W * N), valid & (h >= DILATION)
        if addend is not None:
            previous += tl.load(addend + row + offsets, is_stored, 0.0)
        tl.store(output + row + offsets, previous.to(output.dtype.element_ty), is_stored)
        previous, current = current, following


@triton.jit
def _weight_gradient_kernel(
    x, grad_output, partial_sums,
    D, H, W, C: tl.constexpr, N: tl.constexpr,
    DILATION: tl.constexpr, CHUNKS: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`partial_sums` is (programs, kh, CHUNKS * BLOCK_K, BLOCK_N)."""
    block, d, sample = tl.program_id(0) // CHUNKS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    w, n = block * BLOCK_W + tl.arange(0, BLOCK_W), tl.arange(0, BLOCK_N)
    columns = tl.program_id(0) % CHUNKS * BLOCK_K + tl.arange(0, BLOCK_K)
    taps, mask = _locate_taps(columns, d, w, D, H, W, C, DILATION)
    x += sample * (D * H * W * C)
    grad_output += (sample * D + d) * (H * W * N) + (w[:, None] * N + n[None, :])
    valid, step = (w[:, None] < W) & (n[None, :] < N), DILATION * W * N
    sum_0 = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
    sum_1, sum_2 = sum_0, sum_0
    for h in range(H):
        tile, row = tl.trans(tl.load(x + h * (W * C) + taps, mask, 0.0)), grad_output + h * (W * N)
        sum_0 = tl.dot(tile, tl.load(row + step, valid & _is_below(h + DILATION, H), 0.0), sum_0)
        sum_1 = tl.dot(tile, tl.load(row, valid, 0.0), sum_1)
        sum_2 = tl.dot(tile, tl.load(row - step, valid & (h >= DILATION), 0.0), sum_2)
    size: tl.constexpr = CHUNKS * BLOCK_K * BLOCK_N
    partial_sums += ((sample * D + d) * tl.cdiv(W, BLOCK_W) + block) * (3 * size)
    partial_sums += columns[:, None] * BLOCK_N + n[None, :]
    tl.store(partial_sums, sum_0)
    tl.store(partial_sums + size, sum_1)
    tl.store(partial_sums + 2 * size, sum_2)
