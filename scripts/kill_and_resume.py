"""Kills short runs of both trainers at random moments, and checks what `--c` makes of each.

Every run starts anew, gets one SIGKILL, and must then end with the weights, the log and the validation scores
of a run that was left alone. A third of the kills wait for a checkpoint to be half written. The runs are
forks that call the entry point of nnUNetv2_train, since a new process would spend its life on imports.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from multiprocessing.context import ForkProcess
from pathlib import Path
from typing import Any

os.environ.update(nnUNet_def_n_proc="1", OMP_NUM_THREADS="1")  # thread pools do not survive a fork
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import nnunet_ext.trainers  # noqa: F401  # once, for all forks
import torch

from nnunet_ext import paths
from nnunet_ext.brats.phantoms import write_phantom

from helpers import TINY, cli, load, shorten
from in_process import command, fold_of, saved, train


def prepare(folder: Path) -> None:
    for seed in range(5):
        write_phantom(folder / "download", seed, shape=(36, 38, 30))
    cli("import", folder / "download", "-d", 1)
    command("nnUNetv2_plan_and_preprocess -d 1 -c 2d 3d_fullres --no_pbar")
    for method in TINY:
        command(f"nnUNetv2_plan_experiment -d 1 -pl {method}Planner")
        shorten(method, "epochs=3", "iterations_per_epoch=8", "augmentation=nnunet")


def start(job: Callable[[], object]) -> ForkProcess:
    def quietly() -> None:
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            job()

    (process := ForkProcess(target=quietly)).start()
    return process


def finish(job: Callable[[], object]) -> None:
    (process := start(job)).join()
    if process.exitcode:
        sys.exit(f"a run ended with status {process.exitcode}")


def outcome(fold: Path) -> dict[str, Any]:
    checkpoint = saved(fold)
    return {
        "weights": checkpoint["network_weights"],
        "log": {key: values for key, values in checkpoint["logging"].items() if "timestamps" not in key},
        "scores": load(fold / "validation" / "summary.json")["mean"],
    }


def kill_a_new_run(method: str, delay: float, *, in_a_save: bool) -> str | None:
    """Returns when the kill came, or None if the run had ended before."""
    fold = fold_of(method)
    shutil.rmtree(fold.parent)
    process = start(partial(train, method, validate=True))
    process.join(delay)
    while in_a_save and process.is_alive() and not any(fold.glob(".partial-*checkpoint_*")):
        time.sleep(0.002)
    process.kill()
    process.join()
    if process.exitcode == 0:
        return None
    if process.exitcode != -9:
        sys.exit(f"a run ended with status {process.exitcode}")
    for pattern, moment in [
        (".partial-*checkpoint_*", "during a save"),
        ("checkpoint_final.*", "after training"),
        ("checkpoint_*", "between checkpoints"),
    ]:
        if any(fold.glob(pattern)):
            return moment
    return "before the first checkpoint"


def examine(method: str, kills: int, chance: random.Random) -> Counter[str]:
    began = time.monotonic()
    finish(partial(train, method, validate=True))
    seconds, fold = time.monotonic() - began, fold_of(method)
    whole = outcome(fold)
    moments: Counter[str] = Counter()
    while moments.total() < kills:
        delay = chance.uniform(0, seconds)
        if moment := kill_a_new_run(method, delay, in_a_save=moments.total() % 3 == 0):
            finish(partial(train, method, "--c", validate=True))
            torch.testing.assert_close(outcome(fold), whole, rtol=0, atol=0, equal_nan=True)
            if left := [*fold.parent.rglob(".partial-*"), *fold.parent.glob("earlier_runs")]:
                sys.exit(f"{left[0]} was left behind")
            moments[moment] += 1
            print(f"{method}: killed {moment}; resumed to the same end", flush=True)
    return moments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="for each trainer")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({variable: str(Path(folder, variable)) for variable in paths.VARIABLES})
        finish(partial(prepare, Path(folder)))
        for method in TINY:
            moments = examine(method, args.kills, random.Random(args.seed))
            print(f"{method}: all {args.kills} resumed and finished: {dict(moments)}", flush=True)


if __name__ == "__main__":
    main()
