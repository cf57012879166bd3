"""nnU-Net's three folders, the datasets in them, and its programs."""

import os
import re
import shutil
import sysconfig
from pathlib import Path

from nnunet_ext.errors import UserError

RAW, PREPROCESSED, RESULTS = VARIABLES = ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results")


def root(variable: str) -> Path:
    if not os.environ.get(variable):
        raise UserError(f"{variable} is not set. Choose a folder: export {variable}=$HOME/{variable}")
    return Path(os.environ[variable])


def program(name: str) -> str:
    """That of this Python's environment, which need not be activated."""
    return shutil.which(name, path=sysconfig.get_path("scripts")) or name


def dataset_prefix(number: int) -> str:
    return f"Dataset{number:03d}"


def folders_of(number: int) -> list[Path]:
    """Every folder that makes nnU-Net take this dataset number as used."""
    roots = (Path(os.environ[variable]) for variable in VARIABLES if os.environ.get(variable))
    return [folder for base in roots for folder in sorted(base.glob(dataset_prefix(number) + "*"))]


def preprocessed_dataset(name_or_number: str) -> Path:
    base = root(PREPROCESSED)
    if re.fullmatch(r"[0-9]+", name_or_number):
        found = [folder for folder in folders_of(int(name_or_number)) if folder.parent == base]
    else:
        found = [folder for folder in [base / name_or_number] if folder.is_dir()]
    if not found:
        raise UserError(f"dataset {name_or_number} is not in {base}. Run nnUNetv2_plan_and_preprocess first.")
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} share a dataset number. Give the full name.")
    return found[0]
