"""Multi-head self-attention within windows, with a relative position bias (Liu et al., 2021).

For the gradient of a bias, torch's fused kernels keep every window's (n, n) matrix. Ours compute the
scores again. They form one operator, so torch.compile traces no windows.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nnunet_ext.kernels.cuda.selection import run_selected
from nnunet_ext.networks.base import runs_in_triton, supports_numba
from nnunet_ext.networks.hybrid_swin import attention_torch
from nnunet_ext.networks.hybrid_swin.windows import Windows, table_rows


class WindowAttention(nn.Module):
    def __init__(self, channels: int, heads: int, window: int, shift: int, dims: int) -> None:
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        self.qkv = nn.Linear(channels, 3 * channels)
        self.project = nn.Linear(channels, channels)
        self.position_bias = nn.Parameter(torch.empty(table_rows(window, dims), heads))
        nn.init.trunc_normal_(self.position_bias, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        """(B, *size, C) to the same shape."""
        qkv = self.qkv(x.flatten(0, -2)).unflatten(1, (3, self.heads, -1))
        attended, _ = _attend(qkv, self.position_bias, x.shape[:-1], self.window, self.shift)
        return self.project(attended.flatten(1)).view(x.shape)


def _dispatch(direction: str, qkv: Tensor, *arguments: object) -> Any:
    """The imports are late, since each loads a compiler."""
    name, qkv = f"compute_{direction}", qkv.contiguous()
    fallback = getattr(attention_torch, name)
    if supports_numba(qkv):
        from nnunet_ext.networks.hybrid_swin import attention_cpu

        return getattr(attention_cpu, name)(qkv, *arguments)
    if runs_in_triton(qkv):
        from nnunet_ext.kernels.cuda import window_attention

        kernel = getattr(window_attention, name)
        return run_selected(f"attention {direction}", kernel, fallback, qkv, *arguments)
    with torch.autocast(qkv.device.type, enabled=False):
        return fallback(qkv, *arguments)


@torch.library.custom_op("nnunet_ext::attend", mutates_args=())
def _attend(qkv: Tensor, table: Tensor, shape: list[int], window: int, shift: int) -> tuple[Tensor, Tensor]:
    return _dispatch("forward", qkv, table, Windows(tuple(shape), window, shift, qkv.device))


@torch.library.custom_op("nnunet_ext::attend_backward", mutates_args=())
def _attend_backward(
    qkv: Tensor, table: Tensor, shape: list[int], window: int, shift: int, saved: list[Tensor]
) -> tuple[Tensor, Tensor]:
    windows = Windows(tuple(shape), window, shift, qkv.device)
    grad_qkv, grad_table = _dispatch("backward", qkv, table, windows, *(x.contiguous() for x in saved))
    return grad_qkv.to(qkv.dtype), grad_table.to(table.dtype).contiguous()


def _allocate_outputs(qkv: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    token_count, _parts, heads, head_size = qkv.shape
    log_sums = qkv.new_empty(token_count, heads, dtype=torch.promote_types(qkv.dtype, torch.float32))
    return qkv.new_empty(token_count, heads, head_size), log_sums


def _save_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output)
    ctx.layout = inputs[2:]


def _compute_gradients(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    qkv, table, output, log_sums = ctx.saved_tensors
    deltas = (output.to(log_sums.dtype) * grad_output).sum(-1)
    return *_attend_backward(qkv, table, *ctx.layout, [grad_output, log_sums, deltas]), None, None, None


_attend.register_fake(_allocate_outputs)
_attend.register_autograd(_compute_gradients, setup_context=_save_context)
_attend_backward.register_fake(
    lambda qkv, table, *_: (qkv.new_empty(qkv.shape), table.new_empty(table.shape))
)
