"""A benchmark as its folder records it: the terms, the models, and each model's jobs."""

import re
from itertools import chain
from pathlib import Path

from pydantic import BaseModel

from nnunet_ext.benchmark.jobs import Device, Fold, Job, Prediction, Training
from nnunet_ext.files import Json, read_json
from nnunet_ext.settings.common import check_format

STUDY = "study.json"
STUDY_FORMAT = 1
ITERATIONS_PER_EPOCH = 250  # nnU-Net's
DEFAULT_EPOCHS, DEFAULT_MINUTES = 1000, 15  # on a GPU, on a CPU
_ENDLESS = 10**9


def folder_name(model: str) -> str:
    return re.sub(r"[^\w-]", "_", model)


class Terms(BaseModel):
    """What holds for every model alike."""

    dataset: str
    folds: list[Fold]
    epochs: int | None
    minutes: float | None
    seeds: int
    device: Device
    test: Path | None
    scheme: str | None = None  # of the test set's masks
    track: str | None = None
    skull_check: bool = True

    @property
    def small(self) -> bool:
        return self.device == "cpu"

    @property
    def steps(self) -> int:
        return (self.epochs or 0) * ITERATIONS_PER_EPOCH

    @property
    def budget(self) -> str:
        if self.minutes:
            return f"{self.minutes:g} min"
        return f"{self.steps:,} steps"

    def settings(self, seed: int) -> Json:
        """These override a configuration's own, so that none ends early or pays more for validation."""
        short = self.small and self.minutes  # epochs of 250 steps would leave a curve one or two points
        return {
            "epochs": self.epochs or _ENDLESS,
            "minutes": self.minutes,
            "iterations_per_epoch": 50 if short else ITERATIONS_PER_EPOCH,
            "validation_iterations": 3 if short else 10 if self.small else 50,
            "seed": seed,
        }


class Entry(BaseModel):
    """A model in the report. Its jobs are listed for each seed."""

    name: str
    about: str
    configuration: Json = {}  # empty for an ensemble
    trainings: list[list[Training]]
    predictions: list[list[Prediction]]

    @property
    def jobs(self) -> list[Job]:
        return [*chain(*self.trainings), *chain(*self.predictions)]

    @property
    def finished(self) -> bool:
        return all(job.result for job in self.jobs)

    @property
    def combined(self) -> bool:
        return len(self.predictions[0][0].members) > 1

    @property
    def brought(self) -> bool:
        """Whether the user trained it, on a budget of their own."""
        return self.trainings[0][0].run is None


class Study(BaseModel):
    format: int = STUDY_FORMAT
    folder: Path
    command: str
    terms: Terms
    entries: list[Entry]

    def unfinished(self, *kinds: type) -> list[Job]:
        """Kind by kind, by default all. Each job comes once, though several models may share it."""
        jobs: dict[Path, Job] = {}
        for entry in self.entries:
            for job in entry.jobs:
                jobs.setdefault(job.folder, job)
        kinds = kinds or (Training, Prediction)
        return [job for kind in kinds for job in jobs.values() if isinstance(job, kind) and not job.result]


def read_study(path: Path) -> Study:
    content = read_json(path)
    check_format(content.get("format"), STUDY_FORMAT, path)
    return Study.model_validate(content)
