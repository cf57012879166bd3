"""The settings of HybridSwinTrainer. The architecture's defaults are the paper's."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from nnunet_ext.brats.sequences import FLAIR, T1, T1CE, T2, channels_of
from nnunet_ext.files import Json
from nnunet_ext.settings.common import Channels, Section, Settings, channel_names, check_channels

# The paper's methods (1) to (8) of its section 4.3, in that order.
ABLATIONS: dict[str, Json] = {
    "no_mscam": {"mscam": False},
    "no_pairing": {"swin_stems": 1},
    "no_cnn": {"cnn_stems": 0},
    "no_tdsm": {"tdsm": False},
    "swin_only": {"cnn_stems": 0, "skips": False, "mscam": False},
    "cnn_only": {"swin_stems": 0, "mscam": False},
    "cnn_only_no_tdsm": {"swin_stems": 0, "mscam": False, "tdsm": False},
    "paired_cnn": {"swin_stems": 0, "cnn_stems": 2, "tdsm": False},
}


class HybridSwinArchitecture(Section):
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (24, 48, 96, 192, 384)
    depths: tuple[PositiveInt, PositiveInt, PositiveInt] = (2, 2, 2)
    window: PositiveInt = 7
    head_size: PositiveInt = 16
    norm: Literal["instance", "batch"] = "instance"
    deep_supervision: bool = True
    channel_groups: tuple[Channels, Channels] | None = None  # None: (T1, T1ce) and (T2, FLAIR), by name

    swin_stems: Literal[0, 1, 2] = 2
    cnn_stems: Literal[0, 1, 2] = 1
    mscam: bool = True
    tdsm: bool = True
    skips: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.swin_stems or self.cnn_stems):
            raise ValueError("swin_stems=0 with cnn_stems=0 leaves no encoder")
        if self.swin_stems and any(width % self.head_size for width in self.widths[1:-1]):
            raise ValueError(f"head_size={self.head_size} must divide the middle widths {self.widths[1:-1]}")
        return self

    def stem_inputs(self, stems: int, in_channels: int) -> list[tuple[int, ...]]:
        """The channels of each stem: a single stem takes all, and two take a group each."""
        if stems < 2:
            return [tuple(range(in_channels))] * stems
        if self.channel_groups is None:
            raise ValueError("two stems need channel_groups")
        return list(self.channel_groups)


class HybridSwinSettings(Settings, HybridSwinArchitecture):
    MAX_STRIDES = 4

    method: Literal["hybrid-swin"] = "hybrid-swin"
    cross_entropy_weight: NonNegativeFloat = 1.0

    def resolved(self, dataset: Json, dims: int) -> Self:
        groups = self.channel_groups
        if groups is not None:
            check_channels("channel_groups", groups[0] + groups[1], dataset)
        elif 2 in (self.swin_stems, self.cnn_stems):
            way_out = "'channel_groups=[[0,1],[2,3]]'"
            channels = channels_of((T1, T1CE, T2, FLAIR), channel_names(dataset), way_out)
            groups = channels[:2], channels[2:]
        return super().resolved(dataset, dims).model_copy(update={"channel_groups": groups})
