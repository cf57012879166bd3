"""Identifies the cases that a checkpoint's weights were trained on, those of pretrained weights included.

A checkpoint stores hashes, so that a shared model does not list case names.
"""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from nnunet_ext import paths
from nnunet_ext.brats.splits import SPLITS, find_patient_overlaps
from nnunet_ext.checkpoint_files import get_run_state
from nnunet_ext.files import Json, digest_of, read_json
from nnunet_ext.training import splits

_MASKS = "gt_segmentations"
# The log line of -pretrained_weights, with a path in nnUNet_results.
_PRETRAINED_LINE = re.compile(r"weights from (.*?(Dataset\d+_[^/\n]+)/.*fold_(\d+|all))/[^/\n]+$", re.M)


def compute_case_hashes(dataset_directory: Path, cases: Collection[str]) -> dict[str, set[str]]:
    """One hash identifies a case within its dataset, and one by name and mask file in any dataset."""
    file_ending, hashes = _read_file_ending(dataset_directory), {}
    for case in cases:
        mask = dataset_directory / _MASKS / f"{case}{file_ending}"
        scopes = [dataset_directory.name, *([digest_of(mask)] if mask.is_file() else [])]
        hashes[case] = {hashlib.sha256(ascii((scope, case)).encode()).hexdigest()[:16] for scope in scopes}
    return hashes


def hash_cases(dataset_directory: Path, cases: Collection[str]) -> set[str]:
    return set().union(*compute_case_hashes(dataset_directory, cases).values())


def find_seen_cases(dataset_directory: Path, seen_hashes: set[str], cases: Collection[str]) -> list[str]:
    """Those of `cases` whose patient has a case in `seen_hashes`."""
    if not seen_hashes:
        return []
    all_cases = _list_dataset_cases(dataset_directory) | set(cases)
    hashes = compute_case_hashes(dataset_directory, all_cases)
    seen = [case for case in all_cases if hashes[case] & seen_hashes]
    return list(find_patient_overlaps(seen, cases, splits.get_patient_ids(dataset_directory, all_cases)))


def read_seen_hashes(fold_directory: Path, checkpoint: Json) -> set[str]:
    """What the checkpoint records, or else the cases of the pretrained model that its log names."""
    if "seen_cases" in (run_state := get_run_state(checkpoint)):
        return set(run_state["seen_cases"])
    sources = set(_PRETRAINED_LINE.findall(splits.read_logs(fold_directory)))
    return set().union(*(_infer_hashes(Path(directory), name, fold) for directory, name, fold in sources))


def infer_seen_hashes(path: Path, checkpoint: Json) -> set[str]:
    """As `read_seen_hashes`. For a checkpoint without that record, adds the training cases of its fold."""
    hashes, init_args = read_seen_hashes(path.parent, checkpoint), checkpoint.get("init_args", {})
    if "seen_cases" in get_run_state(checkpoint) or "dataset_name" not in init_args.get("plans", {}):
        return hashes
    return hashes | _infer_hashes(path.parent, init_args["plans"]["dataset_name"], str(init_args.get("fold")))


def _infer_hashes(fold_directory: Path, dataset_name: str, fold: str) -> set[str]:
    """Empty if the dataset is not on this machine."""
    dataset_directory = paths.root(paths.PREPROCESSED) / dataset_name
    if not (dataset_directory / "dataset.json").is_file():
        return set()
    cases, splits_path = _list_dataset_cases(dataset_directory), dataset_directory / SPLITS
    validation_directory = fold_directory / "validation"
    is_fold_directory = fold_directory.name == f"fold_{fold}"
    if is_fold_directory and (run_split := splits.read_run_split(fold_directory)):
        cases = set(run_split["train"])
    elif is_fold_directory and fold != "all" and (validation_directory / "summary.json").is_file():
        validated = splits.list_cases(validation_directory, _read_file_ending(dataset_directory))
        cases = cases - validated if cases & validated else set()  # else only the dataset's name is equal
    elif fold.isdecimal() and splits_path.is_file():
        folds = dict(enumerate(splits.read_splits(splits_path)))
        cases = set(folds[int(fold)]["train"]) if int(fold) in folds else cases
    return hash_cases(dataset_directory, cases)


def _list_dataset_cases(dataset_directory: Path) -> set[str]:
    return splits.list_cases(dataset_directory / _MASKS, _read_file_ending(dataset_directory))


def _read_file_ending(dataset_directory: Path) -> str:
    return read_json(dataset_directory / "dataset.json")["file_ending"]
