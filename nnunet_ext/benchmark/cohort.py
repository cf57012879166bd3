"""A set of cases with masks, known by their content: a dataset's training cases, or a test set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_ext.benchmark.jobs import key_of, stamp
from nnunet_ext.brats.cases import Case, open_cases
from nnunet_ext.brats.content_checks import check_scan_content
from nnunet_ext.brats.descriptions import stated_schemes
from nnunet_ext.brats.names import MASK
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.evaluation.masks import downloaded_schemes, open_masks
from nnunet_ext.files import digest_of, read_json, write_json
from nnunet_ext.parallel import map_cases

Digests = dict[str, list[str]]  # by case, one for each sequence
_MASKS_OF = {"imagesTr": "labelsTr", "imagesTs": "labelsTs"}


@dataclass(frozen=True)
class Cohort:
    source: Path
    reference: Path
    digests: Digests
    contents: dict[str, str]  # by case, a key that changes with its scans or its mask


def read_cohort(
    source: Path, roles: Sequence[str], scheme: str | None, cache: Path, *, content_check: bool = False
) -> Cohort:
    """Refuses now whatever could not be predicted or scored after the training.

    Reading a large dataset takes minutes, so `cache` keeps the digests of files that have not changed.
    """
    if (source / "imagesTr").is_dir():
        source = source / "imagesTr"
    reference = source.parent / _MASKS_OF.get(source.name, source.name)
    known = read_json(cache) if cache.exists() else {}
    with open_cases([source], roles) as (cases, _), open_masks(reference) as masks:

        def read(case: Case) -> tuple[str, list[str], str]:
            files = "\n".join(f"{path} {stamp(path)}" for path in map(case.file, roles))
            if case.name.casefold() not in masks:
                raise UserError(f"no mask in {reference}.")
            if not (digests := known.get(files)):
                scans = read_scans(case, roles)
                if content_check:
                    check_scan_content(scans)
                digests = [scan.digest.hex() for scan in scans.values()]
            return files, digests, key_of(digests, digest_of(masks[case.name.casefold()].file(MASK)))

        found, problems = map_cases(read, cases, "Reading scans")
        refuse_if_any(problems, f"these cases of {source} cannot be used.")
        files = {case.name: case.file(MASK) for case in masks.values()}
        stated = stated_schemes(files, SCHEMES.get(scheme or ""), "--scheme")
        downloaded_schemes([case for case in masks.values() if case.name not in stated])
    write_json(cache, {files: digests for files, digests, _ in found})
    _, digests, contents = (
        dict(zip(map(str, cases), column, strict=True)) for column in zip(*found, strict=True)
    )
    return Cohort(source, reference, digests, contents)
