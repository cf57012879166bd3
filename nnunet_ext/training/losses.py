"""Losses over logits (B, K, *size) and nnU-Net's targets."""

import torch
import torch.nn.functional as F
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from torch import Tensor, nn

from nnunet_ext.plugin.versions import sum_over_ranks


def dice_and_cross_entropy(
    labels: LabelManager, *, cross_entropy_weight: float, batch_dice: bool, ddp: bool
) -> nn.Module:
    """nnU-Net's loss, in fp32, with a weight on its cross-entropy."""
    dice = {"batch_dice": batch_dice, "do_bg": labels.has_regions, "smooth": 1e-5, "ddp": ddp}
    shared = {"weight_ce": cross_entropy_weight, "dice_class": MemoryEfficientSoftDiceLoss}
    if labels.has_regions:
        loss = DC_and_BCE_loss({}, dice, use_ignore_label=labels.has_ignore_label, **shared)
    else:
        loss = DC_and_CE_loss(dice, {}, ignore_label=labels.ignore_label, **shared)
    loss.register_forward_pre_hook(_in_full_precision)
    return loss


def _in_full_precision(_: nn.Module, inputs: tuple) -> tuple:
    logits, target = inputs
    return logits.float().contiguous(), target


class WeightedLoss(nn.Module):
    """The diffusion paper's Eq. 8: weighted cross-entropy plus Dice weighted by 1 / volume squared.

    A class's cross-entropy weight is its frequency in the batch to the power of `-balance`. With `ddp`,
    the batch is that of all ranks.
    """

    RAREST = 1e-4  # a class counts as at least this frequent, so that a stray voxel cannot rule a step

    def __init__(self, labels: LabelManager, *, balance: float, batch_dice: bool, ddp: bool = False) -> None:
        super().__init__()
        self.labels, self.balance, self.batch_dice, self.ddp = labels, balance, batch_dice, ddp

    def one_hot(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """nnU-Net's target as a mask (B, K, *size), and which voxels (B, 1, *size) are labelled at all."""
        heads = self.labels.num_segmentation_heads
        if not self.labels.has_regions:
            mask = target == torch.arange(heads, device=target.device).view(-1, *[1] * (target.ndim - 2))
            return mask.float(), mask.any(1, keepdim=True).float()
        ignored = (
            target[:, heads:].float().sum(1, keepdim=True)
        )  # a last channel, if there is an ignore label
        return target[:, :heads].float(), 1 - ignored

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return self.of_mask(logits, *self.one_hot(target), exclusive=not self.labels.has_regions)

    def of_mask(self, logits: Tensor, mask: Tensor, labelled: Tensor, *, exclusive: bool) -> Tensor:
        logits, mask, labelled = logits.to(mask.dtype).flatten(2), mask.flatten(2), labelled.flatten(2)
        if exclusive:
            log_p = logits.log_softmax(1)
            p, cross_entropy = log_p.exp(), self._cross_entropy(log_p[:, None], (mask * labelled)[:, None])
        else:  # each region is a choice between two classes, and Eq. 6 needs the terms of both
            log_p = torch.stack([F.logsigmoid(logits), F.logsigmoid(-logits)], dim=2)
            truth = torch.stack([mask, 1 - mask], dim=2) * labelled[:, None]
            p, cross_entropy = logits.sigmoid(), self._cross_entropy(log_p, truth)
        return cross_entropy + self._dice(p * labelled, mask * labelled)

    def _cross_entropy(self, log_p: Tensor, truth: Tensor) -> Tensor:
        """Eq. 6 as a weighted mean, over (B, choices, classes, voxels)."""
        counts, log_sums = self._sum_over_ranks(torch.stack([truth.sum((0, 3)), (truth * log_p).sum((0, 3))]))
        counts = counts.detach()
        weights = (counts / counts.sum(1, keepdim=True).clamp(min=1)).clamp(min=self.RAREST) ** -self.balance
        return (-(weights * log_sums).sum(1) / (weights * counts).sum(1).clamp(min=1)).mean()

    def _dice(self, p: Tensor, truth: Tensor) -> Tensor:
        """Eq. 7, over (B, classes, voxels). An absent class weighs as much as the smallest present one."""
        sums = torch.stack([(p * truth).sum(2), p.sum(2), truth.sum(2)])
        shared, predicted, volume = (
            self._sum_over_ranks(sums.sum(1, keepdim=True)) if self.batch_dice else sums
        )
        volume = volume.detach()
        weights = torch.where(volume > 0, volume.clamp(min=1) ** -2, 0)
        weights = weights.where(volume > 0, weights.amax(1, keepdim=True))
        # With no class present at all this is a constant 0, and only cross-entropy has a gradient.
        dice = 2 * (weights * shared).sum(1) / (weights * (predicted + volume)).sum(1).clamp(min=1e-20)
        if self.batch_dice or not self.ddp:
            return 1 - dice.mean()
        total, sample_count = sum_over_ranks(torch.stack([dice, torch.ones_like(dice)]).sum(1))
        return 1 - total / sample_count

    def _sum_over_ranks(self, sums: Tensor) -> Tensor:
        return sum_over_ranks(sums) if self.ddp else sums
