"""Draws, reads and checks a dataset's splits_final.json, and finds the split that a stored run used."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_ext import paths
from nnunet_ext.brats.patients import PATIENT_TABLE, group_patients, read_stated_patients
from nnunet_ext.brats.splits import FOLDS, SPLITS, patient_splits
from nnunet_ext.errors import UserError
from nnunet_ext.files import read_json, write_json

Split = dict[str, list[str]]
SIDES = ("train", "val")
RUN_SPLIT = "split.json"  # in a fold's directory
_MAX_LISTED_CASES = 5


def get_patient_ids(
    dataset_directory: Path, cases: Collection[str], links: Iterable[Collection[str]] = ()
) -> dict[str, str]:
    """From the names, and the patient table in the preprocessed `dataset_directory` or its raw dataset."""
    directories = [dataset_directory]
    if raw_root := os.environ.get(paths.RAW):  # training does not need it
        directories.append(Path(raw_root, dataset_directory.name))
    table_path = next(filter(Path.is_file, (directory / PATIENT_TABLE for directory in directories)), None)
    return group_patients(cases, read_stated_patients(table_path, cases), links)


def write_missing_splits(dataset_directory: Path, cases: Collection[str]) -> None:
    if not (path := dataset_directory / SPLITS).exists():
        write_json(path, draw_splits(get_patient_ids(dataset_directory, cases)))


def select_split(dataset_directory: Path, fold: int | str, cases: Collection[str]) -> Split:
    """`fold` of the splits in the preprocessed `dataset_directory`."""
    if fold == "all":
        return {side: sorted(cases) for side in SIDES}
    path = dataset_directory / SPLITS
    splits = read_splits(path)
    check_fold_index(fold, splits, path)
    split = splits[int(fold)]
    check_cases_exist(split, cases, path)
    check_all_cases_listed(splits, cases, path)
    return {side: split[side] for side in SIDES}


def draw_splits(patient_ids: Mapping[str, str]) -> list[Split]:
    """nnU-Net's split, but over patients, and with one fold for each if there are fewer than five."""
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # loads scikit-learn

    if len(set(patient_ids.values())) < 2:
        raise UserError("all cases are of one patient, so no fold can hold any out. Train the fold `all`.")
    patient_ids = dict(sorted(patient_ids.items()))
    fold_count = min(FOLDS, len(patient_ids))
    return patient_splits(patient_ids) or generate_crossval_split(list(patient_ids), n_splits=fold_count)


def read_splits(path: Path) -> list[Split]:
    def is_case_list(value: object) -> bool:
        return isinstance(value, list) and bool(value) and all(isinstance(case, str) for case in value)

    splits = read_json(path)
    if not (splits and isinstance(splits, list)) or not all(
        isinstance(split, dict) and all(is_case_list(split.get(side)) for side in SIDES) for split in splits
    ):
        raise UserError(f'{path} must list the folds, each with cases under "train" and under "val".')
    return splits


def check_fold_index(fold: int | str, splits: Sequence[Split], path: Path) -> None:
    if fold not in range(len(splits)):
        raise UserError(f"there is no fold {fold}: {path} has the folds 0 to {len(splits) - 1}.")


def check_cases_exist(split: Split, cases: Collection[str], path: Path) -> None:
    if unknown := {*split["train"], *split["val"]} - set(cases):
        raise UserError(f"{path} names {format_cases(unknown)}, which the dataset lacks.")


def check_all_cases_listed(splits: Sequence[Split], cases: Collection[str], path: Path) -> None:
    """A list under any other key, such as "unused", marks cases that are left out on purpose."""
    listed = [value for split in splits for value in split.values() if isinstance(value, list)]
    if unlisted := set(cases) - {str(case) for names in listed for case in names}:
        raise UserError(
            f"no fold in {path} lists {format_cases(unlisted)}. Add them to the folds, or to a list "
            '"unused" in one fold, or remove the file to draw a new split.'
        )


def read_run_split(fold_directory: Path) -> Split | None:
    """None for a run of nnU-Net's own trainers, or of nnunet-ext 0.1.0."""
    path = fold_directory / RUN_SPLIT
    return read_json(path) if path.is_file() else None


def list_cases(mask_directory: Path, file_ending: str) -> set[str]:
    return {path.name.removesuffix(file_ending) for path in mask_directory.glob(f"[!.]*{file_ending}")}


def read_logs(fold_directory: Path) -> str:
    return "".join(path.read_text(errors="replace") for path in fold_directory.glob("training_log_*.txt"))


def find_split_mismatch(fold_directory: Path, split: Split, file_ending: str) -> str | None:
    """For a run without a recorded split: the evidence that it trained on another one than `split`."""
    if others := list_cases(fold_directory / "validation", file_ending) - set(split["val"]):
        return f"its validation/ holds {format_cases(others)}"
    pattern = r"split has (\d+) training and (\d+) validation"
    for counts in re.findall(pattern, read_logs(fold_directory)):
        if counts != tuple(str(len(split[side])) for side in SIDES):
            return "its log counts {} training and {} validation cases".format(*counts)
    return None


def format_cases(cases: Collection[str]) -> str:
    """Quoted, to show stray spaces."""
    omitted_count = len(cases) - _MAX_LISTED_CASES
    names = ", ".join(map(repr, sorted(cases)[:_MAX_LISTED_CASES]))
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names
