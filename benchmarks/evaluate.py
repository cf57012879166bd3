"""Times our scorer beside a plain whole-volume one and beside MONAI, and its memory for many cases."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from monai.metrics import compute_dice, compute_hausdorff_distance

from nnunet_ext.brats.schemes import REGIONS, SCHEMES
from nnunet_ext.evaluation.folders import ScoredCase, evaluate
from nnunet_ext.evaluation.lesions import TRACKS
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.evaluation.scoring import split_regions
from nnunet_ext.evaluation.surface import Surfaces

from measure import machine, seconds
from plain_scorer import plain_scores

# A child's ru_maxrss starts at its parent's, so it reports its own high-water mark.
_PEAK = """
import sys
from nnunet_ext.cli.main import main
assert main(sys.argv[1:]) == 0
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def load(case: ScoredCase) -> tuple[list[np.ndarray], tuple[float, ...]]:
    images = [nib.load(file) for file in case.files]
    return [np.asanyarray(image.dataobj) for image in images], tuple(map(float, images[0].header.get_zooms()))


def whole_regions(case: ScoredCase, masks: list[np.ndarray]) -> list[list[np.ndarray]]:
    sides = list(zip(masks, case.schemes, strict=True))
    return [
        [np.ascontiguousarray(np.isin(mask, s.region(region))) for mask, s in sides] for region in REGIONS
    ]


def time_case(case: ScoredCase, track: str) -> list[float]:
    """All scores from the files, plainly and by us; then Dice and HD95 from arrays, by MONAI and by us."""

    def plain() -> None:
        masks, spacing = load(case)
        for pair in whole_regions(case, masks):
            plain_scores(*pair, spacing, *TRACKS[track])

    def ours() -> None:
        evaluate(
            *case.files, scheme=case.schemes[0].name, prediction_scheme=case.schemes[1].name, track=track
        )

    masks, spacing = load(case)
    reference, prediction = (
        torch.tensor(np.stack(side))[None] for side in zip(*whole_regions(case, masks), strict=True)
    )

    def monai() -> None:
        compute_dice(prediction, reference)
        compute_hausdorff_distance(
            prediction, reference, include_background=True, percentile=95, spacing=spacing
        )

    def ours_alone() -> None:
        for pair in split_regions(*masks, case.schemes).values():
            dice(*pair)
            Surfaces(*pair, spacing).hd95()

    return [seconds(plain), *(min(seconds(work) for _ in range(2)) for work in (ours, monai, ours_alone))]


def many_cases(cases: list[ScoredCase], count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sides = [Path(folder, side) for side in ("reference", "prediction")]
        for index in range(count):
            for side, file in zip(sides, cases[index % len(cases)].files, strict=True):
                side.mkdir(exist_ok=True)
                (side / f"case{index}.nii.gz").symlink_to(file.absolute())
        schemes = ["--scheme", cases[0].schemes[0].name, "--prediction-scheme", cases[0].schemes[1].name]
        command = [sys.executable, "-c", _PEAK, "evaluate", *sides, *schemes, "-o", f"{folder}/scores.csv"]
        output = []
        taken = seconds(lambda: output.append(subprocess.check_output(command)))
    print(f"nnunet-ext evaluate, {count} cases: {taken:.1f} s, {int(output[0].split()[-1]) / 1024:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--set",
        nargs=4,
        action="append",
        required=True,
        metavar=("FOLDER", "SCHEME", "PREDICTION_SCHEME", "TRACK"),
        help=f"a folder that holds reference/ and prediction/; schemes: {', '.join(SCHEMES)}",
    )
    parser.add_argument("--many", type=int, nargs="*", default=[10, 1251], help="counts for the memory runs")
    args = parser.parse_args()
    print(machine(torch.device("cpu")))
    print(f"{'seconds':<24}{'plain':>8}{'ours':>8}{'ratio':>8}{'MONAI':>8}{'ours':>8}{'ratio':>8}")
    sets, times = [], {}
    for folder, scheme, theirs, track in args.set:
        found = evaluate(
            f"{folder}/reference",
            f"{folder}/prediction",
            scheme=scheme,
            prediction_scheme=theirs,
            track=track,
        )
        sets.append(
            [case for case in found.cases if np.allclose(nib.load(case.files[0]).header.get_zooms(), 1)]
        )
        times |= {case.name: time_case(case, track) for case in sets[-1]}
    for name, (plain, ours, monai, alone) in (
        *times.items(),
        ("all 1 mm pairs", np.sum(list(times.values()), 0)),
    ):
        every_score = f"{plain:8.2f}{ours:8.3f}{plain / ours:8.1f}"
        print(f"{name:<24}{every_score}{monai:8.2f}{alone:8.3f}{monai / alone:8.1f}")
    for count in args.many:
        many_cases(sets[0], count)


if __name__ == "__main__":
    main()
