"""A benchmark from start to end."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_ext.benchmark import report, slurm
from nnunet_ext.benchmark.jobs import Pace, Prediction, Training, key_of
from nnunet_ext.benchmark.local import Slot, run_locally, slots_of
from nnunet_ext.benchmark.planning import Planner, check_request
from nnunet_ext.benchmark.study import STUDY, Study, Terms
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json


def run_benchmark(
    models: Mapping[str, Path | None],
    terms: Terms,
    folder: Path,
    *,
    command: str,
    sbatch_options: Sequence[str] | None = None,
    report_options: Sequence[str] = (),
    max_jobs: int | None = None,
    dry_run: bool = False,
) -> None:
    """`models` gives the results folder of each model that the user has trained, and None for the others."""
    check_request(models, terms)
    folder = folder.resolve()
    with _claimed(folder) as work:
        planner = Planner(terms, work)
        study = Study(folder=folder, command=command, terms=planner.terms, entries=planner.entries(models))
        print(report.describe(study.terms))
        slots = slots_of(terms.device)[:max_jobs] if sbatch_options is None else []
        _announce(study, slots)
        if dry_run:
            return

        report.remove_report(folder)
        write_json(folder / STUDY, study.model_dump(mode="json"))
        if sbatch_options is not None:
            numbers = slurm.submit(study, sbatch_options, report_options, max_jobs)
            print(f"Submitted {', '.join(numbers)}. The last one writes {folder / 'report.html'}")
            return
        for kind in (Training, Prediction):
            run_locally(study.unfinished(kind), slots)
        report.report(study)


@contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    """Yields the folder for the jobs' files."""
    work = folder / "work"
    lock = work / ".benchmark.lock"
    if folder.exists() and any(folder.iterdir()) and not (work / "README.txt").exists():
        raise UserError(f"{folder} is not empty, and holds no earlier benchmark. Choose another with -o.")
    work.mkdir(parents=True, exist_ok=True)
    (work / "README.txt").write_text("The jobs of `nnunet-ext benchmark`, with their logs and masks.\n")
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"another benchmark is running in {folder}. Wait for it, or stop it.") from error
    with held:
        slurm.refuse_if_queued(folder)
        yield work


def _announce(study: Study, slots: Sequence[Slot]) -> None:
    jobs = study.unfinished()
    expected = _expected_minutes(study, slots)
    print(f"Jobs to run: {len(jobs) or 'none'}")
    for job in jobs:
        minutes = expected.get(job.folder)
        print(f"  {job.title}" + (f": {_duration(minutes)}" if minutes else ""))
    if expected:
        total = sum(expected.values())
        at_once = f", {len(slots)} at a time" * (len(slots) > 1)
        longest = max(*expected.values(), total / max(1, len(slots)))
        print(f"Expected: about {_duration(longest)} of training{at_once}, then the predictions.", flush=True)
    elif jobs and not slots and study.terms.epochs:
        print("The time of an epoch is known only on the compute nodes. --minutes fixes a job's length.")


def _expected_minutes(study: Study, slots: Sequence[Slot]) -> dict[Path, float]:
    """By the folder of each job that trains. Epochs need a few timed steps, which a login node cannot run."""
    terms = study.terms
    jobs = [
        job for job in study.unfinished() if isinstance(job, Training) and not job.checkpoints[0].exists()
    ]
    if terms.minutes:
        return {job.folder: terms.minutes for job in jobs}
    paces = {
        job.model: Pace(
            title=f"time a few steps to {job.title}",
            folder=job.folder.with_name(f"pace-{key_of(job.model)}"),
            device=job.device,
            run=job.run,
            fold=job.fold,
        )
        for job in jobs
        if job.run
    }
    if slots:
        run_locally([pace for pace in paces.values() if not pace.result], slots)
    return {
        job.folder: terms.steps * result["seconds_per_step"] / 60
        for job in jobs
        if (result := paces[job.model].result)
    }


def _duration(minutes: float) -> str:
    return f"{minutes:.3g} min" if minutes < 120 else f"{minutes / 60:,.1f} h"
