"""Folds that keep each patient on one side, unless the source brings its own."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.names import folder_of, kind_of_folder, match_case_names
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.files import read_json

FOLDS = 5
_MIN_CASES_TO_SPLIT = 3
SPLITS = "splits_final.json"
Splits = list[dict[str, list[str]]]


def find_shared_scans(digests: Mapping[str, Iterable[bytes]]) -> list[list[str]]:
    """The groups of cases that have one sequence in common."""
    cases_by_digest = defaultdict(list)
    for case, case_digests in digests.items():
        for digest in case_digests:
            cases_by_digest[digest].append(case)
    return [cases for cases in cases_by_digest.values() if len(cases) > 1]


def patient_splits(patients: Mapping[str, str]) -> Splits | None:
    """nnU-Net's split, drawn over patients. None if nnU-Net's own is the same, or if there is none."""
    everyone = sorted(set(patients.values()))
    if len(everyone) == 1 and len(patients) >= FOLDS:
        raise UserError(
            f"all {len(patients)} training cases are of patient {everyone[0]}, so every fold would leak. "
            "If they are of several patients, and no copies of one scan, import them with --patients."
        )
    if len(everyone) == 1 or len(patients) < _MIN_CASES_TO_SPLIT or FOLDS <= len(everyone) == len(patients):
        return None
    from nnunetv2.utilities.crossval_split import generate_crossval_split  # loads scikit-learn

    splits = generate_crossval_split(everyone, seed=12345, n_splits=min(FOLDS, len(everyone)))
    sides = [{side: set(members) for side, members in split.items()} for split in splits]
    return [
        {side: [case for case in patients if patients[case] in members] for side, members in split.items()}
        for split in sides
    ]


def users_splits(sources: Sequence[Path], masks: Collection[Path]) -> Splits | None:
    """From a splits_final.json between a source and its masks, or beside their labelsTr."""
    roots = {form for source in sources for form in (source.absolute(), source.resolve())}
    above = {folder for mask in masks for folder in mask.absolute().parents}
    folders = {folder for folder in above if any(map(Path(as_packed(folder)).is_relative_to, roots))}
    folders |= {folder_of(mask).parent for mask in masks if kind_of_folder(mask) == "labelstr"}
    files = sorted(f for folder in folders if (f := folder / SPLITS).is_file())
    if not files:
        return None
    splits = read_json(files[0])
    if other := next((file for file in files[1:] if read_json(file) != splits), None):
        raise UserError(f"both {files[0]} and {other} could be the dataset's split. Remove one.")
    try:
        return [{side: [str(case) for case in fold[side]] for side in ("train", "val")} for fold in splits]
    except (TypeError, KeyError) as error:
        raise UserError(f'{files[0]} is not a list of folds, each with "train" and "val".') from error


def cases_in(splits: Splits) -> set[str]:
    return {case for fold in splits for side in fold.values() for case in side}


def fit_supplied_splits(splits: Splits, patients: Mapping[str, str], source_cases: Collection[str]) -> Splits:
    """Restricts `splits` to the training cases in `patients`. Refuses leaks and cases that no fold uses."""
    matches = match_case_names(cases_in(splits), source_cases)
    fitted = [
        {
            side: list(dict.fromkeys(matches[name] for name in names if matches.get(name) in patients))
            for side, names in fold.items()
        }
        for fold in splits
    ]
    if not fitted or not all(names for fold in fitted for names in fold.values()):
        raise UserError(
            f"a fold in the source's {SPLITS} names none of the cases. Correct or remove that file."
        )

    problems = []
    if unused := sorted(set(patients) - cases_in(fitted)):
        problems.append(f"no fold uses {', '.join(unused)}.")
    for index, (supplied_fold, fold) in enumerate(zip(splits, fitted, strict=True)):
        unknown = sorted(cases_in([supplied_fold]) - set(matches))
        if unknown and (omitted := sorted(set(patients) - cases_in([fold]))):
            problems.append(f"fold {index} names the unknown case {unknown[0]!r} and omits {omitted[0]}.")
        problems += [
            f"fold {index} validates {case} and trains on {trained_case}, of the same patient."
            for case, trained_case in find_patient_overlaps(fold["train"], fold["val"], patients).items()
        ]
    refuse_if_any(
        problems, f"the source's {SPLITS} is unusable. Correct it, or remove it for a split by patient."
    )
    return fitted


def find_patient_overlaps(
    training_cases: Iterable[str], held_out_cases: Iterable[str], patients: Mapping[str, str]
) -> dict[str, str]:
    """Maps each of `held_out_cases` whose patient is trained on to a training case of that patient."""
    trained = {patients[case]: case for case in training_cases}
    return {case: trained[patients[case]] for case in held_out_cases if patients[case] in trained}
