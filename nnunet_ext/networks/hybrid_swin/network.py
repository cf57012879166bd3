"""The whole network (section 3.1)."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_ext.networks.base import Geometry, Segmenter, memory_format, select_channels
from nnunet_ext.networks.hybrid_swin.cnn_branch import CNNBranch
from nnunet_ext.networks.hybrid_swin.decoder import Decoder
from nnunet_ext.networks.hybrid_swin.mscam import MScAM
from nnunet_ext.networks.hybrid_swin.swin_stem import SwinStem
from nnunet_ext.settings.hybrid_swin import HybridSwinArchitecture


class HybridSwin(Segmenter):
    """Swin stems on pairs of sequences and a CNN on all of them, under one decoder that MScAM steers.

    Example:
        >>> paper = HybridSwinArchitecture(channel_groups=((0, 1), (2, 3)))
        >>> network = HybridSwin(4, 3, Geometry.isotropic(dims=3, steps=4), paper)
        >>> network(torch.zeros(1, 4, 32, 48, 32)).shape
        torch.Size([1, 3, 32, 48, 32])
    """

    def __init__(
        self, in_channels: int, out_channels: int, geometry: Geometry, design: HybridSwinArchitecture
    ) -> None:
        super().__init__(geometry, in_channels, out_channels)
        depth = len(geometry.strides)
        widths = design.widths[: depth + 1]
        self.swin_groups = design.stem_inputs(design.swin_stems, in_channels)
        self.cnn_groups = design.stem_inputs(design.cnn_stems, in_channels)

        self.swin_stems = nn.ModuleList(
            SwinStem(
                len(group),
                widths[1:],
                geometry.strides,
                depths=design.depths,
                window=design.window,
                head_size=design.head_size,
            )
            for group in self.swin_groups
        )
        self.cnn_stems = nn.ModuleList(
            CNNBranch(len(group), widths, geometry, norm=design.norm, tdsm=design.tdsm)
            for group in self.cnn_groups
        )
        self.mscams = nn.ModuleList(
            MScAM(widths[level], geometry.kernels[level]) for level in range(1, depth + 1) if design.mscam
        )
        self.skips = design.skips
        swin, cnn = [[0, *widths[1:]]] * design.swin_stems, [widths] * design.cnn_stems
        joined = [sum(stem[level] for stem in self._entering(level, swin, cnn)) for level in range(depth + 1)]
        heads = depth if design.deep_supervision else 1
        self.decoder = Decoder(joined, widths, out_channels, geometry, norm=design.norm, heads=heads)
        self.to(memory_format=memory_format(geometry.dims))

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        """Logits (B, K, *size); under deep supervision, a list of them from fine to coarse."""
        return self.decoder(*self._encode(self.prepare(image)))

    def supervise_deeply(self, enabled: bool) -> None:
        self.decoder.deep_supervision = enabled

    def _encode(self, image: Tensor) -> tuple[list[list[Tensor]], dict[int, Tensor]]:
        # Each stem's maps by level. A Swin stem has none at level 0.
        swin = [[None, *maps] for maps in _run(self.swin_stems, self.swin_groups, image)]
        cnn = _run(self.cnn_stems, self.cnn_groups, image)
        attention = {
            level: mscam(*[maps[level] for maps in swin or cnn])
            for level, mscam in enumerate(self.mscams, start=1)
        }
        levels = range(len(self.geometry.kernels))
        return [[maps[level] for maps in self._entering(level, swin, cnn)] for level in levels], attention

    def _entering(self, level: int, swin: list, cnn: list) -> list:
        """The stems that feed the decoder at a level: all at the deepest, and above it the skips."""
        if level == len(self.geometry.strides):
            return swin + cnn
        if not self.skips:
            return []
        return cnn or (swin if level > 0 else [])


def _run(stems: nn.ModuleList, groups: Sequence[Sequence[int]], image: Tensor) -> list[list[Tensor]]:
    return [stem(select_channels(image, group)) for stem, group in zip(stems, groups, strict=True)]
