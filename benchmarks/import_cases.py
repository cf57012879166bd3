"""Times `nnunet-ext import` beside nnU-Net's BraTS converter and integrity check, and for many cases."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import torch

from nnunet_ext import paths
from nnunet_ext.parallel import map_cases, usable_cores

from measure import machine

ENDINGS = ("t1", "t1ce", "t2", "flair", "seg")
# Each contender is a whole process. It prints the seconds after its imports, then its own peak memory:
# a child's ru_maxrss starts at its parent's.
_FRAME = """
import sys, time
{imports}
start = time.perf_counter()
{work}
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - start, peak)
"""
_OURS = _FRAME.format(
    imports="import nnunet_ext.brats.importing\nfrom nnunet_ext.cli.main import main",
    work="assert main(['import', sys.argv[1], '-d', '1']) == 0",
)
# The converter's script is a serial loop over fixed paths. This is that loop, spread over workers.
_STOCK = _FRAME.format(
    imports="""
import multiprocessing, os, shutil
from pathlib import Path
from nnunetv2.dataset_conversion import Dataset137_BraTS21 as converter
from nnunetv2.experiment_planning.verify_dataset_integrity import verify_dataset_integrity
""",
    work=f"""
cases, workers = sorted(Path(sys.argv[1]).iterdir()), int(sys.argv[2])
target = Path(os.environ["nnUNet_raw"], "Dataset001_BraTS")
for folder in ("imagesTr", "labelsTr"):
    (target / folder).mkdir(parents=True)

def convert(case):
    *scans, mask = (case / f"{{case.name}}_{{ending}}.nii.gz" for ending in {ENDINGS})
    for channel, scan in enumerate(scans):
        shutil.copy(scan, target / "imagesTr" / f"{{case.name}}_{{channel:04d}}.nii.gz")
    label = target / "labelsTr" / f"{{case.name}}.nii.gz"
    converter.copy_BraTS_segmentation_and_convert_labels_to_nnUNet(str(mask), str(label))

with multiprocessing.get_context("fork").Pool(workers) as pool:
    pool.map(convert, cases)
labels = {{"background": 0, "whole tumor": (1, 2, 3), "tumor core": (2, 3), "enhancing tumor": (3,)}}
converter.generate_dataset_json(
    str(target), dict(enumerate(["T1", "T1ce", "T2", "Flair"])), labels, len(cases), ".nii.gz",
    regions_class_order=(1, 2, 3),
)
verify_dataset_integrity(str(target), workers)
""",
)


class Run(NamedTuple):
    seconds: float
    after_imports: float
    cpu_seconds: float
    megabytes: float


def write_cases(model: Path, other: Path, folder: Path, count: int) -> Path:
    """`other` and copies of `model`. `import` takes those for one patient, and refuses a single patient."""
    shutil.copytree(other, folder / other.name, copy_function=shutil.copyfile)
    (folder / other.name).chmod(0o755)
    return write_copies(model, folder, count - 1)


def write_copies(model: Path, folder: Path, count: int) -> Path:
    """Copies of one BraTS 2021 case, made distinct by seeded noise inside the brain."""
    images = [nib.load(model / f"{model.name}_{ending}.nii.gz") for ending in ENDINGS]
    arrays = [np.asanyarray(image.dataobj) for image in images]

    def write(seed: int) -> None:
        rng = np.random.default_rng(seed)
        (case := folder / f"BraTS2021_{seed:05d}").mkdir(parents=True)
        for ending, image, array in zip(ENDINGS, images, arrays, strict=True):
            voxels = array.copy("F")
            if ending != "seg":
                flat = voxels.ravel("F")
                flat[flat != 0] += rng.integers(0, 4, np.count_nonzero(flat), np.uint8)
            nib.save(
                nib.Nifti1Image(voxels, image.affine, image.header), case / f"{case.name}_{ending}.nii.gz"
            )

    map_cases(write, range(count), "Writing cases")
    return folder


def run(program: str, source: Path, *args: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {variable: f"{folder}/{variable}" for variable in paths.VARIABLES}
        start, before = time.perf_counter(), os.times()
        output = subprocess.check_output(
            [sys.executable, "-c", program, source, *map(str, args)], env=environment
        )
        seconds, after = time.perf_counter() - start, os.times()
        assert len(list(Path(folder).glob("*/*/labelsTr/*"))) == len(list(source.iterdir()))
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    after_imports, kilobytes = map(float, output.split()[-2:])
    return Run(seconds, after_imports, cpu, kilobytes / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=Path, help="the folder of a BraTS 2021 case, to compare on")
    parser.add_argument("small_case", type=Path, help="another, such as a 2 mm one, for the runs of many")
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--many", type=int, nargs="*", default=[50, 500])
    parser.add_argument(
        "--workers", type=int, nargs="+", default=range(1, usable_cores() + 2), help="nnU-Net's"
    )
    args = parser.parse_args()
    print(machine(torch.device("cpu")))

    with tempfile.TemporaryDirectory() as folder:
        source = write_cases(args.case, args.small_case, Path(folder), args.cases)
        stock = {f"nnU-Net, workers: {workers}": run(_STOCK, source, workers) for workers in args.workers}
        ours = run(_OURS, source)
    print(f"{f'{args.cases} cases, seconds':<24}{'process':>10}{'after imports':>15}{'CPU':>8}")
    for name, done in (*stock.items(), ("nnunet-ext import", ours)):
        print(f"{name:<24}{done.seconds:10.1f}{done.after_imports:15.1f}{done.cpu_seconds:8.1f}")
    ratios = np.min(list(stock.values()), axis=0) / ours
    print(f"{'their best / ours':<24}{ratios[0]:10.1f}{ratios[1]:15.1f}{ratios[2]:8.1f}")

    for count in args.many:
        with tempfile.TemporaryDirectory() as folder:
            done = run(_OURS, write_cases(args.small_case, args.case, Path(folder), count))
        print(
            f"nnunet-ext import, {count} cases: {done.seconds:.1f} s ({done.cpu_seconds:.1f} s of CPU), "
            f"{1000 * done.after_imports / count:.1f} ms a case after imports, {done.megabytes:.0f} MB"
        )


if __name__ == "__main__":
    main()
