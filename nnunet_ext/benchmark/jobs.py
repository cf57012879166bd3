"""The units of work. Each has a folder, named after all that its result depends on."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from nnunet_ext.checkpoint_paths import FINAL, resolve_checkpoint
from nnunet_ext.files import Json, read_json, write_json

Fold = int | Literal["all"]
Device = Literal["cpu", "cuda"]

NOTES = "benchmark.json"  # beside a checkpoint: its split, and what its training took
_ENDING_LINES = 8


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def stamp(path: Path) -> str:
    """Changes whenever the file does."""
    return f"{path.stat().st_size} {path.stat().st_mtime_ns}" if path.exists() else ""


def ending_of(log: Path) -> str:
    lines = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
    return "\n".join(lines[-_ENDING_LINES:])


class _Job(BaseModel):
    title: str
    folder: Path
    device: Device

    @property
    def checkpoints(self) -> list[Path]:
        """A result holds only while these stay as they were."""
        return []

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "nnunet_ext.benchmark.worker", str(self.folder / "job.json")]

    @property
    def result(self) -> Json | None:
        """None until the job has finished."""
        path = self.folder / "result.json"
        result = read_json(path) if path.exists() else None
        return result if result and result["checkpoints"] == self.stamps() else None

    def stamps(self) -> list[str]:
        return [stamp(path) for path in self.checkpoints]

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "job.json", self.model_dump(mode="json"))

    def finish(self, result: Json) -> None:
        write_json(self.folder / "result.json", result | {"checkpoints": self.stamps()})


class Run(BaseModel):
    """A model in nnUNet_results, as nnUNetv2_train is told it."""

    dataset: str
    trainer: str
    plans: str
    configuration: str


class Pace(_Job):
    """Times a few training steps."""

    kind: Literal["pace"] = "pace"
    run: Run
    fold: Fold


def find_final_checkpoint(model: Path, fold: Fold) -> Path:
    """Never the best checkpoint, which was chosen on the cases that it would be scored on."""
    return resolve_checkpoint(model / f"fold_{fold}" / FINAL)


class Training(_Job):
    """Trains one fold, unless it is trained, and sums up its checkpoint."""

    kind: Literal["training"] = "training"
    run: Run | None  # None: the user trained it
    model: Path
    fold: Fold
    split: dict[str, list[str]]

    @property
    def checkpoints(self) -> list[Path]:
        return [find_final_checkpoint(self.model, self.fold)]


class Member(BaseModel):
    model: Path
    settings: Json  # of prediction


class Scoring(BaseModel):
    source: Path
    reference: Path
    scheme: str | None
    track: str
    skull_check: bool


class Prediction(_Job):
    """Predicts and scores cases that none of its folds has trained on."""

    kind: Literal["prediction"] = "prediction"
    members: list[Member]
    folds: list[Fold]
    cases: list[str]
    scoring: Scoring

    @property
    def checkpoints(self) -> list[Path]:
        return [find_final_checkpoint(member.model, fold) for member in self.members for fold in self.folds]

    @property
    def scores(self) -> Path:
        return self.folder / "scores.csv"


Job = Pace | Training | Prediction


def read_job(path: Path) -> Job:
    return TypeAdapter(Annotated[Job, Field(discriminator="kind")]).validate_python(read_json(path))
