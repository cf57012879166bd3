"""`create_graph=True` through the CPU operators equals float64, which runs torch's own, or raises."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from nnunet_ext.networks import layers
from nnunet_ext.networks.hybrid_swin.attention import WindowAttention
from nnunet_ext.networks.norms import InstanceNorm

from helpers import randomised, relative_error


class ResidualUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.unit = layers.ConvUnit(4, 4, (3, 3), "batch")

    def forward(self, x):
        return self.unit(x, shift=x.mean((2, 3)), residual=x)


def compute_penalty_gradients(module, x):
    """The output's gradient is a constant, for which `once_differentiable` would not raise."""
    x = x.clone().requires_grad_()
    output = module(x)
    output_gradient = torch.arange(output.numel()).sin().view(output.shape).to(output)
    inputs = [x, *module.parameters()]
    gradients = torch.autograd.grad(output, inputs, output_gradient, create_graph=True)
    penalty = sum(gradient.square().sum() for gradient in gradients)
    return torch.cat(
        [part.flatten() for part in torch.autograd.grad(penalty, inputs, materialize_grads=True)]
    )


@pytest.mark.parametrize(
    ("build_module", "shape"),
    [
        (lambda: layers.conv(4, 6, (3, 3), dilation=2, bias=True), (2, 4, 12, 14)),
        (lambda: layers.conv(4, 6, (1, 3, 3)), (2, 4, 3, 8, 8)),
        (lambda: layers.ConvUnit(4, 6, (3, 3, 3), "instance"), (2, 4, 10, 10, 8)),
        (lambda: InstanceNorm(4, slope=0.01), (1, 4, 6, 6)),
        (ResidualUnit, (3, 4, 10, 10)),
    ],
)
def test_gradient_penalty_matches_float64(build_module, shape):
    torch.manual_seed(0)
    module, x = randomised(build_module()), torch.randn(shape)
    expected = compute_penalty_gradients(deepcopy(module).double(), x.double())
    assert relative_error(compute_penalty_gradients(module, x), expected) < 1e-3


def test_fused_attention_raises():
    with pytest.raises(RuntimeError, match="attend_backward"):
        compute_penalty_gradients(WindowAttention(8, 2, 4, 0, 2), torch.randn(1, 4, 4, 8))
