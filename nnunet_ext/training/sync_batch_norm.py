"""Batch norm over the samples of all ranks, for the CPU. `nn.SyncBatchNorm` runs only on GPUs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_ext.plugin.versions import sum_over_ranks


class CpuSyncBatchNorm(nn.SyncBatchNorm):
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        values = x.movedim(1, -1).flatten(0, -2).double()  # (N, C); fp32 would cancel in the variance
        counts = values.new_full(values.shape[1:], len(values))
        count, total, squares = sum_over_ranks(torch.stack([counts, values.sum(0), values.square().sum(0)]))
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        with torch.no_grad():
            self.num_batches_tracked += 1
            self.running_mean.lerp_(mean.float(), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1)).float(), self.momentum)
        gain = (self.weight * (variance + self.eps).rsqrt()).float()
        return ((x.movedim(1, -1) - mean.float()) * gain + self.bias).movedim(-1, 1).to(x.dtype)


def synchronize_batch_norms(network: nn.Module) -> None:
    """In place. Call it after wrapping, since DDP refuses any `nn.SyncBatchNorm` on the CPU."""
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.__class__ = CpuSyncBatchNorm
