"""Runs both methods through `nnUNetv2_train` itself, for the steps a minute that they log."""

import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from nnunet_ext import paths

from measure import command

CONFIGURATIONS = {"HybridSwinTrainer": "3d_fullres", "DiffusionTrainer": "2d"}
SPEED = re.compile(r"[\d.]+ steps a minute.*")


class Training:
    def __init__(self, trainer: str, fold: str, folder: Path, device: torch.device) -> None:
        self.trainer, self.log, configuration = trainer, folder / f"{trainer}.log", CONFIGURATIONS[trainer]
        self.model = (
            paths.root(paths.RESULTS) / "Dataset001_BraTS" / f"{trainer}__nnUNetPlans__{configuration}"
        )
        words = [paths.program("nnUNetv2_train"), "1", configuration, fold, "-tr", trainer]
        with self.log.open("w") as log:
            self.process = psutil.Popen([*words, "-device", device.type], stdout=log, stderr=log)

    def wait_for(self, pattern: str | re.Pattern, times: int = 1) -> None:
        while True:
            ended = self.process.poll() is not None
            if len(re.findall(pattern, self.log.read_text())) >= times:
                return
            if ended:
                raise SystemExit(f"{self.trainer} failed:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.05)

    def show_speed(self, epoch: int) -> None:
        self.wait_for(SPEED, epoch + 1)
        print(f"  {self.trainer}: {SPEED.findall(self.log.read_text())[epoch]}", flush=True)

    def end(self) -> None:
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()


@contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {variable: str(Path(name, variable)) for variable in paths.VARIABLES}
        os.environ["PYTHONUNBUFFERED"] = "1"
        yield Path(name)


def prepare(cases: Path, *, workers: int, steps: int, slices: int) -> None:
    """Dataset 1, with nnU-Net's own patches and three epochs of `steps`."""
    command("nnunet-ext", "import", cases, "-d", 1)
    command(
        "nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "2d", "-np", workers, "-npfp", workers
    )
    budget = "epochs=3", f"iterations_per_epoch={steps}", "validation_iterations=1"
    for configuration, batch in (("3d_fullres", 2), ("2d", slices)):
        command(
            "nnunet-ext", "configure", 1, "--from", configuration, "--set", *budget, f"batch_size={batch}"
        )


def run(cases: Path, slices: int, device: torch.device) -> None:
    """The second epoch counts, since the first compiles and grows the heap."""
    print("\nThrough nnUNetv2_train")
    with workspace() as folder:
        prepare(cases, workers=1, steps=3 if device.type == "cpu" else 50, slices=slices)
        for trainer in CONFIGURATIONS:
            training = Training(trainer, "all", folder, device)
            try:
                training.show_speed(epoch=1)
            finally:
                training.end()
