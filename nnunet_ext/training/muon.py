"""Muon (Jordan et al., 2024): a matrix steps along its momentum, with all singular values made about 1.

Torch's own takes no convolutions, does not batch, and computes in bf16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from nnunet_ext.files import Json

MOMENTUM = 0.9
STEP_SIZE = 0.3  # the root mean square of a step over the rate; about AdamW's, so that one rate serves both
NARROWEST = 8  # a thinner matrix, such as an output layer's, stays with AdamW
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.AdamW):
    """For the wide matrices of the first group. All other parameters take AdamW's step.

    As in torch's fused optimizers, a `found_inf` tensor of 1 makes the step change nothing.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        group, by_shape = self.param_groups[0], defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None and min(len(weight), weight.shape[1:].numel()) >= NARROWEST:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            self._update_matrices(weights, group)
        super().step(closure)

    def _update_matrices(self, weights: list[Tensor], group: Json) -> None:
        """`weights` have one shape. Their gradients are removed, so that AdamW skips them."""
        gradients, moments = [], []
        for weight in weights:
            if not (state := self.state[weight]):
                state |= {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}  # as AdamW loads them
            assert weight.grad is not None
            # Channels go last, so that a channels-last kernel is copied in its memory order.
            gradients.append(weight.grad.movedim(1, -1))
            moments.append(state["exp_avg"].movedim(1, -1))
            weight.grad = None
        gradient, moment = torch.stack(gradients), torch.stack(moments)
        is_valid = 1 - getattr(self, "found_inf", gradient.new_zeros(()))
        moment.lerp_(gradient.nan_to_num_(0, 0, 0), is_valid * (1 - MOMENTUM))
        torch._foreach_copy_(moments, moment.unbind())
        direction = orthogonalised(gradient.lerp_(moment, MOMENTUM).flatten(2))  # Nesterov
        rate = is_valid * group["lr"]
        steps = direction.reshape(moment.shape) * (rate * (STEP_SIZE * max(direction.shape[1:]) ** 0.5))
        torch._foreach_mul_(weights, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(weights, steps.movedim(-1, 2).unbind())


def orthogonalised(matrices: Tensor) -> Tensor:
    """(B, rows, columns), by Newton-Schulz iterations, which keep the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    (a, b, c), x = _QUINTIC, matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
