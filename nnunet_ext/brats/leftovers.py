"""Sorts out the files whose names give them to no case, or to a case that is none."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_ext.brats.editions import are_named_alike, get_family
from nnunet_ext.brats.names import MASK, folder_of, list_name_prefixes, name_and_role, stem_of
from nnunet_ext.brats.predictions import is_model_output
from nnunet_ext.brats.schemes import WHOLE_TUMOR
from nnunet_ext.brats.volumes import read_mask
from nnunet_ext.errors import UserError

if TYPE_CHECKING:
    from nnunet_ext.brats.cases import Case

_NOT_THE_TUMOUR = re.compile(
    r"brain|skull|tissue|subtraction|pred|pveseg|mixeltype|aparc|synthseg|ventricle|atlas"
    r"|(?<![a-z])(bet|aseg|fast|pve|wm|gm|csf|head)(?![a-z])"
)


def settle_leftovers(cases: list["Case"], strays: list[Path]) -> tuple[list["Case"], list[Path]]:
    """The real cases, with their oddly named masks, and the files that remain."""
    owners: dict[Path, dict[str, Case]] = defaultdict(dict)
    for case in cases:
        for path in case.scans if len(case.files) > 1 else ():
            owners[folder_of(path)][case.name.casefold()] = case

    scanned_names = {case.name.casefold() for case in cases if case.scans}
    real, rest = [], []
    offers: dict[str, list[Path]] = defaultdict(list)
    for case in cases:
        paths = [path for paths in case.files.values() for path in paths]
        beside = owners[folder_of(paths[0])]
        if not case.scans and _is_other_mask_of_any(case.name, scanned_names):
            rest += paths
        elif len(case.files) > 1 or not beside:
            real.append(case)
        elif _is_derived(case, paths[0], beside):
            rest += paths
        elif case.scans or not (owner := _owner(case.name, beside)):
            real.append(case)  # and is refused for what it lacks
        elif owner.has(MASK) or is_other_mask(case.name, owner.name):
            rest += paths
        else:
            offers[owner.name] += paths  # BraTS 2020's W39_1998.09.19_Segm.nii

    named = set(offers)
    has_named_masks = bool(named) or any(case.has(MASK) for case in real)
    for path in strays:
        owner = _owner(stem_of(path), owners[folder_of(path)])
        if (
            owner
            and not (owner.has(MASK) or owner.name in named or is_model_output(path))
            and (_is_binary_tumor_mask(path, owner, has_named_masks) or _holds_a_tumour(path, owner))
        ):
            offers[owner.name].append(path)
        else:
            rest.append(path)
    for case in real:
        if case.name in offers:
            case.files[MASK] = offers[case.name]
    return real, sorted(rest)


def _is_derived(case: "Case", path: Path, beside: dict[str, "Case"]) -> bool:
    """UCSF's differences between sequences or visits: CASE_t1ce-t1 is not the T1 of a case CASE_t1ce."""
    parsed = name_and_role(Path(case.name))
    return "subtraction" in stem_of(path).lower() or bool(
        case.scans and parsed and parsed[0].casefold() in beside
    )


def _owner(name: str, beside: dict[str, "Case"]) -> "Case | None":
    """The case whose name this one extends, or else the folder's only case, unless it names another."""
    if extended := [beside[prefix] for prefix in list_name_prefixes(name) if prefix in beside]:
        return extended[-1]
    first = next(iter(beside.values()), None)
    return first if first and len(beside) == 1 and not are_named_alike(name, first.name) else None


def is_other_mask(name: str, case_name: str) -> bool:
    """Whether `name`, beyond `case_name`, says that it is a prediction or a mask of other anatomy."""
    return bool(_NOT_THE_TUMOUR.search(name.casefold().removeprefix(case_name.casefold())))


def _is_other_mask_of_any(name: str, case_names: set[str]) -> bool:
    return any(prefix in case_names and is_other_mask(name, prefix) for prefix in list_name_prefixes(name))


def _is_binary_tumor_mask(path: Path, owner: "Case", has_named_masks: bool) -> bool:
    """EGD's `MASK.nii.gz`. Beside other tumour masks in another collection, that name means the brain."""
    suffix = stem_of(path).casefold().removeprefix(owner.name.casefold()).lstrip("-_. ")
    return suffix == "mask" and (not has_named_masks or WHOLE_TUMOR.name in get_family(owner.name)[1])


def _holds_a_tumour(path: Path, owner: "Case") -> bool:
    """By its values, where its name does not say. A single label could as well be the brain.

    Tools name a prediction after its case alone, so such a file is never taken.
    """
    if stem_of(path).casefold() != owner.name.casefold() and not is_other_mask(stem_of(path), owner.name):
        with suppress(UserError):
            labels = read_mask(path)[1] - {0}
            return len(labels) > 1 and labels <= {1, 2, 3, 4}
    return False
