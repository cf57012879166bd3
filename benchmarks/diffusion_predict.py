"""Times our diffusion predictor beside the plain loop on one case: a trained small model, and paper-sized."""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nnunet_ext.brats.cases import MASK, find_cases
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.inference.diffusion import DiffusionPredictor
from nnunet_ext.inference.sweep import Sweep, sweeping
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.diffusion import DiffusionSegmenter
from nnunet_ext.settings.diffusion import DiffusionArchitecture

from measure import isolated, load_model, machine, seconds
from plain_diffusion import plain_loop

PAPER_SAMPLING = {"steps": 5, "refine": True, "et_samples": 5}
SMALL_SAMPLING = {"steps": 2, "refine": False}  # as in 2d_small
PLANNED_PATCH = (192, 160)  # nnU-Net's 2d patch for BraTS at 1 mm


class KnownExtent(DiffusionPredictor):
    """Untrained weights find no tumour, so the reference mask says where it is."""

    def __init__(self, network: DiffusionSegmenter, sweep: Sweep, extent: Tensor) -> None:
        super().__init__(network, sweep)
        self.extent = sweep.tiling.pad(extent.to(sweep.volume.device))[0][0]

    def suspicious(self, first: Tensor) -> Tensor:
        return self.extent

    def tumour(self, logits: Tensor) -> Tensor:
        return self.extent


def prepare(
    args: argparse.Namespace, paper_sized: bool, changes: dict
) -> tuple[DiffusionSegmenter, Tiling, Tensor, Tensor]:
    """The network, its tiling without mirrors, the preprocessed case and its whole tumour."""
    predictor = load_model(args.model, args.device)
    configuration = copy.deepcopy(predictor.configuration_manager)
    network, patch = predictor.network, tuple(configuration.patch_size)
    if paper_sized:
        design = DiffusionArchitecture(et_channels=tuple(network.et_channels), outputs=network.outputs)
        network, patch = DiffusionSegmenter(len(SEQUENCES), Geometry.isotropic(2, 3), design), PLANNED_PATCH
        configuration.configuration["spacing"] = [1.0, 1.0]
    network.design = network.design.model_copy(update=changes)
    (case,), _ = find_cases([args.case])
    volume, mask, _ = configuration.preprocessor_class(verbose=False).run_case(
        [str(case.file(sequence)) for sequence in SEQUENCES],
        str(case.file(MASK)),
        predictor.plans_manager,
        configuration,
        predictor.dataset_json,
    )
    return (
        network.to(args.device).eval(),
        Tiling(patch, 0.5, ()),
        torch.tensor(volume),
        torch.tensor(mask > 0),
    )


def ours(args: argparse.Namespace, paper_sized: bool, changes: dict) -> tuple[float, np.ndarray]:
    network, tiling, volume, extent = prepare(args, paper_sized, changes)
    logits = []

    def predict() -> None:
        with sweeping(network, volume, tiling) as sweep:
            predictor = (
                KnownExtent(network, sweep, extent) if paper_sized else DiffusionPredictor(network, sweep)
            )
            logits.append(sweep.unpadded(predictor.logits()))

    taken = seconds(predict)
    return taken, (logits[0] > 0).numpy()


def plain(args: argparse.Namespace, paper_sized: bool, changes: dict) -> tuple[float, np.ndarray]:
    network, tiling, volume, _ = prepare(args, paper_sized, changes)
    network.to(memory_format=torch.contiguous_format)
    tiles = tiling.tiles(tiling.pad(volume)[0].shape[1:])
    timed = (
        [tiles[i] for i in np.linspace(0, len(tiles) - 1, args.slices, dtype=int)] if paper_sized else tiles
    )
    logits = []
    taken = seconds(lambda: logits.append(plain_loop(network, volume.to(args.device), tiling, timed)))
    return taken * len(tiles) / len(timed), (logits[0] > 0).cpu().numpy()


def compare(args: argparse.Namespace, paper_sized: bool, sampling: dict, variants: list[dict]) -> None:
    print(f"{'Paper-sized' if paper_sized else 'Trained small model'}, {sampling}")
    (baseline, wanted), peak = isolated(plain, args, paper_sized, sampling)
    print(f"  {'plain loop':<34}{baseline:8.1f} s {peak:6.2f} GB", flush=True)
    for changes in variants:
        (taken, masks), peak = isolated(ours, args, paper_sized, sampling | changes)
        name = " ".join(["ours", *(f"{key}={value}" for key, value in changes.items())])
        line = f"  {name:<34}{taken:8.1f} s {peak:6.2f} GB"
        if "et_samples" not in changes:  # more samples are run only for their memory
            line += f"  {baseline / taken:.1f}x"
            if not paper_sized:
                pairs = zip(wanted, masks, strict=True)
                line += "  Dice to the plain loop: " + ", ".join(
                    f"{dice(a, b):.4f} of {a.sum()}" for a, b in pairs
                )
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a 2d_small results folder, region-based, with fold 0")
    parser.add_argument("case", type=Path, help="a BraTS case folder with a mask")
    parser.add_argument(
        "--slices", type=int, default=5, help="the paper-sized plain loop is scaled from these"
    )
    parser.add_argument("--sizes", nargs="+", choices=["small", "paper"], default=["small", "paper"])
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(machine(args.device))
    if "small" in args.sizes:
        compare(args, False, PAPER_SAMPLING, [{}, {"screening": 0, "context": None}, {"et_samples": 15}])
        compare(args, False, SMALL_SAMPLING, [{}])
    if "paper" in args.sizes:
        compare(args, True, PAPER_SAMPLING, [{}])


if __name__ == "__main__":
    main()
