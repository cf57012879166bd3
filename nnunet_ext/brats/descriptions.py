"""What a dataset.json of nnU-Net or the Decathlon says about the files around it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from nnunet_ext.brats.names import folder_of, kind_of_folder
from nnunet_ext.brats.schemes import Scheme, read_mask_scheme
from nnunet_ext.brats.sequences import sequence_named
from nnunet_ext.errors import UserError
from nnunet_ext.files import read_json

DESCRIPTION = "dataset.json"
# nnU-Net's folders of masks, and how many levels above each its dataset.json lies.
_LEVELS_UP = {"labelstr": 1, "labelsts": 1, "gt_segmentations": 1, "validation": 2}


def described_channels(folder: Path) -> tuple[str, ...]:
    """The role of each channel number, from a dataset.json in `folder` or one level above."""
    for path in (folder / DESCRIPTION, folder.parent / DESCRIPTION):
        if path.is_file() and isinstance(dataset := read_json(path), dict):
            names = dataset.get("channel_names") or dataset.get("modality") or {}
            if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
                raise UserError(f'{path} must number its channels from 0, as in {{"0": "T1", "1": "T1ce"}}.')
            ordered = [str(names[number]) for number in sorted(names, key=int)]
            roles = tuple(sequence_named(name) or name for name in ordered)
            if roles and len(set(roles)) == len(roles):  # four times "zscore" says nothing
                return roles
    return ()


def description_of(mask: Path) -> Path | None:
    """The dataset.json that nnU-Net keeps for this mask, if any."""
    folders = (folder_of(mask) / mask.name).parents
    levels = (0, _LEVELS_UP.get(kind_of_folder(mask), 0))
    return next(
        (f for up in levels if up < len(folders) and (f := folders[up] / DESCRIPTION).is_file()), None
    )


def stated_schemes(masks: Mapping[str, Path], chosen: Scheme | None, option: str) -> dict[str, Scheme]:
    """The scheme of each case whose mask has a dataset.json, or of all if the user has `chosen` one."""
    described = cache(lambda description: description and _read_scheme(description, chosen, option))
    schemes = {case: described(description_of(mask)) or chosen for case, mask in masks.items()}
    return {case: scheme for case, scheme in schemes.items() if scheme}


def _read_scheme(description: Path, chosen: Scheme | None, option: str) -> Scheme | None:
    try:
        dataset = read_json(description)
        if not isinstance(dataset, dict) or not isinstance(dataset.get("labels"), dict):
            return None  # MONAI's lists of cases have this name too
        scheme = read_mask_scheme(dataset)
    except (UserError, TypeError, ValueError) as error:  # the last two: values that are no numbers
        if chosen:
            return None
        raise UserError(f"{description}: {error} Give {option}.") from error
    if chosen and chosen.tissues != scheme.tissues:
        raise UserError(
            f"{option} {chosen.name} contradicts {description}. Leave the option out, or remove that file "
            "if it does not describe these masks."
        )
    return scheme
