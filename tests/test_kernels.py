"""What can be checked of the CUDA paths without a GPU."""

import copy
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet

from nnunet_ext.kernels.cuda import convolutions, selection
from nnunet_ext.networks import layers, norms, stock
from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.hybrid_swin.windows import Windows

import helpers
from helpers import CPU, randomised, relative_error
from test_hybrid_swin import errors_against_reference, small

pytest.importorskip("triton")
CHECKS = f"{sys.executable} {Path(__file__).with_name('kernel_checks.py')}"


def test_kernels_equal_float64_under_interpreter():
    done = helpers.stock(CHECKS, env=os.environ | {"TRITON_INTERPRET": "1"}, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_without_spills(capability):
    lines = helpers.stock(f"{CHECKS} {capability}").stdout.splitlines()
    assert len(lines) == 10
    assert [line for line in lines if "STACK:0 " not in line] == []


def test_most_computed_attention_pairs_are_real():
    from nnunet_ext.kernels.cuda.window_attention import BLOCK, build_layout

    real = computed = 0
    for length, heads in ((64, 3), (32, 6), (16, 12)):  # the paper's stages at 128 cubed
        for shift in (0, 3):
            windows = Windows((1, length, length, length), 7, shift, CPU)
            real += heads * sum(len(tokens) * offsets.numel() for tokens, offsets in windows.by_shape())
            token_counts = build_layout(windows).row_tiles[:, 2]
            computed += heads * BLOCK.value**2 * int((token_counts / BLOCK.value).ceil().sum())
    assert real / computed >= 0.78


@pytest.fixture
def tensor_core_forms(monkeypatch):
    """Sends CPU tensors through the layers' CUDA branches, with torch's operators for the kernels."""
    monkeypatch.setattr(selection, "_prefer_kernel", lambda *_: None)
    monkeypatch.setattr(convolutions, "MIN_NARROW_WIDTH", 1)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda _: torch.float32)
    monkeypatch.setattr(layers, "runs_on_tensor_cores", lambda _: True)
    monkeypatch.setattr(norms, "runs_in_numba", lambda _: False)
    for module in (norms, stock):
        monkeypatch.setattr(module, "runs_in_triton", lambda _: True)


@pytest.mark.parametrize("compiled", [False, True])
def test_tensor_core_forms_of_hybrid_swin_equal_reference(tensor_core_forms, compiled):
    network = small(Geometry.isotropic(3, 2), widths=(8, 12, 16, 16, 16))
    run = torch.compile(network, fullgraph=True, backend="aot_eager", disable=not compiled)
    assert max(errors_against_reference(network, run, (8, 12, 16))) < 2e-3


@pytest.mark.parametrize("dims", [2, 3])
def test_tensor_core_forms_of_stock_network_equal_reference(tensor_core_forms, dims):
    conv, norm = (getattr(torch.nn, f"{name}{dims}d") for name in ("Conv", "InstanceNorm"))
    options = {"norm_op": norm, "norm_op_kwargs": {"affine": True}, "nonlin": torch.nn.LeakyReLU}
    strides = 1, 2, (1, 2, 2)[-dims:]
    expected = randomised(PlainConvUNet(3, 3, (8, 16, 40), conv, 3, strides, 2, 3, 1, True, **options))
    actual, x = stock.accelerate(copy.deepcopy(expected)), torch.randn(2, 3, *(8, 8, 12)[-dims:])
    results = []
    for network, image in ((actual, x), (expected.double(), x.double())):
        network.decoder.deep_supervision = True
        logits = torch.cat([y.flatten() for y in network(image)])
        gradients = torch.autograd.grad(logits.square().mean(), list(network.parameters()))
        results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
    assert max(map(relative_error, *results)) < 1e-3


def raise_compile_error(_):
    raise RuntimeError("out of resources")


@pytest.mark.parametrize(
    ("kernel", "kernel_milliseconds", "warning", "kernel_serves"),
    [
        (lambda x: (2 * x,), 1, None, True),
        (lambda x: (2 * x,), 3, None, False),
        (lambda x: (2.1 * x,), 1, "differs", False),
        (lambda x: (x * torch.nan,), 1, "differs", False),
        (raise_compile_error, 1, "out of resources", False),
    ],
)
def test_kernel_serves_only_if_right_and_fast(
    monkeypatch, recwarn, kernel, kernel_milliseconds, warning, kernel_serves
):
    monkeypatch.setattr(selection, "_uses_kernel", {})
    monkeypatch.setattr(selection, "_measure_milliseconds", mock.Mock(side_effect=[kernel_milliseconds, 2]))
    x, kernel = torch.randn(9), mock.Mock(wraps=kernel)
    for argument in (x * torch.inf, x, x):  # an overflow decides nothing
        kernel.reset_mock()
        (result,) = selection.run_selected("double", kernel, lambda x: (x + x,), argument)
        assert torch.equal(result, 2 * argument)
    assert kernel.called == kernel_serves
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)
    assert selection.describe_selections() == [f"double: Triton on {int(kernel_serves)} of 1 shapes"]


def test_average_pool_drops_incomplete_block():
    x = torch.randn(1, 2, 5, 4, 7)
    torch.testing.assert_close(layers.AveragePool((2, 2, 2))(x), F.avg_pool3d(x, 2))
