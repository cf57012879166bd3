"""Recognises model outputs, which must never serve as references or training labels."""

import re
from pathlib import Path

from nnunet_ext.brats.names import folder_of, stem_of
from nnunet_ext.errors import UserError
from nnunet_ext.files import EARLIER_RUNS

# Written beside the masks by `nnunet-ext predict`, nnUNetv2_predict and nnU-Net's cross-validation tools.
MARKER_FILES = (".receipts", "predict_from_raw_data_args.json", "plans.json")
_WORD = r"pred(?:iction|icted)?s?"
_AFFIX = re.compile(rf"(?:^|[-_. ]+){_WORD}(?:[-_. ](?:seg|mask|label))?$|^{_WORD}[-_. ]+", re.I)
_DIRECTORY_NAME = re.compile(rf"(?:^|[-_. ]){_WORD}(?:$|[-_. ])", re.I)
_LUMIERE_TOOLS = re.compile(r"(deepbratumia|hd-glio-auto)-segmentation", re.I)


def strip_prediction_affix(path: Path) -> str | None:
    """Returns "X" for `X_pred.nii.gz`, `pred_X.nii.gz` and `X/pred.nii.gz`, and None without the affix."""
    name, affix_count = _AFFIX.subn("", stem_of(path))
    return (name or folder_of(path).name) if affix_count else None


def is_model_output(mask_path: Path) -> bool:
    """Whether `mask_path`, or the target of that link, is in the output directory of a known tool."""
    return any(map(_is_output_directory, {folder_of(mask_path), mask_path.resolve().parent}))


def _is_output_directory(directory: Path) -> bool:
    return (
        any((directory / name).exists() for name in MARKER_FILES)
        or ((directory / "record.json").is_file() and (directory / "dataset.json").is_file())
        or _find_validated_fold(directory) is not None
        or any(part == EARLIER_RUNS or _LUMIERE_TOOLS.fullmatch(part) for part in directory.parts)
    )


def is_named_as_prediction_directory(directory: Path) -> bool:
    return bool(_DIRECTORY_NAME.search(directory.name))


def _find_validated_fold(directory: Path) -> str | None:
    """The fold of the nnU-Net `fold_*/validation` directory that contains `directory`."""
    match = re.search(r"/fold_(\d+|all)/validation[^/]*(/|$)", directory.as_posix())
    return match[1] if match else None


def check_held_out(prediction_path: Path) -> None:
    if _find_validated_fold(directory := prediction_path.resolve().parent) == "all":
        raise UserError(
            f"{directory} holds predictions of training cases, since fold_all holds none out. "
            "Score a numbered fold, or predictions of a test set."
        )
