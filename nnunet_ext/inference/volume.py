"""Predicts a whole preprocessed volume with one or several folds of a network."""

from collections.abc import Sequence

from torch import Tensor, nn

from nnunet_ext.inference.diffusion import DiffusionPredictor
from nnunet_ext.inference.sweep import Weights, sweeping
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.two_looks import TwoLooks
from nnunet_ext.networks.diffusion import DiffusionSegmenter
from nnunet_ext.settings.common import Precision


def predict_volume(
    network: nn.Module,
    volume: Tensor,
    tiling: Tiling,
    outputs: int,
    *,
    fast: TwoLooks | None = None,
    precision: Precision = "auto",
    folds: Sequence[Weights] = (),
    show_progress: bool = False,
) -> Tensor:
    """A volume (C, D, H, W) to fp32 logits (outputs, D, H, W) on the CPU."""
    with sweeping(
        network, volume, tiling, precision=precision, folds=folds, show_progress=show_progress
    ) as sweep:
        nowhere = sweep.volume.new_zeros(outputs, 1, 1, 1)
        if isinstance(network, DiffusionSegmenter):
            logits = DiffusionPredictor(network, sweep, fast=fast is not None).logits()
        elif fast:
            logits = fast.logits(sweep, nowhere)
        else:
            views = tiling.views(tiling.tiles(sweep.volume.shape[1:]))
            logits = sweep(lambda images, _: network(images), views, nowhere, "Predicting")
        return sweep.unpadded(logits)
