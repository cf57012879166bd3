"""Puts our fast layers into a network that is not ours, such as nnU-Net's plain and residual U-Nets."""

from typing import Any

import torch
from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder
from torch import Tensor, nn

from nnunet_ext.networks import layers
from nnunet_ext.networks.base import Size, channels_last, memory_format, runs_in_triton
from nnunet_ext.networks.norms import EPSILON, InstanceNorm, batch_norm


class _BatchNorm:
    slope = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return batch_norm(self, x, self.slope)


class _BatchNorm2d(_BatchNorm, nn.BatchNorm2d):
    pass


class _BatchNorm3d(_BatchNorm, nn.BatchNorm3d):
    pass


_OURS: dict[type, type] = {
    nn.Conv2d: layers.Conv2d,
    nn.Conv3d: layers.Conv3d,
    nn.BatchNorm2d: _BatchNorm2d,
    nn.BatchNorm3d: _BatchNorm3d,
}


def with_our_layers(network: nn.Module) -> nn.Module:
    """Changes the convolutions and batch norms in place."""
    for module in network.modules():
        module.__class__ = _OURS.get(type(module), type(module))
    return network


def accelerate(network: nn.Module) -> nn.Module:
    """Changes `network` in place. It computes the same, and its weights keep their names.

    Only convolutions that instance or batch norm follows are touched, so unknown layers stay as they are.
    """
    for block in list(network.modules()):
        if type(block) is not nn.Sequential:
            continue
        if _is_conv_and_norm(block):
            _accelerate_block(block)
        elif len(block) and (stride := _pooling_stride(block[0])):
            block[0] = layers.AveragePool(stride)
    decoder: Any = getattr(network, "decoder", None)
    if type(decoder) is UNetDecoder and all(
        isinstance(stage.convs[0].all_modules, _ConvNormBlock) for stage in decoder.stages
    ):
        decoder.__class__ = _LeanDecoder
        with_our_layers(decoder.seg_layers)
        for up in decoder.transpconvs:  # their kernels equal their strides
            up.__class__ = layers.Upsample3d if len(up.stride) == 3 else layers.Upsample2d
    return network


class _ConvNormBlock(nn.Sequential):
    """A convolution, its norm and what follows. Several inputs stand for their concatenation."""

    def forward(self, *inputs: Tensor) -> Tensor:
        conv, norm, *rest = self
        # Instance norm cancels the bias, which on a GPU would cost a pass in each direction.
        skips_bias = runs_in_triton(inputs[0]) and isinstance(norm, InstanceNorm) and conv.bias is not None
        x = conv(*inputs, add_bias=not skips_bias)
        if skips_bias and torch.is_grad_enabled():
            x = _WithZeroGradient.apply(x, conv.bias)
        for layer in (norm, *rest):
            x = layer(x)
        return x


class _WithZeroGradient(torch.autograd.Function):
    """Returns `x`, and gives `parameter` the zero gradient that DDP and the optimizer expect."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor) -> Tensor:
        ctx.save_for_backward(parameter)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.zeros_like(ctx.saved_tensors[0])


class _LeanDecoder(UNetDecoder):
    """Concatenates no skips where it can avoid that. In prediction, it frees each skip after its use."""

    def forward(self, skips: list[Tensor]) -> Tensor | list[Tensor]:
        x = skips.pop()
        logits: list[Tensor] = []
        for up, stage, head in zip(self.transpconvs, self.stages, self.seg_layers, strict=True):
            first, *rest = stage.convs
            if x.is_cpu and not torch.is_grad_enabled():
                conv, *after = first.all_modules
                from_below, from_skip = map(channels_last, conv.weight.chunk(2, dim=1))
                x = conv.convolve(up(x), from_below, conv.bias)
                x += conv.convolve(skips.pop(), from_skip, None)
                rest = [*after, *rest]
            else:
                x = first.all_modules(up(x), skips.pop())
            for layer in rest:
                x = layer(x)
            if self.deep_supervision or head is self.seg_layers[-1]:
                logits.insert(0, head(x))
        return logits if self.deep_supervision else logits[0]


def _is_conv_and_norm(block: Any) -> bool:
    if len(block) < 2 or type(block[0]) not in (nn.Conv2d, nn.Conv3d):
        return False
    norm = block[1]
    if type(norm) in (nn.BatchNorm2d, nn.BatchNorm3d):
        return norm.affine and norm.track_running_stats and norm.momentum is not None
    instance = type(norm) in (nn.InstanceNorm2d, nn.InstanceNorm3d)
    return instance and (norm.affine, norm.track_running_stats, norm.eps) == (True, False, EPSILON)


def _pooling_stride(layer: Any) -> Size | None:
    """If the layer averages patches that do not overlap."""
    if type(layer) not in (nn.AvgPool2d, nn.AvgPool3d) or isinstance(layer.stride, int):
        return None
    plain = (layer.kernel_size, layer.padding, layer.ceil_mode) == (layer.stride, 0, False)
    return tuple(layer.stride) if plain else None


def _accelerate_block(block: Any) -> None:
    conv, old = block[0], block[1]
    conv.to(memory_format=memory_format(len(conv.kernel_size)))
    with_our_layers(block[:2])
    block.__class__ = _ConvNormBlock
    if not isinstance(old, _BatchNorm):
        block[1] = InstanceNorm(old.num_features)
        block[1].weight, block[1].bias = old.weight, old.bias
    if len(block) > 2 and type(block[2]) is nn.LeakyReLU:
        block[1].slope, block[2] = block[2].negative_slope, nn.Identity()
