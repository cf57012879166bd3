"""How closely `exact` agrees with the stock masks, and what `fast` loses, on fold 0's validation cases."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from nnunet_ext.brats.cases import MASK, find_cases
from nnunet_ext.brats.schemes import REGIONS, scheme_of_dataset
from nnunet_ext.brats.volumes import read_mask
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.files import read_json

from measure import machine
from predict import Race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="its folder in nnUNet_raw, as `import` wrote it")
    parser.add_argument("splits", type=Path, help="its splits_final.json")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(machine(args.device))
    names = read_json(args.splits)[0]["val"]
    cases = [case for case in find_cases([args.dataset])[0] if case.name in names]
    scheme = scheme_of_dataset(read_json(args.dataset / "dataset.json"))

    def scores(first: list[Path], second: list[Path]) -> np.ndarray:
        """(cases, regions)."""
        pairs = [[read_mask(path)[0].voxels for path in pair] for pair in zip(first, second, strict=True)]
        return np.array(
            [[dice(*(np.isin(m, scheme.region(r)) for m in pair)) for r in REGIONS] for pair in pairs]
        )

    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            race = Race(model, cases, Path(folder), args.device)
            race.stock()
            masks = {}
            for name in ("stock", "exact", "fast"):
                if name != "stock":
                    race.ours(name, "--scheme", scheme.name)
                masks[name] = [race.folder / name / f"{case}.nii.gz" for case in cases]
            agreement = scores(masks["stock"], masks["exact"])
            mean, lowest = agreement.mean(0).round(4), agreement.min(0).round(4)
            print(f"  exact against stock, WT TC ET: mean {mean}, lowest {lowest}")
            means = {
                name: scores([case.file(MASK) for case in cases], own).mean() for name, own in masks.items()
            }
            print(
                "  mean Dice: " + ", ".join(f"{name} {mean:.4f}" for name, mean in means.items()), flush=True
            )


if __name__ == "__main__":
    main()
