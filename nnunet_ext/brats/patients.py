"""Groups cases by patient, from their names, a user's table and links such as shared scans."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from nnunet_ext.brats.csv_files import read_records, write_csv
from nnunet_ext.brats.descriptions import description_of
from nnunet_ext.brats.editions import get_edition_patient_id, patient_of
from nnunet_ext.brats.names import COHORT_NUMBER, MAX_VISITS, PATIENT_ID, match_case_names
from nnunet_ext.errors import UserError
from nnunet_ext.files import read_json

PATIENT_TABLE = "patients.csv"
_STEM_NUMBER = re.compile(r"\d++(?=[a-z]*\d{0,2}(?:[-_. ]|$))", re.I)  # skips the digits inside a hash
_MIN_COHORT_SIZE = 5
_MAX_LISTED_PATIENTS = 10


def group_patients(
    cases: Collection[str], stated: Mapping[str, str] | None = None, links: Iterable[Collection[str]] = ()
) -> dict[str, str]:
    """Returns each case's patient ID. `stated` overrides the names, and each of `links` is one patient."""
    stated = stated or {}
    inferred = _infer_patient_ids(cases)
    patient_ids = {case: stated.get(case) or inferred[case] for case in cases}
    by_name = defaultdict(list)
    for case in cases:
        by_name[inferred[case].casefold()].append(case)
    # A case that `stated` omits stays with the cases that are named like it.
    name_links = [members for members in by_name.values() if not all(map(stated.get, members))]

    spellings = {patient_id.casefold(): patient_id for patient_id in sorted(patient_ids.values())}
    parents: dict[str, str] = {}

    def find_root(case: str) -> str:
        key = patient_ids[case].casefold()
        while key in parents:
            key = parents[key]
        return key

    for link in (*name_links, *links):
        roots = sorted(set(map(find_root, link)))
        parents |= dict.fromkeys(roots[1:], roots[0])
    return {case: spellings[find_root(case)] for case in cases}


def _infer_patient_ids(cases: Collection[str]) -> dict[str, str]:
    """Cuts each name after its first number that does not number a cohort."""
    names = {case: patient_of(case) for case in cases}
    names_by_stem, stems_by_prefix = defaultdict(set), defaultdict(set)
    for name in map(str.lower, names.values()):
        for number in _STEM_NUMBER.finditer(name):
            names_by_stem[name[: number.end()]].add(name)
            stems_by_prefix[name[: number.start()]].add(name[: number.end()])

    def find_stem(name: str) -> str:
        for number in _STEM_NUMBER.finditer(name):
            stem, name_count = name[: number.end()], len(names_by_stem[name[: number.end()].lower()])
            is_constant = len(stems_by_prefix[name[: number.start()].lower()]) == 1
            is_cohort = (
                name_count > MAX_VISITS
                or (is_constant and name_count >= _MIN_COHORT_SIZE)
                or COHORT_NUMBER.search(stem)
                or PATIENT_ID.search(name, number.end() + 1)
            )
            if PATIENT_ID.fullmatch(stem) or not is_cohort:
                return stem
        return name

    return {case: get_edition_patient_id(case) or find_stem(name) for case, name in names.items()}


def describe_patients(patient_ids: Mapping[str, str]) -> list[str]:
    """One line for each of the first patients that have several cases."""
    cases_by_patient = defaultdict(list)
    for case, patient_id in sorted(patient_ids.items()):
        cases_by_patient[patient_id].append(case)
    lines = [
        f"Kept together as patient {patient_id}: {', '.join(cases)}"
        for patient_id, cases in cases_by_patient.items()
        if len(cases) > 1
    ]
    if (omitted_count := len(lines) - _MAX_LISTED_PATIENTS) > 0:
        lines[_MAX_LISTED_PATIENTS:] = [f"{omitted_count} more patients have several cases."]
    return [*lines, "To group the cases otherwise, give --patients."] if lines else []


def read_stated_patients(
    table_path: Path | None, cases: Collection[str], mask_paths: Iterable[Path] = ()
) -> dict[str, str]:
    """Patient IDs from `table_path`, and else from the imported datasets that hold `mask_paths`."""
    stated: dict[str, str] = {}
    for description in sorted(filter(None, set(map(description_of, mask_paths)))):
        stored_table = description.with_name(PATIENT_TABLE)
        if stored_table.is_file() and "nnunet_ext" in read_json(description):
            stated |= _read_patient_table(stored_table, cases)[0]
    if table_path:
        patient_ids, unknown_names = _read_patient_table(table_path, cases)
        if unknown_names and (unlisted := sorted(set(cases) - set(patient_ids))):
            raise UserError(
                f"{table_path} lists the unknown case {unknown_names[0]!r} and omits {unlisted[0]!r}. "
                "Correct the name, or list every case."
            )
        stated |= patient_ids
    return stated


def _read_patient_table(path: Path, cases: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the patient ID of each listed case, and the listed names that are not in `cases`."""
    records = list(read_records(path, ("case", "patient")))
    matches = match_case_names([row["case"] for _, row in records], cases)
    patient_ids: dict[str, str] = {}
    for line_number, row in records:
        case = matches.get(row["case"])
        if case and (not row["patient"] or patient_ids.setdefault(case, row["patient"]) != row["patient"]):
            raise UserError(f"{path}, line {line_number}: case {case} needs exactly one patient.")
    return patient_ids, [row["case"] for _, row in records if row["case"] not in matches]


def write_patient_table(path: Path, patient_ids: Mapping[str, str]) -> None:
    write_csv(path, [("case", "patient"), *patient_ids.items()])
