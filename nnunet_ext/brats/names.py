"""What a file's name says: its case, and its role in that case."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from nnunet_ext.brats.sequences import GAP, SPELLINGS, T1, T1CE

MASK = "mask"
ENDING = ".nii.gz"  # of the files that we write
NIFTI = re.compile(r"\.nii(\.gz)?$", re.I)
IMAGE = re.compile(r"\.(nii(\.gz)?|nrrd|mha)$", re.I)
UNSUPPORTED_IMAGE = re.compile(r"\.(mhd|nhdr|mg[hz]|mnc|img(\.gz)?)$", re.I)  # listed, so none goes unnoticed
ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz|zst))?)$", re.I)
# UPENN-GBM and TCGA have such a mask for every case, and a corrected one for some.
AUTOMATIC = re.compile(r"automated_approx_|glistrboost$", re.I)
CORRECTED = rf"{GAP}(?:manually{GAP})?corrected"
VISIT = (
    rf"(?:time(?:{GAP}point)?|visit|session|month|day){GAP}\d+|week{GAP}\d+(?:-\d(?!\d))?|ses-[a-z\d]+"
    rf"|baseline|follow{GAP}up(?:{GAP}\d+)?|(?:pre|post|intra)(?:{GAP}(?:op(?:erative)?|treatment|rt))?"
    r"|recurrence|(?:19|20)\d\d[-_.][01]\d[-_.][0-3]\d|[0-3]\d[-.][0-3]\d[-.](?:19|20)\d\d"
)
MAX_VISITS = 24  # more cases than this under one number are a cohort
PATIENT_ID = re.compile(rf"(?<![a-z])(?:p|pt|pat|patient|sub|subj|subject|case){GAP}\d+", re.I)
COHORT_NUMBER = re.compile(
    rf"(?<![a-z])(?:site|cent(?:er|re)|hospital|scanner|batch|part|cohort|group|data(?:set)?|task|fold|grade"
    rf"|brats){GAP}\d+$",
    re.I,
)
BIDS_NAME = re.compile(r"sub-[a-z\d]+(?:_[a-z]+-[a-z\d]+)*", re.I)
_BIDS_TUMOR = r"_(?:desc|label|seg)-[a-z\d]*(?:tumou?r|lesion|glioma)[a-z\d]*"
_ROLES = SPELLINGS | {
    MASK: rf"(?:(?:tumou?r{GAP}|automated_approx_|d)?seg(?:m|mentation)?|tumou?r{GAP}mask"
    rf"|labels?|gt|(?:ground{GAP})?truth|glistrboost)(?:{CORRECTED})?"
}
_MASK_FOLDER = re.compile(r"labelst[rs]|(seg|segmentation|label|mask)s?", re.I)


def is_hidden(name: str) -> bool:
    """What macOS, Windows, a NAS and our own unfinished writes leave among the data."""
    return name.startswith((".", "__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"))


def _bare(name: str) -> str:
    """In composed form, since macOS stores an accent apart from its letter and Linux does not.

    A byte that is not UTF-8 becomes %XX, since JSON and CSV files cannot hold it.
    """
    name = re.sub("[\udc80-\udcff]", lambda byte: f"%{os.fsencode(byte[0])[0]:02X}", name)
    return unicodedata.normalize("NFC", ARCHIVE.sub("", IMAGE.sub("", UNSUPPORTED_IMAGE.sub("", name))))


def replace_numbers(name: str) -> str:
    """The key that is equal for names that differ only in their numbers and letter case."""
    return re.sub(r"\d+", "0", name.casefold())


def list_name_prefixes(name: str) -> list[str]:
    """The case-folded prefixes of `name` that end at a separator or at its end, shortest first."""
    key = name.casefold()
    return [key[: gap.start()] for gap in re.finditer(r"[-_. ]|$", key)]


def match_case_names(names: Iterable[str], cases: Collection[str]) -> dict[str, str]:
    """Maps each of `names`, as typed or saved by a spreadsheet, to its case. Omits unknown names."""
    by_key, by_number = {case.strip().casefold(): case for case in cases}, defaultdict(list)
    for case in filter(str.isdecimal, cases):
        by_number[int(case)].append(case)
    matches = {}
    for name in names:
        key = _bare(name.strip().rpartition("/")[2]).casefold()
        if name in cases or key in by_key:
            matches[name] = name if name in cases else by_key[key]
        elif key.isdecimal() and len(by_number[int(key)]) == 1:  # a spreadsheet saves 001 as 1
            matches[name] = by_number[int(key)][0]
    return matches


def _split_bids(stem: str) -> tuple[str, str] | None:
    """In BIDS, an entity anywhere in the name marks the contrast agent or the tumour mask."""
    entities, _, suffix = stem.rpartition("_")
    if BIDS_NAME.fullmatch(entities):
        for suffixes, entity, role in (
            (SPELLINGS[T1], r"_ce-(?!no(?:ne)?(?:_|$))[a-z\d]+", T1CE),
            ("d?seg|mask|roi", _BIDS_TUMOR, MASK),
        ):
            name, entity_count = re.subn(entity, "", entities, flags=re.I)
            if entity_count and re.fullmatch(suffixes, suffix, re.I):
                return name, role
    return None


def _split(stem: str) -> tuple[str, str] | None:
    if parsed := _split_bids(stem):
        return parsed
    matches = [
        (match.start(), role)
        for role, pattern in _ROLES.items()
        if (match := re.search(rf"(?:^|[-_. ]+)(?:{pattern})$", stem, re.I))
    ]
    if not matches:
        return None
    start, role = min(matches)
    return stem[:start], role


def _named(path: Path) -> Path:
    """Some mirrors unpack `X-t1c.nii.gz` to a folder `X-t1c.nii`, with a file of any name inside."""
    stands_in = NIFTI.search(path.parent.name) and (
        _split(_bare(path.parent.name)) or not _split(_bare(path.name))
    )
    return path.parent if stands_in else path


def stem_of(path: Path) -> str:
    return _bare(_named(path).name)


def folder_of(path: Path) -> Path:
    return _named(path).absolute().parent


def kind_of_folder(path: Path) -> str:
    """The name of the file's folder in lower case, such as "imagestr"."""
    return _bare(folder_of(path).name).lower()


def name_and_role(path: Path) -> tuple[str, str] | None:
    """`X_t1ce.nii.gz` and `X/t1ce.nii.gz` give ("X", "T1ce"); a name without a role gives None."""
    parsed = _split(stem_of(path))
    if not parsed or (parsed[1] != MASK and kind_of_folder(path) in ("labelstr", "labelsts")):
        return None  # nnU-Net's labelsTr/patient_t2.nii.gz is the mask of a second visit
    return parsed[0] or _case_of_folder(folder_of(path)), parsed[1]


def _role_of_folder(name: str) -> str | None:
    if _MASK_FOLDER.fullmatch(name):
        return MASK
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name, re.I)), None)


def _case_of_folder(folder: Path) -> str:
    """`X/anat` gives "X". `X/week-4` gives "X_week-4" and `P1/a` gives "P1_a": such names recur."""
    folder = folder.resolve() if folder.name == ".." else folder
    name = _bare(folder.name)
    if name.lower() in ("anat", "images", "nifti", "nii") or _role_of_folder(name):
        return _case_of_folder(folder.parent)
    is_visit = re.fullmatch(VISIT, name, re.I) or _is_visit_of_patient(name, _bare(folder.parent.name))
    return f"{_case_of_folder(folder.parent)}_{name}" if is_visit else name


def _is_visit_of_patient(name: str, parent_name: str) -> bool:
    is_numbered_id = re.fullmatch(r"[a-z]+-\d{3,}", parent_name, re.I) and not COHORT_NUMBER.search(
        parent_name
    )
    names_patient = PATIENT_ID.search(name) or parent_name.casefold() in name.casefold()
    return bool((is_numbered_id or PATIENT_ID.fullmatch(parent_name)) and not names_patient)


def name_and_role_by_folder(path: Path) -> tuple[str, str] | None:
    """For layouts such as `flair/X.nii.gz`, `masks/X_mask.nii.gz` and nnU-Net's `labelsTr/X.nii.gz`."""
    role = _role_of_folder(kind_of_folder(path))
    return (re.sub(r"[-_. ]mask$", "", stem_of(path), flags=re.I), role) if role else None
