"""The whole path in a few minutes, through the commands that users type."""

import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TimeElapsedColumn

from nnunet_ext import paths
from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.cases import MASK, open_cases
from nnunet_ext.brats.descriptions import description_of
from nnunet_ext.brats.names import ENDING
from nnunet_ext.brats.patients import group_patients
from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.brats.schemes import REGIONS, scheme_of_dataset
from nnunet_ext.brats.splits import FOLDS
from nnunet_ext.brats.volumes import read_mask, read_volume
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.evaluation.overlay import draw_overlays
from nnunet_ext.files import read_json

CASES = 15
MINUTES = 0.75  # for each method


class Method(NamedTuple):
    name: str
    prefix: str  # of its trainer, planner and plans
    configuration: str
    settings: str


METHODS = (
    # In under a minute, many small steps teach more than a few large ones.
    Method("hybrid-swin", "HybridSwin", "3d_small", "patch_size=16,16,16 learning_rate=0.01"),
    Method("diffusion", "Diffusion", "2d_small", "refine=true"),
)


@dataclass(frozen=True)
class Outcome:
    cases: list[str]
    dice: dict[str, dict[str, float]]  # by method, then region
    overlay: Path


def run_demo(folder: Path, data: Path | None = None, scheme: str | None = None) -> Outcome:
    """Works in `folder` alone, whatever nnU-Net's variables say."""
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose another folder with -o.")
    folder = folder.absolute()
    download = folder / "download"
    if data:
        _copy_some_cases(data, download)
    else:
        for seed in range(CASES):
            write_phantom(download, seed, ("brats2021", "brats2023")[seed % 2])

    shell = _Shell(folder)
    shell.run("nnunet-ext import download -d 1 --name Demo" + (f" --scheme {scheme}" if scheme else ""))
    shell.run("nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres 2d -np 1 -npfp 1")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for _, prefix, configuration, settings in METHODS:
        plans = f"-p {prefix}Plans"
        shell.run(f"nnUNetv2_plan_experiment -d 1 -pl {prefix}Planner")
        shorter = f"minutes={MINUTES} validation_iterations=2 'mirror_axes=[]'"
        shell.run(f"nnunet-ext configure 1 {plans} --from {configuration} --set {shorter} {settings}")
        shell.run(f"nnUNetv2_train 1 {configuration} 0 -tr {prefix}Trainer {plans} -device {device}")

    dataset = folder / paths.RAW / "Dataset001_Demo"
    unseen = read_json(folder / paths.PREPROCESSED / dataset.name / "splits_final.json")[0]["val"]
    (folder / "unseen").mkdir()
    for image in (dataset / "imagesTr").iterdir():
        if image.name.rpartition("_")[0] in unseen:
            shutil.copy(image, folder / "unseen")
    for name, prefix, configuration, _ in METHODS:
        model = f"-d 1 -c {configuration} -f 0 -tr {prefix}Trainer -p {prefix}Plans"
        shell.run(f"nnUNetv2_predict -i unseen -o {name} {model} -device {device} -npp 0 -nps 0")
    return _score(folder, dataset, unseen)


def _copy_some_cases(data: Path, download: Path) -> None:
    """A few patients from all over `data`, in the folders and with the descriptions that they have there."""
    with open_cases([data]) as (cases, _):
        usable = [case for case in cases if case.scans and case.has(MASK) and not case.is_held_out]
        patient_ids = group_patients([case.name for case in usable])
        patients = list({patient_ids[case.name]: case for case in usable}.values())
        if len(patients) < FOLDS:
            raise UserError(f"{data} holds {len(patients)} patients with masks, and the demo needs {FOLDS}.")
        chosen = [patients[i] for i in np.unique(np.linspace(0, len(patients) - 1, CASES, dtype=int))]
        files = {case.file(role) for case in chosen for role in case.files}
        files |= {description for file in files if (description := description_of(file))}
        places = {file: Path(as_packed(file.absolute())) for file in files}
        root = os.path.commonpath(list(places.values()))
        for file, place in places.items():
            (copy := download / place.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


class _Shell:
    def __init__(self, folder: Path) -> None:
        self.folder, self.console = folder, Console(highlight=False, markup=False, soft_wrap=True)
        self.environment = os.environ | {variable: str(folder / variable) for variable in paths.VARIABLES}
        # Starting more workers, or compiling, would take longer than the work itself.
        self.environment |= {"nnUNet_def_n_proc": "1", "nnUNet_compile": "false"}

    def run(self, command: str) -> None:
        self.console.print(f"$ {command}")
        (program, *arguments), log = shlex.split(command), self.folder / "commands.log"
        bar = Progress(
            BarColumn(),
            TimeElapsedColumn(),
            console=self.console,
            transient=True,
            disable=not self.console.is_terminal,
        )
        with bar, log.open("a") as file:
            bar.add_task("", total=None)
            done = subprocess.run(
                [paths.program(program), *arguments],
                cwd=self.folder,
                env=self.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        if done.returncode:
            ending = "\n  ".join(log.read_text(errors="replace").splitlines()[-5:])
            raise UserError(f"that command failed. {log} ends with:\n  {ending}")


def _score(folder: Path, dataset: Path, cases: list[str]) -> Outcome:
    scheme = scheme_of_dataset(read_json(dataset / "dataset.json"))
    folders = {"reference": dataset / "labelsTr"} | {method.name: folder / method.name for method in METHODS}
    masks = {
        name: [read_mask(place / (case + ENDING))[0] for case in cases] for name, place in folders.items()
    }

    def mean_dice(name: str, region: str) -> float:
        pairs = zip(masks["reference"], masks[name], strict=True)
        return float(
            np.mean([dice(*(np.isin(m.voxels, scheme.region(region)) for m in pair)) for pair in pairs])
        )

    overlay = folder / "overlay.png"
    t1ce = read_volume(folder / "unseen" / f"{cases[0]}_0001{ENDING}")
    draw_overlays(t1ce, {name: (volumes[0], scheme) for name, volumes in masks.items()}).savefig(
        overlay, dpi=120
    )
    return Outcome(cases, {m.name: {r: mean_dice(m.name, r) for r in REGIONS} for m in METHODS}, overlay)
