"""Window attention in torch's operators, for devices and dtypes that our kernels do not serve."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnunet_ext.networks.hybrid_swin.windows import Windows

_SCORES_PER_CHUNK = 1 << 24


def compute_forward(qkv: Tensor, table: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """From `qkv` (N, 3, heads, d) and the biases `table` (offsets, heads) to the output (N, heads, d).

    Also returns the log of each query's softmax denominator (N, heads).
    """
    output = qkv.new_empty(qkv[:, 0].shape)
    log_sums = qkv.new_empty(output.shape[:2], dtype=torch.promote_types(qkv.dtype, torch.float32))
    for index, _, (_, _, v), scores in _iterate_chunks(qkv, table, windows):
        log_sums[index] = scores.logsumexp(-1).transpose(1, 2)
        output[index] = (scores.softmax(-1) @ v).transpose(1, 2).to(qkv.dtype)
    return output, log_sums


def compute_backward(
    qkv: Tensor, table: Tensor, windows: Windows, grad_output: Tensor, log_sums: Tensor, deltas: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `qkv` and `table`. `deltas` (N, heads) is the sum of output * grad_output."""
    grad_qkv, grad_table = torch.empty_like(qkv), table.new_zeros(table.shape)
    for index, offsets, (q, k, v), scores in _iterate_chunks(qkv, table, windows):
        grad = grad_output[index].transpose(1, 2).to(scores.dtype)
        weights = (scores - log_sums[index].transpose(1, 2)[..., None]).exp()
        grad_scores = weights * (grad @ v.mT - deltas[index].transpose(1, 2)[..., None])
        grad_table.index_add_(0, offsets.flatten(), grad_scores.sum(0).flatten(1).T.to(table.dtype))
        grad_scores *= qkv.shape[-1] ** -0.5
        gradients = torch.stack([grad_scores @ k, grad_scores.mT @ q, weights.mT @ grad])
        grad_qkv[index] = gradients.permute(1, 3, 0, 2, 4).to(qkv.dtype)
    return grad_qkv, grad_table


def _iterate_chunks(qkv: Tensor, table: Tensor, windows: Windows) -> Iterator[tuple[Tensor, ...]]:
    """Token indices (W, n), table rows (n, n), qkv (3, W, heads, n, d) and scores (W, heads, n, n)."""
    for tokens, offsets in windows.by_shape():
        bias = table.T[:, offsets]
        for index in tokens.flatten(1).split(max(1, _SCORES_PER_CHUNK // bias.numel())):
            parts = qkv[index].permute(2, 0, 3, 1, 4).to(torch.promote_types(qkv.dtype, torch.float32))
            yield index, offsets, parts, parts[0] @ parts[1].mT * qkv.shape[-1] ** -0.5 + bias
