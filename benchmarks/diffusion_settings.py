"""Dice on fold 0 of trained diffusion models, for each number of steps and ET samples, without mirrors."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
from torch import Tensor

from nnunet_ext import paths
from nnunet_ext.brats.schemes import REGIONS, scheme_of_dataset
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.files import read_json
from nnunet_ext.inference.diffusion import DiffusionPredictor
from nnunet_ext.inference.sweep import sweeping
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.networks.diffusion import fusion

from measure import load_model

ET_SAMPLES = {1: [5], 2: [5], 5: [1, 3, 5]}  # by steps
ET_WEIGHTS = (0.5, 1.0)
ROWS = [
    (steps, samples, weight)
    for steps, counts in ET_SAMPLES.items()
    for samples, weight in [(0, 0.0), *((count, weight) for count in counts for weight in ET_WEIGHTS)]
]


class EveryRow(DiffusionPredictor):
    """Gives the logits of all rows, one after another, and samples what rows share only once."""

    def logits(self) -> Tensor:
        rows = []
        for steps, counts in ET_SAMPLES.items():
            self._use(steps=steps)
            first = self.unrefined()
            rows.append(fusion.fuse(first, self.outputs, None, 0))
            for samples in counts:
                self._use(et_samples=samples)
                et_mean = self.et_moments(self.tumour(first))[0]
                rows += [fusion.fuse(first, self.outputs, et_mean, weight) for weight in ET_WEIGHTS]
        return torch.cat(rows)

    def _use(self, **changes: int) -> None:
        self.design = self.network.design = self.design.model_copy(update=changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a results folder whose data are in nnUNet_preprocessed")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    predictor = load_model(args.model, args.device)
    network, configuration = predictor.network.to(args.device), predictor.configuration_manager
    tiling = Tiling(tuple(configuration.patch_size), network.design.tile_step, ())
    base = paths.preprocessed_dataset(predictor.plans_manager.dataset_name)
    folder = str(base / configuration.data_identifier)
    dataset, scheme = infer_dataset_class(folder)(folder), scheme_of_dataset(predictor.dataset_json)

    scores = defaultdict(list)
    for case in read_json(base / "splits_final.json")[0]["val"]:
        volume, reference, *_ = dataset.load_case(case)
        with sweeping(network, torch.tensor(volume[:]), tiling) as sweep:
            logits = sweep.unpadded(EveryRow(network, sweep).logits())
        for row, own in zip(ROWS, logits.split(network.out_channels), strict=True):
            masks = reference[:][0], predictor.label_manager.convert_logits_to_segmentation(own).numpy()
            scores[row].append(
                [dice(*(np.isin(m, scheme.region(region)) for m in masks)) for region in REGIONS]
            )
    print("steps  ET samples  et_weight      WT      TC      ET    mean")
    for (steps, samples, weight), cases in scores.items():
        means = "".join(f"{mean:8.4f}" for mean in (*np.mean(cases, 0), np.mean(cases)))
        print(f"{steps:5}{samples:12}{weight:11}{means}")


if __name__ == "__main__":
    main()
