"""Turns a BraTS download into an nnU-Net dataset, whole or not at all."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nnunet_ext import paths
from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.cases import Case, open_cases
from nnunet_ext.brats.descriptions import DESCRIPTION, stated_schemes
from nnunet_ext.brats.directories import find_patient_directories
from nnunet_ext.brats.editions import get_edition_patient_id, infer_schemes
from nnunet_ext.brats.fingerprints import find_similar_pairs
from nnunet_ext.brats.mask_checks import find_binary_masks, find_exchanged_labels
from nnunet_ext.brats.names import (
    AUTOMATIC,
    ENDING,
    MASK,
    match_case_names,
    name_and_role,
    name_and_role_by_folder,
    stem_of,
)
from nnunet_ext.brats.patients import PATIENT_TABLE, group_patients, read_stated_patients, write_patient_table
from nnunet_ext.brats.predictions import is_model_output
from nnunet_ext.brats.schemes import ANY_LABEL, MASK_SCHEMES, SCHEMES, Scheme
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.brats.splits import (
    FOLDS,
    SPLITS,
    cases_in,
    find_patient_overlaps,
    find_shared_scans,
    fit_supplied_splits,
    patient_splits,
    users_splits,
)
from nnunet_ext.brats.staging import Staged, stage
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.files import hidden_sibling, write_json
from nnunet_ext.parallel import map_cases

FORMAT = 1


@dataclass(frozen=True)
class Imported:
    folder: Path
    labelled: list[str]  # in imagesTr
    unlabelled: list[str]  # in imagesTs
    held_out: list[str]  # in imagesTs, with their masks in labelsTs
    schemes: dict[str, int]  # the number of training masks that came in each
    duplicates: dict[str, str]  # a case that was left out, and the case with the same scans
    strays: list[Path]  # image files that belong to no case
    predictions: list[Path]  # model outputs, which are never taken as masks
    skipped: list[str]  # a line for each bad case, with its cause
    odd_masks: dict[str, Path]  # masks that are automatic, or not named as their case's
    patient_ids: dict[str, str]  # by imported case
    unlabelled_visits: dict[str, str]  # a case that was left out, and a training case of its patient
    fold_count: int  # 0 if only the fold `all` can be trained


def import_dataset(
    sources: Sequence[Path],
    number: int,
    *,
    name: str = "BraTS",
    scheme: Scheme | None = None,
    label_based: bool = False,
    skip_bad: bool = False,
    patient_table: Path | None = None,
    content_check: bool = True,
) -> Imported:
    """Writes the cases below `sources` to `nnUNet_raw`.

    Raises one UserError that names every bad case, or with `skip_bad` leaves those out.
    """
    target = _free_folder(number, name)
    with _draft_of(target, number) as draft, open_cases(sources, scratch=target.parent) as (cases, strays):
        masks = {case.name: case.files[MASK][0] for case in cases if case.has(MASK) and case.scans}
        stated = stated_schemes(masks, scheme, "--scheme")
        case_names = [case.name for case in cases]
        stated_patients = read_stated_patients(patient_table, case_names, masks.values())
        splits = users_splits(sources, masks.values())
        split_cases = set(match_case_names(cases_in(splits or []), case_names).values())
        for case in cases:  # a supplied split overrides a directory such as val/
            case.is_in_test_directory &= case.name not in split_cases

        staged, problems = map_cases(
            partial(stage, dataset=draft, stated_schemes=stated, content_check=content_check),
            cases,
            "Checking scans",
        )
        staged, mislabelled = _drop_mislabelled(staged, stated)
        problems += mislabelled
        schemes, unsettled = _settle_schemes(staged, stated)
        _refuse(problems, unsettled, skip_bad=skip_bad and any(c.for_training for c in staged))
        predictions = list(filter(is_model_output, strays))
        _check_has_masks(staged, predictions)

        links = _link_cases(staged, cases, sources, stated_patients)
        patients = group_patients([case.name for case in staged], stated_patients, links)
        staged, duplicates = _drop_duplicates(staged, split_cases)
        staged, leaks, unlabelled_visits = _separate_test_patients(staged, patients)
        _refuse(leaks, [], skip_bad=skip_bad)
        _check_has_masks(staged, predictions)

        training = {case.name: patients[case.name] for case in staged if case.for_training}
        splits = (
            patient_splits(training) if splits is None else fit_supplied_splits(splits, training, case_names)
        )
        if splits:
            write_json(draft / SPLITS, splits)  # nnU-Net's planner carries it to the trainers
        patient_ids = {case.name: patients[case.name] for case in staged}
        write_patient_table(draft / PATIENT_TABLE, patient_ids)
        with_masks = [case for case in staged if case.mask]
        stored = _relabel(with_masks, schemes)
        used = {schemes[case.name].name for case in with_masks}
        _describe(draft, len(training), stored, used, label_based=label_based)
        return Imported(
            folder=target,
            labelled=list(training),
            unlabelled=[case.name for case in staged if not case.mask],
            held_out=[case.name for case in with_masks if not case.for_training],
            schemes=Counter(schemes[case].name for case in training),
            duplicates=duplicates,
            strays=[Path(as_packed(path)) for path in strays if path not in predictions],
            predictions=[Path(as_packed(path)) for path in predictions],
            skipped=[as_packed(line) for line in problems + leaks],
            odd_masks={
                c.name: Path(as_packed(masks[c.name])) for c in with_masks if _is_odd(masks[c.name], c.name)
            },
            patient_ids=patient_ids,
            unlabelled_visits=unlabelled_visits,
            fold_count=len(splits) if splits else FOLDS * (len(training) >= FOLDS),
        )


def _free_folder(number: int, name: str) -> Path:
    if not 0 < number < 1000:
        raise UserError(f"nnU-Net numbers its datasets from 1 to 999, not {number}.")
    if not re.fullmatch(r"[\w-]+", name):
        raise UserError(f"the name {name!r} may hold only letters, digits, '_' and '-'.")
    _check_number_is_free(number)
    return paths.root(paths.RAW) / f"{paths.dataset_prefix(number)}_{name}"


def _check_number_is_free(number: int, own_directory: Path | None = None) -> None:
    if taken := [directory for directory in paths.folders_of(number) if directory != own_directory]:
        raise UserError(f"dataset {number} exists already: {taken[0]}. Choose another number with -d.")


@contextmanager
def _draft_of(target: Path, number: int) -> Iterator[Path]:
    draft = hidden_sibling(target)
    try:
        for subfolder in ("imagesTr", "labelsTr", "imagesTs"):
            (draft / subfolder).mkdir(parents=True)
        yield draft
        # Another import may have taken the number meanwhile, or may take it between the check and the rename.
        _check_number_is_free(number)
        draft.rename(target)
        try:
            _check_number_is_free(number, target)
        except UserError:
            target.rename(draft)
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _drop_mislabelled(staged: list[Staged], stated: dict[str, Scheme]) -> tuple[list[Staged], list[str]]:
    """Where no scheme is stated, only a value that none has marks a single case as bad."""
    good, problems = [], []
    for case in staged:
        try:
            stated.get(case.name, ANY_LABEL).check(case.labels, "its mask", "See --scheme.")
            good.append(case)
        except UserError as error:
            problems.append(f"{case}: {error}")
            case.discard()
    return good, problems


def _settle_schemes(staged: list[Staged], stated: dict[str, Scheme]) -> tuple[dict[str, Scheme], list[str]]:
    """Returns each mask's scheme, and a line for each group of masks that has none or contradicts it."""
    with_masks = [case for case in staged if case.mask]
    schemes, unsettled = infer_schemes({c.name: c.labels for c in with_masks if c.name not in stated})
    schemes |= stated
    settled = [case for case in with_masks if case.name in schemes]
    unsettled += find_exchanged_labels({case.name: case.exposure for case in settled}, schemes, stated)
    return schemes, unsettled + find_binary_masks({case.name: case.labels for case in settled}, schemes)


def _check_has_masks(staged: list[Staged], predictions: list[Path]) -> None:
    if not any(case.for_training for case in staged):
        note = f" {predictions[0]} is a model's prediction, not a label." if predictions else ""
        raise UserError(
            f"no training case has a mask (CASE_seg.nii.gz), so there is nothing to train on.{note}"
        )


def _link_cases(
    staged: list[Staged], cases: list[Case], sources: Sequence[Path], stated_cases: Collection[str]
) -> list[Collection[str]]:
    """The groups of cases that share a scan, a modified copy of one, or a patient's directory."""
    digests = {case.name: case.digests for case in staged}
    scan_paths = {case.name: case.scans[0] for case in cases if case.name in digests}
    by_directory = defaultdict(list)
    for case, directory in find_patient_directories(scan_paths, sources).items():
        if case not in stated_cases and not get_edition_patient_id(case):
            by_directory[directory].append(case)
    similar_pairs = find_similar_pairs({case.name: case.fingerprint for case in staged})
    return [*find_shared_scans(digests), *similar_pairs, *by_directory.values()]


def _separate_test_patients(
    staged: list[Staged], patients: dict[str, str]
) -> tuple[list[Staged], list[str], dict[str, str]]:
    """Discards cases until no patient is in both imagesTr and imagesTs.

    Returns the remaining cases, a line for each training case of a patient with a labelled test case, and
    the unlabelled cases of training patients.
    """
    training_cases = [case.name for case in staged if case.for_training]
    test_cases = [case.name for case in staged if case.mask and not case.for_training]
    leaks = find_patient_overlaps(test_cases, training_cases, patients)
    unlabelled_visits = find_patient_overlaps(
        [case for case in training_cases if case not in leaks],
        [c.name for c in staged if not c.mask],
        patients,
    )
    discarded = leaks.keys() | unlabelled_visits.keys()
    for case in staged:
        if case.name in discarded:
            case.discard()
    lines = [
        f"{case}: this training case is of the same patient as the test case {test_case}. Move one of them, "
        "or state the patients with --patients."
        for case, test_case in leaks.items()
    ]
    return [case for case in staged if case.name not in discarded], lines, unlabelled_visits


def _refuse(bad: list[str], unsettled: list[str], *, skip_bad: bool) -> None:
    """An unsettled scheme is never skipped: it casts doubt on the masks that look right, too."""
    if unsettled or not skip_bad:
        lines = bad + [f"{line} Give --scheme ({', '.join(MASK_SCHEMES)})." for line in unsettled]
        refuse_if_any(
            lines, "nothing was imported." + " (--skip-bad imports the good cases.)" * (not unsettled)
        )


def _drop_duplicates(staged: list[Staged], preferred: Collection[str]) -> tuple[list[Staged], dict[str, str]]:
    """One scan under two names could land on both sides of a split. A held-out copy stays held out."""
    kept: dict[tuple[bytes, ...], Staged] = {}
    duplicates = {}
    for case in sorted(staged, key=lambda c: (not c.mask, c.for_training, c.name not in preferred)):
        if (first := kept.setdefault(tuple(sorted(case.digests)), case)) is not case:
            duplicates[case.name] = first.name
            case.discard()
    return sorted(kept.values(), key=str), duplicates


def _relabel(cases: list[Staged], schemes: dict[str, Scheme]) -> Scheme:
    """Gives all masks the values of one scheme, and returns it."""
    homes = {schemes[case.name].stored_as.name: schemes[case.name].name for case in cases}
    if len(homes) > 1:
        raise UserError(
            f"{' and '.join(homes.values())} label different tissues. Import them as separate datasets."
        )
    stored = schemes[cases[0].name].stored_as
    if any(schemes[case.name].ignore_value for case in cases):
        stored = replace(stored, ignore_value=max(stored.tissues) + 1)  # the value that nnU-Net requires
    _, problems = map_cases(lambda case: case.relabel(schemes[case.name], stored), cases, "Writing masks")
    refuse_if_any(problems, "nothing was imported.")
    return stored


def _is_odd(mask: Path, case: str) -> bool:
    parsed = name_and_role(mask) or name_and_role_by_folder(mask)
    return not parsed or parsed[0].casefold() != case.casefold() or bool(AUTOMATIC.search(stem_of(mask)))


def _describe(draft: Path, count: int, stored: Scheme, sources: set[str], *, label_based: bool) -> None:
    shared = len(sources) == 1 and sources <= set(SCHEMES)
    write_json(
        draft / DESCRIPTION,
        {
            "channel_names": dict(enumerate(SEQUENCES)),
            **stored.describe(label_based=label_based or not stored.fits_regions),
            "numTraining": count,
            "file_ending": ENDING,
            "overwrite_image_reader_writer": "NibabelIOWithReorient",  # editions come in LPS and in RAS
            "nnunet_ext": {"format": FORMAT} | ({"source_scheme": min(sources)} if shared else {}),
        },
    )
