"""What case names tell: the edition, and so the label scheme, the track and the patient."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from nnunet_ext.brats.names import VISIT, replace_numbers
from nnunet_ext.brats.schemes import MASK_SCHEMES, WHOLE_TUMOR, Scheme, Tissue

# A family of case names, and the schemes that its editions have used.
_FAMILIES = {
    r"(brats_?(?:20)?(?:17|18|19|20|21))_\w+": ["brats2021"],
    r"(upenn-gbm|ucsf-pdgm)-.+": ["brats2021"],
    r"(tcga)-\w\w-\w{4}.*": ["brats2021"],
    r"(egd)-\d+": [WHOLE_TUMOR.name],
    r"(brats-(?:gli|ssa|men|met))-\d+-(0)\d\d": ["brats2023"],
    r"(brats-goat)-\d+": ["brats2023"],
    r"(brats-gli)-\d+-(1)\d\d": ["brats2024"],
    r"(brats-ped)-\d+-\d+": ["brats2024-ped", "brats2023"],
    r"(brats)_\d+": ["msd"],
}
# Two editions that share their names differ in the value 4. Its absence counts only in this many masks.
_MASKS_TO_RULE_OUT = 30
# The start of a case name that identifies the patient in a known edition.
_EDITION_PATIENT = re.compile(
    r"brats-[a-z-]+-\d+|brats_?(?:20)?(?:17|18|19)_[a-z\d]+_[a-z\d]+|brats_?(?:20)?2[01]_(?:[a-z]+_)?\d+"
    r"|(?:upenn-gbm|ucsf-pdgm|rhuh|egd)-\d+|tcga-\w\w-\w{4}|.+-\d{5}(?=-\d{3}$)",
    re.I,
)
_VISIT_TOKEN = re.compile(rf"[-_. ](?:{VISIT}|(?:tp|fu|v)\d\d?)(?![a-z\d])|^(?:{VISIT})[-_. ]", re.I)
TRACK_NAMES = ("gli", "ssa", "ped", "men", "met")


def infer_schemes(values: Mapping[str, Collection[int]]) -> tuple[dict[str, Scheme], list[str]]:
    """From the values in each case's mask: the scheme of each case, and a line for each unsettled family.

    Values alone never settle a scheme, and nor do names, since tools relabel masks and keep the names.
    """
    families: dict[tuple[tuple[str, ...], tuple[str, ...]], list[str]] = defaultdict(list)
    for case in values:
        families[get_family(case)].append(case)

    schemes: dict[str, Scheme] = {}
    unsettled = []
    for (_, candidates), cases in families.items():
        found = {value for case in cases for value in values[case]} - {0}
        fitting = [MASK_SCHEMES[name] for name in candidates if found <= set(MASK_SCHEMES[name].tissues)]
        if len(fitting) > 1 and len(cases) >= _MASKS_TO_RULE_OUT:
            fitting = [scheme for scheme in fitting if found == set(scheme.tissues)]
        if len(fitting) == 1 and {Tissue.ENHANCING, Tissue.TUMOR} & {fitting[0].tissues[v] for v in found}:
            schemes |= dict.fromkeys(cases, fitting[0])
            continue
        known = {value for name in candidates for value in MASK_SCHEMES[name].tissues} | {0}
        odd = [case for case in cases if set(values[case]) - known] or cases
        shown = odd if len(odd) <= len(cases) / 2 else odd[:3]  # a few bad cases, or a whole other scheme
        more = f" and {len(odd) - len(shown)} more" if len(odd) > len(shown) else ""
        unsettled.append(
            f"{', '.join(shown)}{more}: such names with the labels {sorted(found)} do not settle "
            "what the labels mean."
        )
    return schemes, unsettled


def get_family(case: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    for pattern, candidates in _FAMILIES.items():
        if match := re.fullmatch(pattern, case.lower()):
            return match.groups(), tuple(candidates)
    return (), ()


def are_named_alike(first: str, second: str) -> bool:
    """Whether both look like the names of cases: of a known edition, or differing only in their numbers."""
    shapes = {replace_numbers(name) for name in (first, second)}
    return len(shapes) == 1 or all(get_family(name)[1] for name in (first, second))


def get_edition_patient_id(case: str) -> str | None:
    """BraTS-GLI-00008-001 gives BraTS-GLI-00008. None if the name is of no known edition."""
    match = _EDITION_PATIENT.match(case)
    return match[0] if match else None


def patient_of(case: str) -> str:
    """The name without its visit. `patients.group_patients` also compares the names with each other."""
    bids_subject = re.match(r"sub-[a-z\d]+(?=_[a-z]+-)", case, re.I)
    return get_edition_patient_id(case) or (bids_subject[0] if bids_subject else _VISIT_TOKEN.sub("", case))


def track_of(case: str) -> str:
    """The 2023 track in the name. Earlier editions, which name none, are of gliomas."""
    return next((track for track in TRACK_NAMES if case.lower().startswith(f"brats-{track}-")), "gli")
