"""An exponential moving average of the weights."""

import torch
from torch import Tensor, nn


class WeightAverage:
    """Holds whichever set of weights the network does not: the trained ones, or their average.

    The network holds the average except while it trains. So nnU-Net's own code validates, saves and
    predicts with the average, through whatever wrappers the network has.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self.decay = network, decay
        self.aside: dict[str, Tensor] = {}  # empty until the first step, which follows -pretrained_weights
        self.training = False
        # Not the state dict: nnU-Net's lists a tensor under several names, and two swaps would cancel.
        tensors, stored = [*network.named_parameters(), *network.named_buffers()], network.state_dict()
        self.live = {name: x.detach() for name, x in tensors if x.is_floating_point() and name in stored}
        self.buffer_names = [name for name, _ in network.named_buffers() if name in self.live]

    def switch(self, *, training: bool) -> None:
        if training == self.training:
            return
        self.training = training
        for name, live in self.live.items():
            held = live.clone()
            live.copy_(self.aside.get(name, held))
            self.aside[name] = held

    def restore(self, trained_weights: dict[str, Tensor]) -> None:
        """For a network that holds the average. The copies take the strides of the network's tensors."""
        self.aside = {name: self.live[name].clone().copy_(stored) for name, stored in trained_weights.items()}
        self.training = False

    def update(self, step: int, is_skipped: Tensor) -> None:
        """Cap `decay` at `step / (step + 9)` to reduce the bias toward the initial weights.

        A skipped step has already left NaN in batch norm's running statistics, which take their average.
        """
        if buffers := [self.live[name] for name in self.buffer_names]:
            averages = [self.aside[name] for name in self.buffer_names]
            current, average = (torch.cat([x.flatten() for x in tensors]) for tensors in (buffers, averages))
            repaired = average.where(is_skipped & ~current.isfinite(), current)
            parts = repaired.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [part.view_as(x) for part, x in zip(parts, buffers, strict=True)])
        decay = min(self.decay, step / (step + 9))
        torch._foreach_lerp_([self.aside[name] for name in self.live], list(self.live.values()), 1 - decay)
