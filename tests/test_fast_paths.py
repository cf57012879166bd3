"""Each hand-written path against a plain float64 reference, gradients included."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext import hardware
from nnunet_ext.errors import UserError
from nnunet_ext.networks import lanes, layers, winograd
from nnunet_ext.networks.base import channels_last
from nnunet_ext.networks.hybrid_swin.attention import WindowAttention
from nnunet_ext.networks.norms import InstanceNorm, batch_norm
from nnunet_ext.networks.stock import accelerate

import plain_hybrid_swin as plain
from helpers import CPU, randomised, relative_error


def assert_agree(fast, reference, inputs, tolerance):
    """Runs `fast` on fp32 inputs and `reference` on float64 copies, and compares values and gradients."""
    exact = [x.detach().double().requires_grad_() for x in inputs]
    got, wanted = fast(*inputs), reference(*exact)
    direction = torch.randn_like(wanted)
    pairs = zip(
        (got, *torch.autograd.grad(got, inputs, direction.to(got.dtype))),
        (wanted, *torch.autograd.grad(wanted, exact, direction)),
        strict=True,
    )
    for value, target in pairs:
        assert (value - target).norm() <= tolerance * (target.norm() + 1)


@given(
    size=st.tuples(*[st.integers(1, 14)] * 3),
    channels=st.tuples(*[st.sampled_from([1, 5, 24, 200])] * 2),
    dilation=st.sampled_from([1, 2, 5]),
    kernel=st.sampled_from([(3, 3), (3, 3, 3), (1, 3, 3)]),
    cached=st.sampled_from([0, 1 << 30]),
)
def test_winograd_is_a_convolution(size, channels, dilation, kernel, cached):
    torch.manual_seed(0)
    shapes = (2, channels[0], *size[: len(kernel)]), (*channels[::-1], *kernel), channels[1:]
    direct = F.conv3d if len(kernel) == 3 else F.conv2d
    with mock.patch.multiple(
        winograd, _MOST_CACHED_FILTERS=cached, _NUMBERS_PER_CHUNK=1, _MIN_BLOCKS_PER_CHUNK=7
    ):
        assert_agree(
            lambda x, w, b: winograd.convolve(x, w, b, (dilation,) * len(kernel)),
            lambda x, w, b: direct(x, w, b, padding="same", dilation=dilation),
            [torch.randn(shape, requires_grad=True) for shape in shapes],
            3e-5,
        )


@given(rows=st.integers(1, 5), columns=st.integers(1, 7), terms=st.integers(1, 150), adding=st.booleans())
def test_our_product_equals_numpys_and_stays_in_its_part(rows, columns, terms, adding):
    rows, columns, random = rows * lanes.ROWS, columns * lanes.WIDTH, np.random.default_rng(0)
    shapes = (terms, rows), (terms, columns), (rows + 2, columns + 2)
    a, b, around = (random.standard_normal(shape, np.float32) for shape in shapes)
    wanted = around.astype(float)
    wanted[1:-1, 1:-1] = a.T.astype(float) @ b + adding * wanted[1:-1, 1:-1]
    lanes.multiply(a.T, b, around[1:-1, 1:-1], adding)
    np.testing.assert_allclose(around, wanted, atol=1e-4)


def test_winograd_refuses_an_input_of_other_channels():
    with pytest.raises(ValueError, match="does not fit"):
        layers.conv(16, 8, (3, 3))(torch.zeros(1, 8, 32, 32))


@pytest.mark.parametrize("norm", [torch.nn.InstanceNorm2d, torch.nn.BatchNorm2d])
def test_a_stock_network_trains_and_predicts_alike_with_our_layers(norm):
    options = {"norm_op": norm, "norm_op_kwargs": {"affine": True}, "nonlin": torch.nn.LeakyReLU}
    stock = randomised(PlainConvUNet(4, 2, (8, 12), torch.nn.Conv2d, 3, (1, 2), 2, 3, 1, True, **options))
    ours, x = accelerate(copy.deepcopy(stock)).train(), torch.randn(2, 4, 32, 24, requires_grad=True)
    assert not any(
        type(layer) in (norm, torch.nn.LeakyReLU) for layer in ours.encoder.stages[0][0].convs[0].all_modules
    )
    assert_agree(ours, stock.double().train(), [x], 1e-3)
    with torch.no_grad():
        assert relative_error(ours.eval()(x), stock.eval()(x.double())) < 1e-4


def test_layers_take_winograd_in_fp32_only():
    layer, x = layers.conv(48, 48, (3, 3, 3), dilation=2), channels_last(torch.randn(1, 48, 7, 40, 40))
    y = layer(x)
    assert "_Convolution" in y.grad_fn.name()
    assert relative_error(y, F.conv3d(x.double(), layer.weight.double(), padding=2, dilation=2)) < 1e-5
    with hardware.autocast(torch.bfloat16, CPU):
        assert not layer._suits_winograd(x)


@given(
    size=st.lists(st.integers(1, 9), min_size=2, max_size=3),
    window=st.sampled_from([2, 3, 4, 7]),
    shifted=st.booleans(),
)
def test_window_attention_equals_masked_attention(size, window, shifted):
    torch.manual_seed(0)
    assert_attention_agrees(size, window, window // 2 * shifted, CPU)


def assert_attention_agrees(size, window, shift, device, channels=8, heads=2):
    attention = randomised(WindowAttention(channels, heads, window, shift, len(size)))
    names, parameters = zip(*attention.named_parameters(), strict=True)

    def fast(x, *tensors):
        moved = {name: tensor.to(device) for name, tensor in zip(names, tensors, strict=True)}
        return torch.func.functional_call(attention, moved, x.to(device)).cpu()

    def reference(x, *tensors):
        return plain.window_attention(x, plain.Weights(dict(zip(names, tensors, strict=True))), window, shift)

    assert_agree(fast, reference, [torch.randn(2, *size, channels, requires_grad=True), *parameters], 1e-5)


def test_attention_keeps_no_matrix_for_each_window():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
        WindowAttention(16, 1, 7, 0, 3)(torch.randn(1, 21, 21, 21, 16, requires_grad=True))
    assert max(kept) == 21**3 * 3 * 16


@pytest.mark.parametrize("shape", [(2, 5, 7, 9), (2, 3, 4, 5, 6), (1, 8, 96, 96, 96)])
@pytest.mark.parametrize("slope", [1, 0.01])
def test_instance_norm_stays_exact_on_a_constant_background(shape, slope):
    torch.manual_seed(0)
    norm, x = randomised(InstanceNorm(shape[1], slope)), 1 + 0.1 * torch.randn(shape)
    x[:, :, : shape[2] // 2] = 1.37
    inputs = [channels_last(x).requires_grad_(), norm.weight, norm.bias]

    def reference(x, weight, bias):
        # The fp32 result says on which side of the kink a voxel lies, where rounding could tell either way.
        return F.instance_norm(x, weight=weight, bias=bias) * torch.where(norm(inputs[0]) > 0, 1, slope)

    assert_agree(lambda x, *_: norm(x), reference, inputs, 1e-4)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5, 6), (2, 3, 4, 5, 6), (6, 5, 7, 9)])
@pytest.mark.parametrize("path", [InstanceNorm._for_gpu, InstanceNorm._plain])
def test_instance_norm_off_the_cpu(shape, path):
    torch.manual_seed(0)
    norm = randomised(InstanceNorm(shape[1]))
    inputs = [channels_last(torch.randn(shape)).requires_grad_(), norm.weight, norm.bias]
    assert_agree(
        lambda x, *_: path(norm, x), lambda x, w, b: F.instance_norm(x, weight=w, bias=b), inputs, 1e-4
    )


@given(
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([1, 5, 24, 300]), st.integers(2, 40), st.integers(2, 40)
    ),
    slope=st.sampled_from([0, 0.01, 1]),
    shared_shift=st.booleans(),
    with_residual=st.booleans(),
)
def test_joined_batch_norm_equals_its_parts(shape, slope, shared_shift, with_residual):
    torch.manual_seed(0)
    layer = randomised(torch.nn.BatchNorm2d(shape[1])).train()
    exact = copy.deepcopy(layer).double()
    shapes = shape, (1 if shared_shift else shape[0], shape[1]), *[shape] * with_residual
    inputs, results = [torch.randn(each, requires_grad=True) for each in shapes], []

    def fast(_weight, _bias, x, shift, residual=None):
        results.append(batch_norm(layer, x, slope, shift=shift, residual=residual))
        return results[-1]

    def reference(weight, bias, x, shift, residual=0):
        y = torch.func.functional_call(exact, {"weight": weight, "bias": bias}, x)
        return (y + shift[..., None, None] + residual) * torch.where(results[-1] > 0, 1, slope)

    assert_agree(fast, reference, [layer.weight, layer.bias, *inputs], 1e-4)
    torch.testing.assert_close(
        layer.state_dict(), exact.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5
    )
    with torch.no_grad():
        wanted = F.leaky_relu(exact.eval()(inputs[0].double()), slope)
        assert relative_error(batch_norm(layer.eval(), inputs[0], slope), wanted) < 1e-5


def test_norms_round_bf16_as_torch_does_and_keep_nan():
    torch.manual_seed(0)
    norm, x = randomised(InstanceNorm(5, 0.01)), torch.randn(2, 5, 6, 7, 9).bfloat16()
    narrow, wide = x.clone().requires_grad_(), x.float().requires_grad_()
    for each in (narrow, wide):
        norm(each).backward(x.flip(0).to(each.dtype))
    assert (norm(narrow) != norm(wide).bfloat16()).float().mean() < 1e-3  # ties round away from zero
    assert relative_error(narrow.grad.float(), wide.grad) < 5e-3
    x[0, 0, 0] = torch.nan
    assert norm(x)[0, 0].isnan().all() and InstanceNorm(5, 0)(x.float())[0, 0].isnan().all()


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_precision_follows_the_processor(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    assert hardware.compute_dtype("auto", CPU) == dtype
    assert hardware.compute_dtype("fp32", CPU) == torch.float32
    with pytest.raises(UserError, match="needs CUDA"):
        hardware.compute_dtype("fp16", CPU)


@pytest.mark.parametrize("size", [(1, 1, 1), (2, 8, 8), (3, 3, 3), (4, 4, 4), (7, 7, 7), (8, 2, 2), (2, 2)])
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (3, 1, 5), (7, 1, 1)])
def test_a_small_map_gets_its_gradient_in_bf16(size, kernel, stride, dilation):
    torch.manual_seed(0)
    layer = layers.conv(16, 16, (kernel,) * len(size), stride=stride, dilation=dilation)
    x = channels_last(torch.randn(4, 16, *size))
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
    assert output.dtype == torch.bfloat16
    found, wanted = (torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in (output, layer(x)))
    assert relative_error(found, wanted) < 0.02
