"""The job that predicts with `nnunet-ext predict`, and scores the masks."""

import shlex
import shutil
import sys
from pathlib import Path

from nnunet_ext.benchmark.jobs import NOTES, Member, Prediction
from nnunet_ext.benchmark.usage import noting_usage, usage_in
from nnunet_ext.cli.main import main as nnunet_ext
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.folders import evaluate
from nnunet_ext.evaluation.tables import write_scores
from nnunet_ext.files import EARLIER_RUNS, Json, read_json
from nnunet_ext.inference.folder import RECORD
from nnunet_ext.settings.editing import configure_model


def predict(job: Prediction) -> Json:
    if missing := [path for path in job.checkpoints if not path.exists()]:
        raise UserError(f"the training in {missing[0].parent} has not finished.")
    masks, notes, scoring = job.folder / "masks", job.folder / NOTES, job.scoring
    arguments = ["predict", "-i", scoring.source, "-o", masks, "--device", job.device, "--preset", "exact"]
    arguments += [] if scoring.skull_check else ["--no-skull-check", "--no-content-check"]
    for index, member in enumerate(job.members):
        arguments += ["-m", _configured(member, job, job.folder / f"model-{index}")]
    command = [str(argument) for argument in (*arguments, "-f", *job.folds, "--cases", *job.cases)]
    print("$ nnunet-ext", shlex.join(command), flush=True)
    with noting_usage(notes, job.device):
        if status := nnunet_ext(command):
            sys.exit(status)
    shutil.rmtree(masks / EARLIER_RUNS, ignore_errors=True)  # masks of checkpoints that have been replaced

    scores = evaluate(
        scoring.reference, masks, scheme=scoring.scheme, track=scoring.track, only_predicted=True
    )
    if {case.name.casefold() for case in scores.cases} != {case.casefold() for case in job.cases}:
        raise UserError(f"{masks} and {scoring.reference} no longer hold just the cases that were planned.")
    write_scores(scores, job.scores)
    timed = read_json(masks / RECORD)["cases"]
    return {"case_seconds": [timed[case]["seconds"] for case in job.cases], "usage": usage_in(notes)}


def _configured(member: Member, job: Prediction, folder: Path) -> Path:
    """The trained folds under this job's prediction settings, which other jobs may set otherwise."""
    if not member.settings:
        return member.model
    folder = folder / member.model.name
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("plans.json", "dataset.json"):
        shutil.copyfile(member.model / name, folder / name)
    for name in (f"fold_{fold}" for fold in job.folds):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(member.model / name)
    configure_model(folder, member.settings)
    return folder
