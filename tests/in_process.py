"""The stock commands without new processes, each of which would take seconds to import nnU-Net."""

import multiprocessing.dummy
import shlex
from contextlib import contextmanager
from copy import deepcopy
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import torch
from nnunetv2.training.logging.nnunet_logger import LocalLogger
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.file_path_utilities import get_output_folder

from nnunet_ext.checkpoint_files import read_checkpoint

from helpers import TINY, get_checkpoint_path


class Killed(BaseException):
    """Stands for SIGKILL: nothing catches it."""


def die():
    raise Killed


def threads_for_spawn(method=None, get_context=multiprocessing.get_context):
    return multiprocessing.dummy if method == "spawn" else get_context(method)


def command(line):
    """Runs the command's own entry point, with threads for its pools and without the slow plot."""
    name, *_ = words = shlex.split(line)
    (script,) = entry_points(group="console_scripts", name=name)
    with (
        mock.patch("sys.argv", words),
        mock.patch("multiprocessing.get_context", threads_for_spawn),
        mock.patch.object(torch, "set_num_threads"),
        mock.patch.object(torch, "set_num_interop_threads"),
        mock.patch.object(LocalLogger, "plot_progress_png", lambda _, to: Path(to, "progress.png").touch()),
    ):
        script.load()()


def fold_of(method, fold=0, configuration=None):
    model = get_output_folder(1, f"{method}Trainer", f"{method}Plans", configuration or TINY[method][0])
    return Path(model, f"fold_{fold}")


def train(method, options="", *, fold=0, configuration=None, validate=False):
    """Returns the fold's folder, in which the final validation leaves at least its own."""

    def mark(trainer, save_probabilities):
        Path(trainer.output_folder, "validation").mkdir(exist_ok=True)

    final = nnUNetTrainer.perform_actual_validation if validate else mark
    model = f"{configuration or TINY[method][0]} {fold} -tr {method}Trainer -p {method}Plans"
    with mock.patch.object(nnUNetTrainer, "perform_actual_validation", final):
        command(f"nnUNetv2_train 1 {model} -device cpu {options}")
    return fold_of(method, fold, configuration)


def saved(fold, name="final"):
    return deepcopy(read_checkpoint(get_checkpoint_path(fold, name), ""))  # unmapped from the file


def run_state(fold, name="latest"):
    return saved(fold, name)["optimizer_state"]["nnunet_ext"]


@contextmanager
def after(hook, steps, action):
    """Calls `action` whenever this hook of our trainers returns with `steps` steps done."""
    from nnunet_ext.training.trainer import RecipeTrainer

    original = getattr(RecipeTrainer, hook)

    def hooked(trainer, *args):
        result = original(trainer, *args)
        if trainer.budget.steps == steps:
            action()
        return result

    with mock.patch.object(RecipeTrainer, hook, hooked):
        yield
