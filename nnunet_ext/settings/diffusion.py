"""The settings of DiffusionTrainer. The architecture's defaults are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from nnunet_ext.brats.schemes import REGIONS, Tissue, scheme_of_dataset
from nnunet_ext.brats.sequences import T1, T1CE, channels_of
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.settings.common import (
    Channels,
    Fraction,
    Prediction,
    Section,
    Settings,
    channel_names,
    check_channels,
    output_values,
)

Widths = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]
Output = Literal["WT", "TC", "ET", "background", "necrosis", "oedema", "cyst", "resection cavity"]


class Sampling(Section):
    """These may change after training. docs/results.md has the table behind the defaults."""

    steps: PositiveInt = 2
    refine: bool = True
    et_samples: PositiveInt = 1
    et_weight: Annotated[float, Field(gt=0, le=1)] = 0.5
    noise_seed: NonNegativeInt = 0
    screening: Fraction = 0.1
    context: NonNegativeInt | None = 12


class DiffusionArchitecture(Sampling):
    widths: Widths = (32, 64, 128, 256)
    et_widths: Widths | None = None  # None: as `widths`
    blocks: PositiveInt = 2
    noise_levels: Annotated[int, Field(ge=2, le=1000)] = 5
    recycling: bool = True
    et_channels: Channels | None = None  # None: T1 and T1ce, by name
    outputs: tuple[Output, ...] | None = None  # what each output stands for. None: by the labels' names

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps > self.noise_levels:
            raise ValueError(f"steps={self.steps} exceeds the model's noise_levels={self.noise_levels}")
        if self.outputs is None or sorted(self.outputs) == sorted(REGIONS):
            return self
        tissues = set(self.outputs)
        if self.outputs.count("ET") != 1 or "necrosis" not in tissues or tissues & {"WT", "TC"}:
            raise ValueError("outputs must be the regions WT, TC and ET, or classes with one ET and necrosis")
        return self


class DiffusionSettings(Settings, DiffusionArchitecture):
    MAX_STRIDES = 3
    PREDICTION_KEYS = frozenset(Prediction.model_fields | Sampling.model_fields)

    method: Literal["diffusion"] = "diffusion"
    class_balance: Annotated[float, Field(ge=0, le=1)] = 0.25

    def resolved(self, dataset: Json, dims: int) -> Self:
        channels = self.et_channels or channels_of((T1, T1CE), channel_names(dataset), "'et_channels=[0,1]'")
        check_channels("et_channels", channels, dataset)
        regions, values = output_values(dataset)
        outputs = self.outputs or name_outputs(dataset)
        if len(outputs) != len(values) or regions != ("WT" in outputs):
            kind = "regions" if regions else "classes, the background first"
            raise UserError(f"outputs={list(outputs)} must name the dataset's {len(values)} {kind}.")
        update = {"et_channels": channels, "outputs": outputs, "et_widths": self.et_widths or self.widths}
        return super().resolved(dataset, dims).model_copy(update=update)


def name_outputs(dataset: Json) -> tuple[Output, ...]:
    regions, values = output_values(dataset)
    try:
        scheme = scheme_of_dataset(dataset)
        if regions:
            names = {frozenset(scheme.region(region)): region for region in REGIONS}
        else:
            names = {
                frozenset([v]): "ET" if t == Tissue.ENHANCING else str(t) for v, t in scheme.tissues.items()
            }
        names[frozenset([0])] = "background"
        return DiffusionArchitecture.model_validate({"outputs": [names.get(v) for v in values]}).outputs or ()
    except (UserError, ValueError) as error:
        example = "WT,TC,ET" if regions else "background,necrosis,oedema,ET"
        raise UserError(
            f"the label names {list(dataset['labels'])} do not settle which output is ET. Name the outputs "
            f"in order with `nnunet-ext configure --set outputs={example}`."
        ) from error
