"""The settings of the baselines and controls that `benchmark` sets beside the two methods."""

import sys
from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nnunet_ext.settings.common import Fraction, Settings
from nnunet_ext.settings.diffusion import DiffusionSettings, Widths


class StockSettings(Settings):
    """nnU-Net's own recipe."""

    MAX_STRIDES = sys.maxsize

    method: Literal["stock"] = "stock"
    optimizer: Literal["sgd"] = "sgd"  # type: ignore[assignment]
    learning_rate: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 3e-5
    warmup: Fraction = 0
    averaging: Fraction = 0
    deep_supervision: Literal[True] = True


class UNetSettings(Settings):
    """The hybrid Swin's recipe, for the network that the plans describe."""

    MAX_STRIDES = sys.maxsize

    method: Literal["unet"] = "unet"
    cross_entropy_weight: NonNegativeFloat = 1.0
    deep_supervision: bool = True


class SwinUNETRSettings(Settings):
    MAX_STRIDES = 1  # its strides are its own, so the plans only give the number of axes
    HALVINGS: ClassVar[int] = 5

    method: Literal["swinunetr"] = "swinunetr"
    cross_entropy_weight: NonNegativeFloat = 1.0
    feature_size: Annotated[int, Field(gt=0, multiple_of=12)] = 48
    window: PositiveInt = 7
    norm: Literal["instance", "batch"] = "instance"


class PlainDenoiserSettings(Settings):
    MAX_STRIDES = DiffusionSettings.MAX_STRIDES

    method: Literal["plain-denoiser"] = "plain-denoiser"
    widths: Widths = DiffusionSettings().widths
    blocks: PositiveInt = DiffusionSettings().blocks
    class_balance: Annotated[float, Field(ge=0, le=1)] = DiffusionSettings().class_balance
