"""Pictures of masks over a scan."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from nnunet_ext.brats.schemes import Scheme
from nnunet_ext.brats.volumes import Volume

COLOURS = {"WT": "#009e73", "TC": "#d55e00", "ET": "#f0e442"}  # painted in this order; colour-blind safe


def draw_overlays(scan: Volume, masks: Mapping[str, tuple[Volume, Scheme]]) -> Figure:
    """One panel for each named mask, at the axial slice where the masks together are largest."""

    def upright(volume: Volume) -> np.ndarray:
        return replace(scan, voxels=volume.on_grid_of(scan)).oriented(np.eye(4)).voxels

    grey, voxels = upright(scan), [upright(mask) for mask, _ in masks.values()]
    level = int(np.argmax(sum(np.count_nonzero(each, axis=(0, 1)) for each in voxels)))
    across, along, _ = scan.oriented(np.eye(4)).spacing
    figure = Figure(figsize=(2.6 * len(masks), 3.3), layout="constrained")
    panels = figure.subplots(1, len(masks), squeeze=False)[0]
    for axes, (name, (_, scheme)), mask in zip(panels, masks.items(), voxels, strict=True):
        paint = np.zeros((*grey.shape[1::-1], 4))
        for region, colour in COLOURS.items():
            paint[np.isin(mask[..., level].T, scheme.region(region))] = to_rgba(colour, 0.6)
        for layer in (grey[..., level].T, paint):
            axes.imshow(layer, "gray", origin="lower", aspect=along / across, interpolation="nearest")
        axes.set_title(name, parse_math=False)
        axes.set_axis_off()
    legend = [Patch(color=colour, label=region) for region, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure
