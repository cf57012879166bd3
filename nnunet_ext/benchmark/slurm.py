"""Submits a study to Slurm: an array that trains, one that predicts, and a job that reports."""

import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nnunet_ext import paths
from nnunet_ext.benchmark import sbatch_options
from nnunet_ext.benchmark.jobs import Job, Prediction, Training, key_of
from nnunet_ext.benchmark.local import MAX_DATA_WORKERS
from nnunet_ext.benchmark.study import STUDY, Study
from nnunet_ext.errors import UserError

WARNING_SECONDS = 90  # before the time limit; Slurm may signal up to a minute earlier still
DEFAULT_CPU_COUNT = 8  # Slurm's own default is one

# nnU-Net sizes its data workers by the node's cores, not the job's.
_SET_DATA_WORKERS = f"""
worker_count=$((SLURM_CPUS_ON_NODE < {MAX_DATA_WORKERS} ? SLURM_CPUS_ON_NODE : {MAX_DATA_WORKERS}))
export nnUNet_n_proc_DA=${{nnUNet_n_proc_DA:-$worker_count}}
"""
# The job ends with this script, so the script outlasts SIGTERM until the worker has saved. It requeues only
# on SIGUSR1, since SIGTERM may come from scancel. A job that gained no checkpoint and no mask would only
# meet the same limit again.
_RUN_TASK = """
started=$(mktemp)
warned=
trap 'interrupted=1 warned=1; kill -USR1 $worker' USR1
trap 'interrupted=1 warned=; kill -TERM $worker' TERM
"${command[@]}" >> "$log" 2>&1 &
worker=$!
interrupted=1
while [[ $interrupted ]]; do
    interrupted=
    wait $worker
    status=$?
done
progress=$(find "$output" \\( -name 'checkpoint_*' -o -name '*.nii.gz' \\) -newer "$started")
rm "$started"
if [[ $warned && $status != 0 && $progress ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" 2>> "$log"
elif [[ $warned && $status != 0 ]]; then
    echo "Slurm's time limit came before any progress. Raise --time." >> "$log"
fi
exit $status
"""


def refuse_if_queued(folder: Path) -> None:
    if (folder / "work/report.sh").exists() and shutil.which("squeue"):  # a copy may be on a laptop
        queued = _call(["squeue", "--noheader", "--me", f"--name={_job_name(folder)}", "--format=%F"]).split()
        if queued:
            numbers = " ".join(sorted(set(queued)))
            raise UserError(f"Slurm still has jobs of {folder}. Wait for them, or run: scancel {numbers}")


def submit(
    study: Study, options: Sequence[str], report_options: Sequence[str], max_jobs: int | None
) -> list[str]:
    """Returns the job IDs. Each job waits for the one before it, however that ends."""
    work = study.folder / "work"
    job_ids: list[str] = []

    def sbatch(
        name: str, body: str, job_options: list[str], environment: dict[str, str] | None = None
    ) -> None:
        script = work / f"{name}.sh"
        exports = (f"export {v}={shlex.quote(str(paths.root(v).absolute()))}" for v in paths.VARIABLES)
        script.write_text("\n".join(["#!/bin/bash", *exports, body]))
        log = f"{str(work).replace('%', '%%')}/slurm-%j.txt"
        # These come last, since the last value of an option wins.
        own_options = ["--parsable", f"--job-name={_job_name(study.folder)}", f"--output={log}"]
        own_options += [f"--dependency=afterany:{job_id}" for job_id in job_ids[-1:]]
        answer = _call(["sbatch", *job_options, *own_options, str(script)], environment)
        job_ids.append(answer.strip().partition(";")[0])

    array_options = [*options, "--requeue", f"--signal=B:USR1@{WARNING_SECONDS}"]
    if not sbatch_options.asks_for_cpus(options):
        array_options.append(f"--cpus-per-task={DEFAULT_CPU_COUNT}")
    throttle = f"%{max_jobs}" if max_jobs else ""
    prologue = _SET_DATA_WORKERS if study.terms.device == "cuda" else ""
    try:
        for name, kind in (("train", Training), ("predict", Prediction)):
            if jobs := study.unfinished(kind):
                sbatch(
                    name, prologue + _array(jobs), [*array_options, f"--array=0-{len(jobs) - 1}{throttle}"]
                )
        report = [sys.executable, "-m", "nnunet_ext.benchmark.report", str(study.folder / STUDY)]
        sbatch(
            "report",
            f"exec {shlex.join(report)}\n",
            [*sbatch_options.remove_gpu_options(options), *report_options],
            sbatch_options.get_environment_without_gpus(),
        )
    except UserError:
        if job_ids:
            _call(["scancel", *job_ids])
        raise
    return job_ids


def _array(jobs: Sequence[Job]) -> str:
    lines = ['case "$SLURM_ARRAY_TASK_ID" in']
    for index, job in enumerate(jobs):
        job.save()
        output = job.checkpoints[0].parent if isinstance(job, Training) else job.folder
        log, output_folder = shlex.quote(str(job.log)), shlex.quote(str(output))
        lines.append(f"{index}) command=({shlex.join(job.command)}) log={log} output={output_folder} ;;")
    return "\n".join([*lines, "esac", _RUN_TASK])


def _job_name(folder: Path) -> str:
    return f"nnunet-ext-{key_of(folder)}"


def _call(command: list[str], environment: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    except FileNotFoundError as error:
        raise UserError(f"{command[0]} is not on the path. Run this on the cluster's login node.") from error
    if done.returncode:
        raise UserError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
