"""The scripts that `benchmark --slurm` submits, with stand-ins for Slurm's commands and for the worker."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nnunet_ext.benchmark.jobs import Training
from nnunet_ext.benchmark.sbatch_options import asks_for_cpus, asks_for_gpu

from helpers import cli

FOLDER = "it's 5%j $(touch hacked)"
SLURM = """
import json, os, sys
from pathlib import Path
me = Path(sys.argv[0])
with me.with_name("calls").open("a") as file:
    print(json.dumps([me.name, *sys.argv[1:]]), file=file)
if me.name == "sbatch":
    me.with_name("gres").write_text(os.environ.get("SBATCH_GRES", ""))
    if "--fail" in sys.argv and sys.argv[-1].endswith("report.sh"):
        sys.exit("no such partition")
    print(f"{len(me.with_name('calls').read_text().splitlines())};cluster")
if me.name == "squeue":
    print(7)
"""
WORKER = """
import os, signal, sys, time
from pathlib import Path
checkpoint, progresses = Path(sys.argv[1]), Path("progresses").exists()
def stop(number, _):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(0.2)
    if progresses:
        checkpoint.touch()
    sys.exit(128 + number)
signal.signal(signal.SIGUSR1, stop)
signal.signal(signal.SIGTERM, stop)
checkpoint.parent.mkdir(parents=True)
print("workers:", os.environ.get("nnUNet_n_proc_DA"), flush=True)
time.sleep(60)
"""


@pytest.fixture
def calls(workspace, monkeypatch):
    (stand_ins := workspace / "bin").mkdir()
    for name in ("sbatch", "squeue", "scontrol", "scancel"):
        (stand_ins / name).write_text(f"#!{sys.executable} -S{SLURM}")
        (stand_ins / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(stand_ins), prepend=os.pathsep)
    monkeypatch.chdir(workspace)
    return lambda: [json.loads(line) for line in (stand_ins / "calls").read_text().splitlines()]


def submit(options, *arguments):
    models = ["--models", "nnunet", "hybrid-swin", "--folds", 0, 1]
    return cli("benchmark", 1, *models, "--device", "cpu", "--slurm", options, "-o", FOLDER, *arguments)


def signal_task(calls, monkeypatch, numbers, *arguments):
    """Runs a task of the first array with the stand-in worker. Returns its exit status and its log."""
    worker = property(lambda job: [sys.executable, "-S", "-c", WORKER, str(job.checkpoints[0])])
    monkeypatch.setattr(Training, "command", worker)
    assert submit("--time=5", *arguments) == 0
    task = os.environ | {"SLURM_ARRAY_JOB_ID": "1", "SLURM_ARRAY_TASK_ID": "2", "SLURM_CPUS_ON_NODE": "3"}
    with subprocess.Popen(["bash", calls()[0][-1]], env=task) as script:
        while not (logs := [log for log in Path(FOLDER).glob("work/*/log.txt") if log.read_text()]):
            assert script.poll() is None
            time.sleep(0.02)
        for number in numbers:
            script.send_signal(number)
            time.sleep(0.03)
    return script.returncode, logs[0].read_text()


def test_submits_two_arrays_and_a_report_that_wait_for_each_other(calls, capsys):
    assert submit("--time=5 --comment='a b; c'") == 0
    training, predicting, reporting = calls()
    assert training[:3] == reporting[:3] == ["sbatch", "--time=5", "--comment=a b; c"]
    assert "--array=0-3" in training
    assert not any("dependency" in word for word in training)
    assert {"--array=0-3", "--dependency=afterany:1"} <= set(predicting)
    assert "--dependency=afterany:2" in reporting
    assert f"--output={Path.cwd()}/it's 5%%j $(touch hacked)/work/slurm-%j.txt" in reporting

    # No job has run, and the report must say so.
    done = subprocess.run(["bash", reporting[-1]], capture_output=True, text=True)
    assert "have not finished" in done.stderr
    assert Path(FOLDER, "report.html").read_text().count("It never started.") == 8
    assert not Path("hacked").exists()

    assert submit("--time=5") == 1
    assert "scancel 7" in capsys.readouterr().err


def test_a_refused_submission_leaves_no_job_behind(calls, capsys):
    assert submit("--fail") == 1
    assert "no such partition" in capsys.readouterr().err
    assert calls()[-1] == ["scancel", "1", "2"]


@pytest.mark.parametrize("progresses", [True, False])
def test_a_job_that_meets_its_time_limit_requeues_if_it_gets_anywhere(calls, monkeypatch, progresses):
    if progresses:
        Path("progresses").touch()
    status, log = signal_task(calls, monkeypatch, [signal.SIGUSR1])
    assert status == 138
    assert (calls()[-1] == ["scontrol", "requeue", "1_2"]) == progresses
    assert ("Raise --time" in log) != progresses
    assert "workers: None" in log
    assert not Path("hacked").exists()


def test_script_outlasts_sigterm_until_worker_has_saved(calls, monkeypatch, workspace):
    Path("progresses").touch()
    status, log = signal_task(calls, monkeypatch, [signal.SIGTERM] * 2, "--device", "cuda")
    assert status == 143
    assert list(workspace.glob("nnUNet_results/*/*/fold_*/checkpoint_final.*"))
    assert calls()[-1][0] == "sbatch"  # no requeue: the signal may come from scancel
    assert "workers: 3" in log


def test_arrays_get_cpus_and_throttle_and_report_gets_no_gpu(calls, monkeypatch):
    monkeypatch.setenv("SBATCH_GRES", "gpu:1")
    options = "-p gpu -G 1 --mem-per-gpu=8G --gres gpu:a100:1 --mem=4G"
    assert submit(options, "--max-jobs", 2, "--slurm-report", "--partition=cpu") == 0
    *arrays, reporting = calls()
    for array in arrays:
        assert array[1:9] == options.split()
        assert {"--cpus-per-task=8", "--array=0-3%2"} <= set(array)
    assert reporting[1 : reporting.index("--parsable")] == ["-p", "gpu", "--mem=4G", "--partition=cpu"]
    assert Path("bin/gres").read_text() == ""


def test_array_option_is_refused(calls, capsys):
    assert submit("--array=0-9%2") == 1
    assert "--max-jobs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-c4", True),
        ("--cpus-per-gpu 4", True),
        ("--tres-per-task=cpu=4", True),
        ("-C a100 --comment=c", False),
    ],
)
def test_cpu_request_is_recognised(options, expected):
    assert asks_for_cpus(options.split()) == expected


@pytest.mark.parametrize(
    "options",
    [
        "--gres=gpu",
        "--gres=tmp:1G,gpu:a100:2",
        "--gres gpu:10",
        "-t 5 -G 1",
        "-G2",
        "--gpus=0 --gpus=volta:1",
        "--gpus-per-node=1",
        "--gpus-per-task 1",
        "--tres-per-task=cpu=4,gres/gpu=1",
    ],
)
def test_gpu_request_is_recognised(options):
    assert asks_for_gpu(options.split())


@pytest.mark.parametrize(
    "options",
    [
        "--mem=8G",
        "--partition=gpu",
        "-p gpu",
        "--exclude=gpu01",
        "--gpus=0",
        "-G0",
        "--gres=gpu:0",
        "--gres=gpu:a100:0",
        "--gres=none",
        "--gres=gpumem:1",
        "--mem-per-gpu=8G",
    ],
)
def test_other_options_request_no_gpu(options):
    assert not asks_for_gpu(options.split())
