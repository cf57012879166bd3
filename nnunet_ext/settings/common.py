"""The settings that every method has. docs/settings.md explains each."""

import itertools
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from nnunet_ext.brats.schemes import label_values
from nnunet_ext.brats.sequences import sequence_named
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json

FORMAT = 1  # of the sections in the plans
# A field's default is also the value of every stored model that predates the field, so it must reproduce
# the earlier behaviour. A trainer applies these on top when it starts a new model.
NEW_MODEL_DEFAULTS: Json = {"local_batch_norm_samples": 8}
Fraction = Annotated[float, Field(ge=0, lt=1)]
Channels = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Prediction(Section):
    """These may change after training, so they are no part of a model's identity."""

    tile_step: Annotated[float, Field(gt=0, le=1)] = 0.5
    mirror_axes: tuple[Literal[0, 1, 2], ...] | None = None  # None: all that augmentation mirrors
    precision: Precision = "auto"


class Settings(Prediction):
    """The recipe. Each method adds its own settings, and fills in what depends on the dataset."""

    PREDICTION_KEYS: ClassVar[frozenset[str]] = frozenset(Prediction.model_fields)
    MAX_STRIDES: ClassVar[int]

    format: PositiveInt = FORMAT
    method: str

    epochs: PositiveInt = 1000
    iterations_per_epoch: PositiveInt = 250
    validation_iterations: PositiveInt = 50
    minutes: PositiveFloat | None = None
    seed: NonNegativeInt = 0

    optimizer: Literal["adamw", "adam", "muon"] = "adamw"
    learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 1e-2
    warmup: Fraction = 0.05
    averaging: Fraction = 0.999
    augmentation: Literal["nnunet", "mirror", "none"] = "nnunet"
    shading: NonNegativeFloat = 0
    foreground_fraction: Annotated[float, Field(ge=0, le=1)] = 0.33
    local_batch_norm_samples: PositiveInt | None = None

    def resolved(self, dataset: Json, dims: int) -> Self:
        """With nothing left to infer, since prediction builds the network without the dataset.json."""
        regions, outputs = output_values(dataset)
        if any(first < later for first, later in itertools.combinations(outputs, 2)):
            raise UserError(
                f"nnU-Net paints the regions {list(dataset['labels'])} in this order, so a larger one would "
                "cover a smaller. List them from largest to smallest in dataset.json, and preprocess again."
            )
        if regions and (order := dataset.get("regions_class_order")) and not _paints_regions(outputs, order):
            raise UserError(
                f"regions_class_order {order} in dataset.json would not paint its regions. "
                "Give each region the value that it has and the regions inside it lack, and preprocess again."
            )
        return self.with_mirror_axes(dims)

    def with_mirror_axes(self, dims: int) -> Self:
        trained = () if self.augmentation == "none" else tuple(range(dims))
        axes = trained if self.mirror_axes is None else self.mirror_axes
        if len(set(axes)) < len(axes) or any(axis >= dims for axis in axes):
            raise UserError(
                f"mirror_axes={list(axes)} must be distinct axes of a {dims}-D patch, counted from 0."
            )
        return self.model_copy(update={"mirror_axes": axes})


def check_format(found: object, latest: int, source: object) -> None:
    """Every format from 1 to `latest` is readable."""
    if found not in range(1, latest + 1):
        raise UserError(
            f"{source} has format {found!r}, and the latest known is {latest}. Upgrade nnunet-ext."
        )


def _paints_regions(regions: list[frozenset[int]], values: list[int]) -> bool:
    """Whether each region's value counts towards it, and towards no smaller region inside it."""
    return len(values) == len(regions) and all(
        value in region and not any(value in inner for inner in regions if inner < region)
        for region, value in zip(regions, values, strict=True)
    )


def channel_names(dataset: Json) -> dict[str, str]:
    return dataset.get("channel_names") or dataset["modality"]  # nnU-Net takes either key


def channels_in_order(dataset: Json) -> list[str]:
    """Each under our name for its sequence, if it is one."""
    in_order = sorted(channel_names(dataset).items(), key=lambda item: int(item[0]))
    return [sequence_named(name) or name for _, name in in_order]


def output_values(dataset: Json) -> tuple[bool, list[frozenset[int]]]:
    """Whether nnU-Net trains this dataset on regions, and the mask values behind each network output."""
    labels = label_values(dataset)
    if any(len(values) > 1 for values in labels.values()):
        return True, list(labels.values())
    return False, sorted({frozenset([0]), *labels.values()}, key=min)


def check_channels(setting: str, channels: tuple[int, ...], dataset: Json) -> None:
    count = len(channel_names(dataset))
    if max(channels) >= count:
        raise UserError(f"{setting} names channel {max(channels)}, but the channels are 0 to {count - 1}.")
