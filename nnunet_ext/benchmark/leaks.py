"""Refuses every way in which a model could be scored on a case that it has trained on."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from nnunet_ext.benchmark.cohort import Digests
from nnunet_ext.benchmark.dataset import Dataset
from nnunet_ext.benchmark.jobs import NOTES, Fold, find_final_checkpoint
from nnunet_ext.brats.splits import find_patient_overlaps
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.files import read_json
from nnunet_ext.training.splits import (
    Split,
    check_cases_exist,
    find_split_mismatch,
    format_cases,
    get_patient_ids,
    list_cases,
    read_logs,
    read_run_split,
)


def overlaps(trained: Digests, scored: Digests, patient_ids: Mapping[str, str]) -> Iterator[str]:
    """A line for each scored case that shares its name, any scan or its patient with a trained one."""
    same_patient = find_patient_overlaps(trained, scored, patient_ids)
    scans = {digest: case for case, digests in trained.items() for digest in digests}
    for case, digests in scored.items():
        if case in trained:
            yield f"{case} is also a training case."
        elif twin := next((scans[digest] for digest in digests if digest in scans), None):
            yield f"{case} has the same scans as the training case {twin}."
        elif twin := same_patient.get(case):
            yield f"{case} is of the same patient as the training case {twin}."


def check_splits(splits: dict[Fold, Split], digests: Digests, file: Path) -> None:
    problems = []
    scored: set[str] = set()
    patient_ids = get_patient_ids(file.parent, digests)
    for fold, split in splits.items():
        check_cases_exist(split, digests, file)
        train, val = ({case: digests[case] for case in split[side]} for side in ("train", "val"))
        problems += [f"fold {fold}: {line}" for line in overlaps(train, val, patient_ids)]
        problems += [
            f"fold {fold}: {case} is scored in another fold too." for case in sorted(scored & {*val})
        ]
        scored |= {*val}
    refuse_if_any(problems, f"the splits in {file} leak. Mend that file, or `nnunet-ext import` the cases.")


def check_brought(model: Path, dataset: Dataset, splits: dict[Fold, Split]) -> None:
    """nnU-Net's own trainers store no split with a model, so we go by what their training left behind."""
    if not (model / "plans.json").is_file():
        raise UserError(f"{model} has no plans.json. Give the results folder that holds the fold_* folders.")
    if (other := read_json(model / "plans.json").get("dataset_name")) != dataset.name:
        raise UserError(f"{model} was trained on {other}, not {dataset.name}, so it may have seen any case.")
    for fold, split in splits.items():
        folder = model / f"fold_{fold}"
        if not (final := find_final_checkpoint(model, fold)).is_file():
            raise UserError(f"{folder} has no {final.name}. Finish its training, or choose other --folds.")
        if fold != "all":
            _check_fold(folder, split, dataset.description["file_ending"])
            _check_seen_cases(final, split, dataset)


def _check_seen_cases(path: Path, split: Split, dataset: Dataset) -> None:
    from nnunet_ext.checkpoint_files import read_checkpoint  # loads torch
    from nnunet_ext.training.seen_cases import find_seen_cases, read_seen_hashes

    seen_hashes = read_seen_hashes(path.parent, read_checkpoint(path, "Choose other --folds."))
    if seen := find_seen_cases(dataset.preprocessed, seen_hashes, split["val"]):
        raise UserError(
            f"{path} would be scored on {format_cases(seen)}, and it or its pretrained weights were trained "
            "on these patients."
        )


def _check_fold(folder: Path, split: Split, file_ending: str) -> None:
    validated = list_cases(folder / "validation", file_ending)
    noted = read_json(folder / NOTES)["split"] if (folder / NOTES).exists() else None
    noted = read_run_split(folder) or noted
    if not (validated or noted):
        raise UserError(
            f"nothing in {folder} shows which cases it held out. If splits_final.json has not changed since "
            "its training, run nnUNetv2_train with --val."
        )
    if (
        (not same_split(noted, split) if noted else validated != set(split["val"]))
        or find_split_mismatch(folder, split, file_ending)
        or "validation cases are also in the training set" in read_logs(folder)
    ):
        raise UserError(
            f"{folder} was trained on another split than the dataset's splits_final.json has now, or its "
            "validation did not finish. It may have seen the cases that it would be scored on."
        )


def same_split(first: Mapping[str, Collection[str]], second: Split) -> bool:
    return all(set(first[side]) == set(second[side]) for side in ("train", "val"))
