"""Flash attention (Dao et al., 2022) over packed windows that share a position bias.

Each window is a list of token indices, padded to a multiple of BLOCK with repeats. Each window shape has its
own dense bias, which holds MASK_VALUE at the padding, so only stores need a mask. The bias is stored divided
by the softmax scale, so that it can be the initial value of the score accumulator.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads the annotations of a kernel as its own types, so only the constants have any.

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nnunet_ext.networks.hybrid_swin.windows import Windows, table_rows

BLOCK = tl.constexpr(64)
LN_2 = tl.constexpr(math.log(2))
MASK_VALUE = -30000.0  # finite in fp16
WINDOWS_PER_PROGRAM = 32  # over which one bias tile's gradient is summed in registers
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}


class Layout(NamedTuple):
    slots: Tensor  # token indices of all padded windows
    row_tiles: Tensor  # rows of (window start, first row, token count, bias start)
    bias_tiles: (
        Tensor  # rows of (window start, window count, padded size, first row, first column, bias start)
    )
    bias_index: Tensor  # table row of each dense bias element; the padding has the row after the last
    csr_columns: Tensor  # dense bias elements, sorted by table row
    csr_offsets: Tensor


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def build_layout(windows: Windows) -> Layout:
    row_count, block = table_rows(windows.window, len(windows.shape) - 1), BLOCK.value
    slots, bias_index = [], []
    row_tiles: list[tuple[int, ...]] = []
    bias_tiles: list[tuple[int, ...]] = []
    slot_start = bias_start = 0
    groups = windows._replace(device=torch.device("cpu")).by_shape()
    for tokens, offsets in sorted(groups, key=lambda group: -len(group.offsets)):  # long programs start first
        window_count, token_count = len(tokens), len(offsets)
        size = triton.cdiv(token_count, block) * block
        slots.append(tokens.flatten(1)[:, torch.arange(size) % token_count].flatten())
        bias_index.append(F.pad(offsets, (0, size - token_count) * 2, value=row_count).flatten())
        rows, starts = range(0, size, block), range(slot_start, slot_start + window_count * size, size)
        row_tiles += [(start, row, token_count, bias_start) for start in starts for row in rows]
        for first in range(0, window_count, WINDOWS_PER_PROGRAM):
            count = min(WINDOWS_PER_PROGRAM, window_count - first)
            bias_tiles += [(starts[first], count, size, i, j, bias_start) for i in rows for j in rows]
        slot_start += window_count * size
        bias_start += size * size
    index = torch.cat(bias_index)
    csr_offsets = F.pad(index.bincount(minlength=row_count + 1).cumsum(0), (1, 0))
    bias_tiles.sort(key=lambda tile: -tile[1])
    tiles = torch.tensor(row_tiles), torch.tensor(bias_tiles)
    parts = torch.cat(slots), *tiles, index, index.argsort(), csr_offsets
    return Layout(*(part.to(windows.device, torch.int32) for part in parts))


def compute_forward(qkv: Tensor, table: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """As `attention_torch.compute_forward`."""
    launcher = _Launcher(qkv, table, windows)
    output = torch.empty_like(launcher.qkv[:, 0], memory_format=torch.contiguous_format)
    log_sums = qkv.new_empty(output.shape[:2], dtype=torch.float32)
    launcher.launch(_forward_kernel, launcher.layout.row_tiles, output, log_sums)
    return output[..., : qkv.shape[-1]].contiguous(), log_sums


def compute_backward(
    qkv: Tensor, table: Tensor, windows: Windows, grad_output: Tensor, log_sums: Tensor, deltas: Tensor
) -> tuple[Tensor, Tensor]:
    """As `attention_torch.compute_backward`. Atomic adds make the result vary in its last bits."""
    launcher = _Launcher(qkv, table, windows)
    layout, saved = launcher.layout, (_pad_heads(grad_output), log_sums, deltas)
    grad_qkv, grad_table = torch.empty_like(launcher.qkv), table.new_empty(table.shape)
    grad_q, grad_bias = (x.new_zeros(x.shape, dtype=torch.float32) for x in (saved[0], launcher.bias))
    launcher.launch(_key_value_gradient_kernel, layout.row_tiles, *saved, grad_qkv)
    launcher.launch(_query_bias_gradient_kernel, layout.bias_tiles, *saved, grad_q, grad_bias)
    grad_qkv[:, 0] = grad_q
    csr = layout.csr_columns, layout.csr_offsets
    _table_gradient_kernel[tuple(table.shape)](grad_bias, *csr, grad_table, grad_bias.shape[1])
    return grad_qkv[..., : qkv.shape[-1]].contiguous(), grad_table


class _Launcher:
    def __init__(self, qkv: Tensor, table: Tensor, windows: Windows) -> None:
        self.qkv, self.layout, self.scale = _pad_heads(qkv), build_layout(windows), qkv.shape[-1] ** -0.5
        rows = F.pad(table.T / self.scale, (0, 1), value=MASK_VALUE).to(qkv.dtype)
        self.bias = rows.contiguous().index_select(1, self.layout.bias_index)

    def launch(self, kernel: triton.JITFunction, tiles: Tensor, *tensors: Tensor) -> None:
        heads, head_size = self.qkv.shape[2:]
        shared = self.qkv, self.layout.slots, tiles, self.bias, self.bias.shape[1], self.scale / LN_2.value
        kernel[(len(tiles) * heads,)](*shared, *tensors, heads, head_size, **LAUNCH_OPTIONS)


def _pad_heads(x: Tensor) -> Tensor:
    """`tl.dot` needs a head size that is a power of two and at least 16."""
    padding = max(16, triton.next_power_of_2(x.shape[-1])) - x.shape[-1]
    return F.pad(x, (0, padding)) if padding else x


@triton.jit
def _locate_head(tensor, tokens, part, PARTS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr):
    """Pointers to this program's head of `tokens` in a tensor (N, PARTS, HEADS, D)."""
    column = (part * HEADS + tl.program_id(0) % HEADS) * D + tl.arange(0, D)
    return tensor + tokens[:, None] * (PARTS * HEADS * D) + column[None, :]


@triton.jit
def _load_part(qkv, tokens, part, HEADS: tl.constexpr, D: tl.constexpr):
    return tl.load(_locate_head(qkv, tokens, part, 3, HEADS, D))


@triton.jit
def _load_queries(qkv, grad_output, log_sums, deltas, tokens, HEADS: tl.constexpr, D: tl.constexpr):
    """The queries, their output gradients, their base-2 log sums and their deltas."""
    index = tokens * HEADS + tl.program_id(0) % HEADS
    grad = tl.load(_locate_head(grad_output, tokens, 0, 1, HEADS, D))
    log_sum = tl.load(log_sums + index) * (1 / LN_2)
    return _load_part(qkv, tokens, 0, HEADS, D), grad, log_sum, tl.load(deltas + index)


@triton.jit
def _load_aligned(pointer):
    return tl.multiple_of(tl.load(pointer), BLOCK)


@triton.jit
def _read_row_tile(tiles, bias, bias_size, HEADS: tl.constexpr):
    """The window's start among the slots, the tile's rows, the token count, and this head's bias."""
    tile = tiles + tl.program_id(0) // HEADS * 4
    rows = _load_aligned(tile + 1) + tl.arange(0, BLOCK)
    bias += tl.program_id(0) % HEADS * bias_size + _load_aligned(tile + 3)
    return _load_aligned(tile), rows, tl.load(tile + 2), bias


@triton.jit
def _multiply(a, b, accumulator):
    return tl.dot(a.to(b.dtype), b, accumulator, input_precision="ieee")


@triton.jit
def _compute_scores(a, b, bias):
    """a @ b.T + bias. In 16 bits, tensor cores add identity @ bias, which keeps it out of the registers."""
    if bias.dtype == tl.float32:
        return _multiply(a, tl.trans(b), bias)
    else:
        identity = tl.arange(0, BLOCK)[:, None] == tl.arange(0, BLOCK)[None, :]
        return _multiply(identity, bias, _multiply(a, tl.trans(b), None))


@triton.jit
def _forward_kernel(
    qkv, slots, tiles, bias, bias_size, log2_scale, output, log_sums, HEADS: tl.constexpr, D: tl.constexpr
):
    start, rows, token_count, bias = _read_row_tile(tiles, bias, bias_size, HEADS)
    queries = tl.load(slots + start + rows)
    q = _load_part(qkv, queries, 0, HEADS, D)
    bias_rows = bias + rows[:, None] * (tl.cdiv(token_count, BLOCK) * BLOCK)
    row_max, row_sum = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    accumulator = tl.zeros([BLOCK, D], tl.float32)
    for first in range(0, token_count, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        keys = tl.load(slots + start + columns)
        scores = _compute_scores(q, _load_part(qkv, keys, 1, HEADS, D), tl.load(bias_rows + columns[None, :]))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * log2_scale)
        weights, decay = tl.exp2(tl.fma(scores, log2_scale, -new_max[:, None])), tl.exp2(row_max - new_max)
        accumulator = _multiply(weights, _load_part(qkv, keys, 2, HEADS, D), accumulator * decay[:, None])
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    valid, result = rows < token_count, accumulator / row_sum[:, None]
    tl.store(_locate_head(output, queries, 0, 1, HEADS, D), result.to(q.dtype), valid[:, None])
    tl.store(
        log_sums + queries * HEADS + tl.program_id(0) % HEADS, (row_max + tl.log2(row_sum)) * LN_2, valid
    )


@triton.jit
def _key_value_gradient_kernel(
    qkv, slots, tiles, bias, bias_size, log2_scale, grad_output, log_sums, deltas, grad_qkv,
    HEADS: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """Rows are keys and columns are queries, so that no score tile is transposed."""
    start, rows, token_count, bias = _read_row_tile(tiles, bias, bias_size, HEADS)
    keys, size = tl.load(slots + start + rows), tl.cdiv(token_count, BLOCK) * BLOCK
    k, v = _load_part(qkv, keys, 1, HEADS, D), _load_part(qkv, keys, 2, HEADS, D)
    grad_k, grad_v = tl.zeros([BLOCK, D], tl.float32), tl.zeros([BLOCK, D], tl.float32)
    for first in range(0, token_count, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        queries = tl.load(slots + start + columns)
        q, grad, log_sum, delta = _load_queries(qkv, grad_output, log_sums, deltas, queries, HEADS, D)
        scores = _compute_scores(k, q, tl.trans(tl.load(bias + columns[:, None] * size + rows[None, :])))
        weights = tl.exp2(tl.fma(scores, log2_scale, -log_sum[None, :]))
        grad_v = _multiply(weights, grad, grad_v)
        grad_k = _multiply(weights * (_multiply(v, tl.trans(grad), None) - delta[None, :]), q, grad_k)
    valid = (rows < token_count)[:, None]
    tl.store(_locate_head(grad_qkv, keys, 1, 3, HEADS, D), (grad_k * (log2_scale * LN_2)).to(k.dtype), valid)
    tl.store(_locate_head(grad_qkv, keys, 2, 3, HEADS, D), grad_v.to(k.dtype), valid)


@triton.jit
def _query_bias_gradient_kernel(
    qkv, slots, tiles, bias, bias_size, log2_scale, grad_output, log_sums, deltas, grad_q, grad_bias,
    HEADS: tl.constexpr, D: tl.constexpr,
):  # fmt: skip
    """One tile of the score gradient, for several windows of one shape. The padding's weights are 0."""
    tile = tiles + tl.program_id(0) // HEADS * 6
    start, window_count, size = _load_aligned(tile), tl.load(tile + 1), _load_aligned(tile + 2)
    rows, columns = (
        _load_aligned(tile + 3) + tl.arange(0, BLOCK),
        _load_aligned(tile + 4) + tl.arange(0, BLOCK),
    )
    offsets = tl.program_id(0) % HEADS * bias_size + _load_aligned(tile + 5)
    offsets += rows[:, None] * size + columns[None, :]
    bias_tile, accumulator = tl.load(bias + offsets).to(tl.float32), tl.zeros([BLOCK, BLOCK], tl.float32)
    for window in range(window_count):
        window_slots = slots + start + window * size
        queries, keys = tl.load(window_slots + rows), tl.load(window_slots + columns)
        q, grad, log_sum, delta = _load_queries(qkv, grad_output, log_sums, deltas, queries, HEADS, D)
        k, v = _load_part(qkv, keys, 1, HEADS, D), _load_part(qkv, keys, 2, HEADS, D)
        weights = tl.exp2(tl.fma(_compute_scores(q, k, bias_tile), log2_scale, -log_sum[:, None]))
        grad_scores = weights * (_multiply(grad, tl.trans(v), None) - delta[:, None])
        accumulator += grad_scores
        update = _multiply(grad_scores, k, None) * (log2_scale * LN_2)
        tl.atomic_add(_locate_head(grad_q, queries, 0, 1, HEADS, D), update, sem="relaxed")
    tl.atomic_add(grad_bias + offsets, accumulator, sem="relaxed")


@triton.jit
def _table_gradient_kernel(grad_bias, columns, offsets, grad_table, bias_size):
    """Sums the dense elements of one table row. `index_add_` would contend for the few rows."""
    row, head = tl.program_id(0), tl.program_id(1)
    stop, accumulator = tl.load(offsets + row + 1), tl.zeros([256], tl.float32)
    for first in range(tl.load(offsets + row), stop, 256):
        index = first + tl.arange(0, 256)
        elements = tl.load(columns + index, index < stop, 0)
        accumulator += tl.load(grad_bias + head * bias_size + elements, index < stop, 0.0)
    tl.store(grad_table + row * tl.num_programs(1) + head, tl.sum(accumulator))
