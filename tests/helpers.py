import json
import os
import shlex
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from nnunet_ext.checkpoint_files import read_checkpoint
from nnunet_ext.checkpoint_paths import resolve_checkpoint
from nnunet_ext.cli.main import main
from nnunet_ext.plugin.versions import CHECKPOINT_SUFFIX

CPU = torch.device("cpu")
SHORT = ["epochs=2", "iterations_per_epoch=2", "validation_iterations=1", "batch_size=2"]
TINY = {
    "HybridSwin": (
        "3d_small",
        ["widths=4,8,8,8,8", "head_size=4", "patch_size=16,16,16", "mirror_axes=[0]", "optimizer=adamw"],
    ),
    "Diffusion": (
        "2d_small",
        [
            "widths=4,4,8,8",
            "et_widths=4,4,4,4",
            "refine=true",
            "et_samples=2",
            "mirror_axes=[1]",
            "recycling=true",
        ],
    ),
}


def cli(*args):
    return main([str(arg) for arg in args])


def stock(command, *, check=True, **kwargs):
    """Runs a command in a new process, outside the checkout."""
    done = subprocess.run(
        shlex.split(command), capture_output=True, text=True, **{"cwd": Path.home()} | kwargs
    )
    assert not (check and done.returncode), done.stdout[-2000:] + done.stderr[-4000:]
    return done


def preprocessed(name=""):
    return Path(os.environ["nnUNet_preprocessed"], "Dataset001_BraTS", name)  # noqa: SIM112


def load(path):
    return json.loads(Path(path).read_text())


def voxels(path):
    return np.asanyarray(nib.load(path).dataobj)


def shorten(method, *settings):
    """Shrinks the method's small configuration in place to four steps of a tiny network."""
    configuration, tiny = TINY[method]
    assert (
        cli(
            "configure", 1, "-p", f"{method}Plans", "--from", configuration, "--set", *SHORT, *tiny, *settings
        )
        == 0
    )


def trainer_for(method, *, fold=0, resume=False, configuration=None, plans=None, device=CPU):
    """The trainer as nnUNetv2_train makes it, but for the plot that takes a second each epoch."""
    from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint

    trainer = get_trainer_from_args(
        "1",
        configuration or TINY[method][0],
        fold,
        f"{method}Trainer",
        plans or f"{method}Plans",
        resume,
        device,
    )
    trainer.logger.plot_progress_png = lambda folder: None
    maybe_load_checkpoint(trainer, resume, False)
    return trainer


def trained(method, **kwargs):
    trainer = trainer_for(method, **kwargs)
    trainer.run_training()
    return trainer


def checkpoint(trainer, name="final"):
    return read_checkpoint(get_checkpoint_path(trainer.output_folder, name), "")


def get_checkpoint_path(fold_directory, name="final"):
    return resolve_checkpoint(Path(fold_directory, f"checkpoint_{name}{CHECKPOINT_SUFFIX}"))


def write_checkpoint(content, path):
    if path.suffix == ".pth":
        torch.save(content, path)
    else:
        from nnunetv2.utilities.checkpoints import save_checkpoint_file

        save_checkpoint_file(content, str(path))


def randomised(network, seed=0):
    """Moves every weight and statistic off its first value, where a zero or a one could hide a mistake."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor += noise.abs() if "running_var" in name else noise * (0.5 if "position" in name else 0.05)
    return network


def relative_error(value, reference):
    return float((value.detach() - reference.detach()).norm() / reference.detach().norm())
