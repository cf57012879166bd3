"""The networks whose training steps we time, each as its trainer would build and run it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from torch import Tensor, nn

from nnunet_ext import hardware
from nnunet_ext.networks import layers, norms
from nnunet_ext.networks.base import Geometry, Size, memory_format
from nnunet_ext.networks.diffusion import DiffusionSegmenter, denoiser
from nnunet_ext.networks.hybrid_swin import HybridSwin
from nnunet_ext.networks.recomputing import set_recomputing
from nnunet_ext.networks.stock import accelerate, with_our_layers
from nnunet_ext.settings.diffusion import DiffusionArchitecture
from nnunet_ext.settings.hybrid_swin import HybridSwinArchitecture

HYBRID_SWIN, SWINUNETR, NNUNET = "hybrid Swin", "SwinUNETR", "nnU-Net"
ACCELERATED_NNUNET = "nnU-Net with our kernels"
DIFFUSION, PLAIN_DIFFUSION = "diffusion", "plain fp32 diffusion"


@dataclass(frozen=True)
class Contender:
    name: str
    patch: Size
    batch: int
    compiled: bool = False
    channels_last: bool = False  # for peers; ours always are
    recomputing: bool = False

    def __str__(self) -> str:
        options = [key.replace("_", "-") for key, value in vars(self).items() if value is True]
        return ", ".join([self.name, *options])

    def network(self) -> nn.Module:
        if self.name == HYBRID_SWIN:
            paper = HybridSwinArchitecture(channel_groups=((0, 1), (2, 3)))
            network = HybridSwin(4, 3, Geometry.isotropic(dims=3, steps=4), paper)
            network.supervise_deeply(True)
            return network
        if self.name == SWINUNETR:
            from monai.networks.nets import SwinUNETR

            return SwinUNETR(4, 3, feature_size=48, use_flash_attention=True)
        if self.name == NNUNET:
            return stock_unet()
        if self.name == ACCELERATED_NNUNET:
            return accelerate(stock_unet())
        design = DiffusionArchitecture(et_channels=(0, 1), outputs=("WT", "TC", "ET"))
        network = DiffusionSegmenter(4, Geometry.isotropic(dims=2, steps=3), design)
        return network if self.name == DIFFUSION else _plain(network)

    def step(self, device: torch.device, *, training: bool = True) -> Callable[[], None]:
        """A forward and a backward pass, or without `training` a forward pass as in prediction."""
        network = self.network().to(device).train(training)
        set_recomputing(network, self.recomputing)
        inputs = [torch.randn(self.batch, 4, *self.patch, device=device)]
        if self.name in (DIFFUSION, PLAIN_DIFFUSION):
            inputs.append((inputs[0][:, :3] > 1).float())
        if self.channels_last:
            layout = memory_format(len(self.patch))
            network, inputs = network.to(memory_format=layout), [inputs[0].to(memory_format=layout)]
        dtype = hardware.compute_dtype("fp32" if self.name == PLAIN_DIFFUSION else "auto", device)
        if training and (device.type, dtype) == ("cpu", torch.bfloat16):
            with_our_layers(network)  # in bf16 these are torch's own, but where its gradient would crash
        run = torch.compile(network, disable=not self.compiled)

        def step() -> None:
            network.zero_grad()
            with torch.inference_mode(not training), hardware.autocast(dtype, device):
                outputs = run(*inputs)
            if training:
                outputs = [outputs] if isinstance(outputs, Tensor) else outputs
                sum(F.softplus(output.float()).mean() for output in outputs).backward()

        return step


def stock_unet() -> nn.Module:
    """What nnU-Net plans for BraTS at 1 mm."""
    return PlainConvUNet(
        input_channels=4,
        n_stages=6,
        features_per_stage=(32, 64, 128, 256, 320, 320),
        conv_op=nn.Conv3d,
        kernel_sizes=3,
        strides=(1, 2, 2, 2, 2, 2),
        n_conv_per_stage=2,
        num_classes=3,
        n_conv_per_stage_decoder=2,
        conv_bias=True,
        norm_op=nn.InstanceNorm3d,
        norm_op_kwargs={"affine": True},
        nonlin=nn.LeakyReLU,
        nonlin_kwargs={"inplace": True},
        deep_supervision=True,
    )


def _plain(network: DiffusionSegmenter) -> nn.Module:
    """The same networks with torch's own layers and layout. It changes the process, which is its own."""
    layers.runs_in_numba = norms.runs_in_numba = lambda x: False
    denoiser.channels_last = network.prepare = lambda x: x  # type: ignore[assignment, method-assign]
    return network.to(memory_format=torch.contiguous_format)
