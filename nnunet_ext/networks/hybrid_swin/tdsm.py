"""TDsM, the triple down-sampling module (section 3.2.2)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_ext.networks.base import Size
from nnunet_ext.networks.layers import AveragePool, conv, pointwise, pool_blocks
from nnunet_ext.networks.recomputing import Recomputable


class TDsM(Recomputable):
    """Average pooling, max pooling and a strided convolution, joined by a pointwise convolution.

    With `triple` false, max pooling stands alone, as in the paper's ablations.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel: Size, stride: Size, *, triple: bool
    ) -> None:
        super().__init__()
        self.stride = stride
        self.average = AveragePool(stride)
        self.strided = conv(in_channels, in_channels, kernel, stride=stride) if triple else None
        self.join = pointwise(in_channels * (3 if triple else 1), out_channels, len(stride))

    def compute(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # a reduction fuses with its neighbours, and stores no indices
            largest = pool_blocks(x, self.stride, Tensor.amax)
        else:
            largest = (F.max_pool3d if len(self.stride) == 3 else F.max_pool2d)(x, self.stride)
        if self.strided is None:
            return self.join(largest)
        return self.join(self.average(x), largest, self.strided(x))
