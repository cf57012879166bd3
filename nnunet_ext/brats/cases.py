"""Finds cases in a download by the names of their files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from nnunet_ext.brats.bids import merge_bids_sessions
from nnunet_ext.brats.descriptions import described_channels
from nnunet_ext.brats.directories import find_empty_case_directories, find_test_cases
from nnunet_ext.brats.leftovers import settle_leftovers
from nnunet_ext.brats.names import (
    ARCHIVE,
    AUTOMATIC,
    CORRECTED,
    IMAGE,
    MASK,
    UNSUPPORTED_IMAGE,
    folder_of,
    kind_of_folder,
    name_and_role,
    name_and_role_by_folder,
    stem_of,
)
from nnunet_ext.brats.predictions import is_model_output, is_named_as_prediction_directory
from nnunet_ext.brats.sources import Listing, files_below, open_sources
from nnunet_ext.brats.volumes import are_copies, count_channels
from nnunet_ext.errors import UserError

_NUMBERED = re.compile(r"(.+)_(\d{4})")


@dataclass
class Case:
    """The candidate files for each role of one case: the sequences, and MASK."""

    name: str
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    stacks: dict[Path, tuple[str, ...]] = field(default_factory=dict)  # the roles in each 4-D file, in order
    fault: str = ""  # why it cannot be read, where finding it showed that already
    is_in_test_directory: bool = False

    def __str__(self) -> str:
        return self.name

    def has(self, role: str) -> bool:
        return bool(self.files.get(role))

    @property
    def scans(self) -> list[Path]:
        return [path for role, paths in self.files.items() if role != MASK for path in paths]

    @property
    def is_held_out(self) -> bool:
        """Whether its source keeps it for testing, even if it has a mask."""
        return self.is_in_test_directory or any(kind_of_folder(path) == "imagests" for path in self.scans)

    def file(self, role: str) -> Path:
        if self.fault:
            raise UserError(self.fault)
        if not self.has(role):
            found = {other: paths[0] for other, paths in self.files.items() if paths}
            folder = folder_of(next(iter(found.values())))
            raise UserError(f"no {role} file in {folder}, only {', '.join(found)}.")
        first, *others = self.files[role]
        for other in others:  # a file that was unpacked beside its archive is not a second candidate
            if stem_of(other).casefold() != stem_of(first).casefold() or not are_copies(first, other):
                raise UserError(f"both {first} and {other} could be its {role}. Remove one.")
        return first

    def drop_automatic_masks(self) -> list[Path]:
        """Keeps only the masks of the highest rank. Returns the dropped files."""
        masks = self.files.get(MASK, [])
        best_rank = max(map(_rank_mask, masks), default=0)
        if masks:
            self.files[MASK] = [path for path in masks if _rank_mask(path) == best_rank]
        return [path for path in masks if _rank_mask(path) < best_rank]


def _rank_mask(path: Path) -> int:
    """Ranks a corrected mask first, and a `dseg` that names no tumour last: in BIDS it is a tissue map."""
    stem = stem_of(path).lower()
    if re.search(f"{CORRECTED}$", stem):
        return 3
    if stem.endswith("dseg") and not re.search("tumou?r|lesion|glioma", stem):
        return 0
    return 1 if AUTOMATIC.search(stem) else 2


def find_cases(
    sources: Sequence[Path], channels: Sequence[str] | None = None
) -> tuple[list[Case], list[Path]]:
    """The cases below `sources`, sorted by name, and the NIfTI files that belong to none.

    `channels` gives the roles of numbered and 4-D files that no dataset.json describes.
    """
    files = [path for path in files_below(sources) if not ARCHIVE.search(path.name)]
    return _some_cases(Listing(files, {}), sources, channels)


@contextmanager
def open_cases(
    sources: Sequence[Path], channels: Sequence[str] | None = None, *, scratch: Path | None = None
) -> Iterator[tuple[list[Case], list[Path]]]:
    """As `find_cases`, with archives unpacked for the block. A damaged one is a case that cannot be read."""
    with open_sources(sources, scratch) as listing:
        yield _some_cases(listing, sources, channels)


def _some_cases(
    listing: Listing, sources: Sequence[Path], channels: Sequence[str] | None
) -> tuple[list[Case], list[Path]]:
    cases, strays = group_files(listing.files, channels)
    test_cases = find_test_cases({case.name: case.scans[0] for case in cases if case.scans}, sources)
    for case in cases:
        case.is_in_test_directory = case.name in test_cases
    cases += find_empty_cases(cases, [*listing.files, *listing.damaged], sources)
    cases += [Case(path.name, {MASK: [path]}, fault=cause) for path, cause in listing.damaged.items()]
    if not cases:
        nifti = next((path.name for path in strays if IMAGE.search(path.name)), None)
        seen = f"names such as {nifti} give no sequence" if nifti else "found no NIfTI file, nor NRRD or MHA"
        raise UserError(
            f"no cases in {', '.join(map(str, sources))}: {seen}. Expected files such as CASE_t1ce.nii.gz, "
            "CASE-t1c.nii.gz or CASE_0000.nii.gz, in folders or in zip or tar archives."
        )
    return sorted(cases, key=str), strays


def find_empty_cases(cases: list[Case], listed_paths: list[Path], sources: Sequence[Path]) -> list[Case]:
    """A faulty case for each directory that is named like those of `cases` and holds no image file."""
    case_paths = {case.name: (case.scans or case.files[MASK])[0] for case in cases}
    return [
        Case(directory.name, {MASK: [directory]}, fault=f"{directory} holds no NIfTI, NRRD or MHA file.")
        for directory in find_empty_case_directories(case_paths, listed_paths, sources)
    ]


def group_files(files: Sequence[Path], channels: Sequence[str] | None) -> tuple[list[Case], list[Path]]:
    """A role in a file's name counts first, then one in its folder's name, then its channel numbers."""
    cases: dict[str, Case] = {}
    strays = []
    unsupported_paths = [path for path in files if UNSUPPORTED_IMAGE.search(path.name)]
    files = [path for path in files if not UNSUPPORTED_IMAGE.search(path.name)]
    roles_in = cache(lambda folder: described_channels(folder) or tuple(channels or ()))
    stems = {(folder_of(path), stem_of(path)) for path in files}

    def case_named(name: str) -> Case:
        return cases.setdefault(name.casefold(), Case(name))

    by_name = {path: parsed for path in files if (parsed := name_and_role(path))}
    for path, (name, role) in by_name.items():
        case_named(name).files[role].append(path)
    taken = {(name.casefold(), role) for name, role in by_name.values()}

    for path in (path for path in files if path not in by_name):
        folder, numbered = folder_of(path), _NUMBERED.fullmatch(stem_of(path))
        among_images = kind_of_folder(path) in ("imagestr", "imagests")
        count = count_channels(path)
        if (parsed := name_and_role_by_folder(path)) and (parsed[0].casefold(), parsed[1]) not in taken:
            case_named(parsed[0]).files[parsed[1]].append(path)
        elif numbered and count <= 1 and (among_images or (folder, f"{numbered[1]}_0000") in stems):
            _add_channel(case_named(numbered[1]), path, int(numbered[2]), _known(roles_in(folder), path))
        elif among_images or 1 < count == len(roles_in(folder)):
            _add_stack(case_named(stem_of(path)), path, _known(roles_in(folder), path))
        else:
            strays.append(path)

    if not any(case.scans for case in cases.values()):  # beside other scans, a 4-D file is perfusion or DTI
        for path in strays:
            if count_channels(path) > 1:
                _add_stack(case_named(stem_of(path)), path, _known(roles_in(folder_of(path)), path))
        strays = [path for path in strays if stem_of(path).casefold() not in cases]
    merged_cases, extra_paths = merge_bids_sessions(list(cases.values()))
    extra_paths += [path for case in merged_cases for path in _drop_predictions(case)]
    found, strays = settle_leftovers([case for case in merged_cases if case.files], strays)
    extra_paths += [path for case in found for path in case.drop_automatic_masks()]
    return found, strays + extra_paths + unsupported_paths


def _drop_predictions(case: Case) -> list[Path]:
    """Removes model outputs from the masks of `case`, and returns them."""
    scan_parents = {parent for path in case.scans for parent in path.absolute().parents}

    def is_prediction(path: Path) -> bool:
        directories = {folder_of(path), folder_of(path).parent} - scan_parents if case.scans else ()
        return is_model_output(path) or any(map(is_named_as_prediction_directory, directories))

    masks = case.files.pop(MASK, [])
    predictions = list(filter(is_prediction, masks))
    if len(predictions) < len(masks):
        case.files[MASK] = [path for path in masks if path not in predictions]
    return predictions


def _known(roles: tuple[str, ...], path: Path) -> tuple[str, ...]:
    if not roles:
        raise UserError(
            f"nothing says which sequence each channel of {path} is, and their order differs between "
            "datasets. Put a dataset.json with the `channel_names` in that folder or the one above."
        )
    return roles


def _add_channel(case: Case, path: Path, number: int, roles: tuple[str, ...]) -> None:
    if number >= len(roles):
        case.fault = f"{path} is a channel too many: there are only {', '.join(roles)}."
    case.files[roles[number] if number < len(roles) else str(number)].append(path)


def _add_stack(case: Case, path: Path, roles: tuple[str, ...]) -> None:
    case.stacks[path] = roles
    for role in roles:
        case.files[role].append(path)
