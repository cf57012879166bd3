"""Window attention on the CPU, in Numba and fp32: tiles of scores that never leave the cache.

Products with a head of 16 are too thin for BLAS. Ours run along a tile's queries instead.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from nnunet_ext.networks.hybrid_swin.windows import Windows
from nnunet_ext.networks.lanes import WIDTH, multiply
from nnunet_ext.networks.loops import compiled, follow_torch, inlined, leaf, serial

LANES = 32  # queries of a tile
KEYS = 96  # of a tile, in the backward pass
TOGETHER = 8  # windows that share the work of laying out a head's bias
NOTHING = np.float32(-1e30)  # the score of a key that only pads a tile
Array = np.ndarray


def compute_forward(tokens: Tensor, table: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    follow_torch()
    inputs, result = _arrays(tokens, table.T), torch.empty(tokens[:, 0].shape)
    log_sums = torch.empty(result.shape[:2])
    for index, offsets in windows.by_shape():
        _attend(*inputs, *_arrays(index.flatten(1), offsets, result, log_sums))
    return result.to(tokens.dtype), log_sums


def compute_backward(
    tokens: Tensor, table: Tensor, windows: Windows, *known: Tensor
) -> tuple[Tensor, Tensor]:
    follow_torch()
    inputs, rest = _arrays(tokens, table.T), _arrays(*known)
    grad_tokens, grad_table = torch.empty(tokens.shape), torch.zeros(table.T.shape)
    for index, offsets in windows.by_shape():
        sums = torch.zeros(-(-len(index) // TOGETHER), *grad_table.shape)
        _gradients(*inputs, *_arrays(index.flatten(1), offsets), *rest, *_arrays(grad_tokens, sums))
        grad_table += sums.sum(0)
    return grad_tokens, grad_table.T


def _arrays(*tensors: Tensor) -> list[Array]:
    return [(t.detach().float() if t.is_floating_point() else t).contiguous().numpy() for t in tensors]


@compiled
def _attend(tokens: Array, table: Array, index: Array, offsets: Array, out: Array, log_sums: Array) -> None:
    for task in numba.prange(-(-len(index) // TOGETHER) * len(table)):
        part, head = divmod(np.intp(task), len(table))
        bias = _bias(table[head], offsets)
        for members in index[part * TOGETHER : (part + 1) * TOGETHER]:
            _attend_window(tokens[:, :, head], members, bias, out[:, head], log_sums[:, head])


@compiled
def _gradients(
    tokens: Array, table: Array, index: Array, offsets: Array,
    grad: Array, log_sums: Array, means: Array, grad_tokens: Array, sums: Array,
) -> None:  # fmt: skip
    for task in numba.prange(len(sums) * len(table)):
        part, head = divmod(np.intp(task), len(table))
        bias = _bias(table[head], offsets)
        grad_bias = np.zeros_like(bias)
        for members in index[part * TOGETHER : (part + 1) * TOGETHER]:
            _window_gradients(
                tokens[:, :, head], members, bias,
                grad[:, head], log_sums[:, head], means[:, head], grad_tokens[:, :, head], grad_bias,
            )  # fmt: skip
        for query in range(len(offsets)):
            for key in range(len(offsets)):
                sums[part, head, offsets[query, key]] += grad_bias[query // LANES, key, query % LANES]


@serial
def _attend_window(tokens: Array, members: Array, bias: Array, out: Array, log_sums: Array) -> None:
    """Scores are (keys, queries), so a softmax runs across the lanes."""
    size = tokens.shape[2]
    _, queries = _gathered(tokens[:, 0], members, size**-0.5)
    keys, _ = _gathered(tokens[:, 1], members, 1.0)
    values, _ = _gathered(tokens[:, 2], members, 1.0)
    scores, result = np.empty_like(bias[0]), np.empty_like(queries[0])
    highest, total = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for tile in range(len(queries)):
        multiply(keys, queries[tile], scores, False)
        highest[:], total[:] = NOTHING, 0
        for key in range(len(scores)):
            for n in range(LANES):
                scores[key, n] += bias[tile, key, n]
                highest[n] = max(highest[n], scores[key, n])
        for key in range(len(scores)):
            for n in range(LANES):
                scores[key, n] = _exp(scores[key, n] - highest[n])
                total[n] += scores[key, n]
        multiply(values.T, scores, result, False)
        for n, token in enumerate(members[tile * LANES : (tile + 1) * LANES]):
            log_sums[token] = highest[n] + np.log(total[n])
            for d in range(size):
                out[token, d] = result[d, n] / total[n]


@serial
def _window_gradients(
    tokens: Array, members: Array, bias: Array,
    grad: Array, log_sums: Array, means: Array, grad_tokens: Array, grad_bias: Array,
) -> None:  # fmt: skip
    size = tokens.shape[2]
    q, q_lanes = _gathered(tokens[:, 0], members, size**-0.5)
    k, _ = _gathered(tokens[:, 1], members, 1.0)
    v, _ = _gathered(tokens[:, 2], members, 1.0)
    g, g_lanes = _gathered(grad, members, 1.0)
    grad_q, grad_k, grad_v = np.zeros_like(q_lanes), np.zeros_like(k), np.zeros_like(v)
    all_weights, all_grad_scores = np.empty((KEYS, LANES), np.float32), np.empty((KEYS, LANES), np.float32)
    log_sum, mean = np.empty(LANES, np.float32), np.empty(LANES, np.float32)
    for tile in range(len(q_lanes)):
        queries = slice(tile * LANES, (tile + 1) * LANES)
        log_sum[:], mean[:] = -NOTHING, 0
        for n, token in enumerate(members[queries]):
            log_sum[n], mean[n] = log_sums[token], means[token]
        for first in range(0, len(k), KEYS):
            keys, count = slice(first, first + KEYS), min(KEYS, len(k) - first)
            weights, grad_scores = all_weights[:count], all_grad_scores[:count]
            multiply(k[keys], q_lanes[tile], weights, False)
            multiply(v[keys], g_lanes[tile], grad_scores, False)
            _through_softmax(weights, grad_scores, bias[tile, keys], grad_bias[tile, keys], log_sum, mean)
            multiply(k[keys].T, grad_scores, grad_q[tile], True)
            multiply(grad_scores, q[queries], grad_k[keys], True)
            multiply(weights, g[queries], grad_v[keys], True)
    for place, token in enumerate(members):
        for d in range(size):
            grad_tokens[token, 0, d] = grad_q[place // LANES, d, place % LANES] * size**-0.5
            grad_tokens[token, 1, d], grad_tokens[token, 2, d] = grad_k[place, d], grad_v[place, d]


@leaf
def _through_softmax(
    scores: Array, grad: Array, bias: Array, grad_bias: Array, log_sum: Array, mean: Array
) -> None:
    """Turns the scores into weights, and the weights' gradient into that of the scores."""
    for key in range(len(scores)):
        for n in range(LANES):
            scores[key, n] = _exp(scores[key, n] + bias[key, n] - log_sum[n])
        for n in range(LANES):
            grad[key, n] = scores[key, n] * (grad[key, n] - mean[n])
            grad_bias[key, n] += grad[key, n]


@serial
def _bias(table: Array, offsets: Array) -> Array:
    """(tiles of queries, keys, LANES)."""
    n = len(offsets)
    bias = np.full((-(-n // LANES), _rounded(n), LANES), NOTHING)
    for tile in range(len(bias)):
        for key in range(n):
            for lane in range(min(LANES, n - tile * LANES)):
                bias[tile, key, lane] = table[np.uintp(offsets[tile * LANES + lane, key])]
    return bias


@serial
def _gathered(source: Array, members: Array, scale: float) -> tuple[Array, Array]:
    """A window's rows of `source` (N, d), padded with zeros: as (n, d), and as (tiles, d, LANES)."""
    rows = np.zeros((_rounded(len(members)), _rounded(source.shape[1])), np.float32)
    lanes = np.zeros((-(-len(members) // LANES), rows.shape[1], LANES), np.float32)
    for place, token in enumerate(members):
        for d in range(source.shape[1]):
            rows[place, d] = lanes[place // LANES, d, place % LANES] = source[token, d] * np.float32(scale)
    return rows, lanes


@inlined
def _rounded(n: int) -> int:
    return -(-n // WIDTH) * WIDTH


@inlined
def _exp(x: np.float32) -> np.float32:
    """For x up to 0, to fp32's precision. The library's would not vectorise."""
    x = max(x * np.float32(1 / np.log(2)), np.float32(-60))
    whole = np.floor(x + np.float32(0.5))
    rest = (x - whole) * np.float32(np.log(2))
    series = np.float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + np.float32(coefficient)
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
