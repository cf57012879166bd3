"""Checks an installation, and says how to mend what is wrong."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from nnunet_ext import paths, self_test
from nnunet_ext.parallel import usable_cores
from nnunet_ext.plugin import seams
from nnunet_ext.plugin.discovery import CLASSES

_LOOK_UP = """
import sys
from nnunetv2.utilities.find_class_by_name import recursive_find_python_class
print(*(name for name in sys.argv[1:] if recursive_find_python_class(".", name, None)))
"""


class Finding(NamedTuple):
    subject: str
    state: str
    fix: str | None = None  # None if all is well


def examine() -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} at {sys.executable}")
    yield Finding("nnunet-ext", metadata.version("nnunet-ext"))
    for check in (_versions, _folders, _commands, _monai, _seams, _discovery, _device, _self_test):
        yield from check()


def _versions() -> Iterator[Finding]:
    for requirement in map(Requirement, metadata.requires("nnunet-ext") or ()):
        if requirement.marker:
            continue
        fix = f'pip install "{requirement}"'
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            yield Finding(requirement.name, "not installed", fix)
            continue
        fits = requirement.specifier.contains(version, prereleases=True)
        yield Finding(requirement.name, version, None if fits else fix)


def _monai() -> Iterator[Finding]:
    with suppress(metadata.PackageNotFoundError):  # `_versions` reports that
        torch_version, monai_version = map(metadata.version, ("torch", "monai"))
        if Version(torch_version).release >= (2, 16) and Version(monai_version).release <= (1, 6, 2):
            cause = f"{monai_version} needs torch.jit.interface, which torch {torch_version} has removed"
            yield Finding("MONAI", f"{cause}, so SwinUNETRTrainer cannot run", 'pip install "torch<2.16"')


def _self_test() -> Iterator[Finding]:
    """An unchanged signature does not show that nnU-Net still behaves as we rely on."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", self_test.__name__]
        done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    for line in done.stdout.splitlines():
        if line.startswith(self_test.PREFIX):
            yield Finding(*line.removeprefix(self_test.PREFIX).split("\t"))
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        yield Finding("self-test", cause, f"apply the fixes above; if there are none: {seams.fix()}")


def _folders() -> Iterator[Finding]:
    for variable in paths.VARIABLES:
        if not os.environ.get(variable):
            yield Finding(variable, "not set", f"export {variable}=$HOME/{variable}")
            continue
        folder = paths.root(variable).absolute()
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        if existing.is_dir() and os.access(existing, os.W_OK):
            yield Finding(variable, f"{folder} ({shutil.disk_usage(existing).free / 1e9:.0f} GB free)")
        else:
            yield Finding(variable, f"{existing} is no writable folder", f"set {variable} to one that is")


def _commands() -> Iterator[Finding]:
    scripts, found = Path(sysconfig.get_path("scripts")), shutil.which("nnUNetv2_train")
    ours = found and Path(found).resolve().parent in (scripts.resolve(), Path(sys.argv[0]).resolve().parent)
    fix = f'activate this environment, or: export PATH="{scripts}:$PATH"'
    yield Finding("nnUNetv2_train", found or "not on PATH", None if ours else fix)


def _seams() -> Iterator[Finding]:
    moved = seams.moved()
    for problem in moved:
        yield Finding("seam in nnU-Net", problem, seams.fix())
    if not moved:
        yield Finding("seams in nnU-Net", f"all {len(seams.SEAMS)} in place")


def _discovery() -> Iterator[Finding]:
    """Asks nnU-Net's own finder, in a new process and an empty folder, as a stock command would."""
    with tempfile.TemporaryDirectory() as folder:
        answer = subprocess.run(
            [sys.executable, "-c", _LOOK_UP, *CLASSES], cwd=folder, capture_output=True, text=True
        )
    fix = "install nnunet-ext again with pip, into the environment that holds nnU-Net"
    why = answer.stderr.strip().rpartition("\n")[2] if answer.returncode else "the start-up hook did not run"
    for name in CLASSES:
        found = name in answer.stdout.split()
        yield Finding(name, "found by nnU-Net") if found else Finding(name, f"not found: {why}", fix)


def _device() -> Iterator[Finding]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Finding("device", f"torch does not load: {error}", "pip install --force-reinstall torch")
        return
    from nnunet_ext.hardware import compute_dtype

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = str(compute_dtype("auto", device)).removeprefix("torch.")
    if device.type == "cuda":
        yield Finding("device", f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {dtype}")
        return
    state = f"CPU, {usable_cores()} cores, {dtype}; give the stock commands -device cpu"
    has_card = Path("/dev/nvidiactl").exists() and "CUDA_VISIBLE_DEVICES" not in os.environ
    yield Finding(
        "device", state, "install a torch build that suits your NVIDIA driver" if has_card else None
    )
