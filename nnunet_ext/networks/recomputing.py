"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class Recomputable(nn.Module):
    """A block that does so if `recomputes` is set. A subclass gives `compute` in place of `forward`."""

    recomputes = False

    def compute(self, *inputs: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Tensor:
        return recomputed(self, self.compute, *inputs) if self.recomputes else self.compute(*inputs)


def set_recomputing(network: nn.Module, enabled: bool) -> None:
    for block in network.modules():
        if isinstance(block, Recomputable):
            block.recomputes = enabled


def recomputed(owner: nn.Module, compute: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """`compute` draws no random numbers, and uses only the layers of `owner`."""
    if not torch.is_grad_enabled():
        return compute(*inputs)
    # The compiler repeats no side effect, and takes no contexts.
    options: Any = (
        {}
        if torch.compiler.is_compiling()
        else {"context_fn": lambda: (nullcontext(), freeze_batch_statistics(owner))}
    )
    return checkpoint(compute, *inputs, use_reentrant=False, preserve_rng_state=False, **options)


@contextmanager
def freeze_batch_statistics(block: nn.Module) -> Iterator[None]:
    """Batch norm must not count a batch twice in its running statistics."""
    momenta = {
        layer: layer.momentum
        for layer in block.modules()
        if isinstance(layer, nn.modules.batchnorm._BatchNorm)
    }
    for layer in momenta:
        layer.momentum = 0
    try:
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
