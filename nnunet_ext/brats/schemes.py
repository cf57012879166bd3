"""What the values in a mask mean."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from nnunet_ext.errors import UserError
from nnunet_ext.files import Json


class Tissue(StrEnum):
    """The values are the names that we write into a dataset.json."""

    NECROSIS = "necrosis"  # with the non-enhancing core, which no edition labels apart from it
    OEDEMA = "oedema"
    ENHANCING = "enhancing tumor"
    CYST = "cyst"
    CAVITY = "resection cavity"
    TUMOR = "whole tumor"  # in a binary mask, which does not tell the tissues apart


REGIONS = {
    "WT": {Tissue.TUMOR, Tissue.OEDEMA, Tissue.NECROSIS, Tissue.CYST, Tissue.ENHANCING},
    "TC": {Tissue.NECROSIS, Tissue.CYST, Tissue.ENHANCING},
    "ET": {Tissue.ENHANCING},
}


@dataclass(frozen=True)
class Scheme:
    name: str
    tissues: Mapping[int, Tissue]
    ignore_value: int | None = None  # marks voxels that were not annotated

    @property
    def regions(self) -> list[str]:
        """The regions that such masks define."""
        return ["WT"] if Tissue.TUMOR in self.tissues.values() else list(REGIONS)

    def region(self, region: str) -> list[int]:
        """The values that make up WT, TC or ET."""
        return sorted(value for value, tissue in self.tissues.items() if tissue in REGIONS[region])

    def value(self, tissue: Tissue) -> int:
        for value, candidate in self.tissues.items():
            if candidate == tissue:
                return value
        raise UserError(f"the scheme {self.name} has no value for {tissue}.")

    @property
    def fits_regions(self) -> bool:
        """Whether WT, TC and ET together say all that the values do."""
        return len(self.tissues) == len(REGIONS)

    @property
    def stored_as(self) -> "Scheme":
        """The scheme in which `import` stores such masks."""
        for name in ("brats2023", "brats2024", "brats2024-ped", WHOLE_TUMOR.name):
            if set(self.tissues.values()) <= set(MASK_SCHEMES[name].tissues.values()):
                return MASK_SCHEMES[name]
        raise UserError(f"no scheme has all of {', '.join(self.tissues.values())}.")

    def check(self, values: Iterable[int], holder: object = "a mask", advice: str = "") -> None:
        if unknown := sorted(set(values) - {0, *self.tissues} - {self.ignore_value or 0}):
            known = sorted(self.tissues)
            raise UserError(
                f"{holder} holds the labels {unknown}, but {self.name} has only {known}. {advice}"
            )

    def translate(self, mask: np.ndarray, target: "Scheme") -> np.ndarray:
        table = np.zeros(max(*self.tissues, self.ignore_value or 0) + 1, np.uint8)
        if self.ignore_value and target.ignore_value:
            table[self.ignore_value] = target.ignore_value
        for value, tissue in self.tissues.items():
            table[value] = target.value(tissue)
        return table[mask]

    def describe(self, *, label_based: bool) -> Json:
        """The entries of a dataset.json for masks with these values."""
        ignored = {"ignore": self.ignore_value} if self.ignore_value else {}
        if label_based:
            return {
                "labels": {"background": 0} | {str(t): v for v, t in sorted(self.tissues.items())} | ignored
            }
        names = {"whole tumor": "WT", "tumor core": "TC", "enhancing tumor": "ET"}
        return {
            "labels": {"background": 0}
            | {name: self.region(region) for name, region in names.items()}
            | ignored,
            "regions_class_order": [
                self.value(t) for t in (Tissue.OEDEMA, Tissue.NECROSIS, Tissue.ENHANCING)
            ],
        }


SCHEMES = {
    name: Scheme(name, tissues)
    for name, tissues in {
        "brats2021": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 4: Tissue.ENHANCING},
        "brats2023": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 3: Tissue.ENHANCING},
        "brats2024": {1: Tissue.NECROSIS, 2: Tissue.OEDEMA, 3: Tissue.ENHANCING, 4: Tissue.CAVITY},
        "brats2024-ped": {1: Tissue.ENHANCING, 2: Tissue.NECROSIS, 3: Tissue.CYST, 4: Tissue.OEDEMA},
        "msd": {1: Tissue.OEDEMA, 2: Tissue.NECROSIS, 3: Tissue.ENHANCING},
    }.items()
}
WHOLE_TUMOR = Scheme("whole-tumor", {1: Tissue.TUMOR})
MASK_SCHEMES = SCHEMES | {WHOLE_TUMOR.name: WHOLE_TUMOR}  # what `import` and `evaluate` read
ANY_LABEL = Scheme("BraTS", SCHEMES["brats2024"].tissues)  # for its values alone: no edition has others

_NEGATION = r"\b(?:non|not|no|un|without|excluding|except|minus|lacking|absent|hypo) ?"
# "enhancing tumor without necrosis" names the tissue that it is not.
_EXCLUDED_TISSUE = re.compile(rf"{_NEGATION}(?:necro|o?edema|cyst|cavity)\w*")
# The first match wins, so "non-enhancing tumor core" is necrosis before it can be ET or the core region.
_LABEL_NAMES = (
    (r"o?edema|flair|^(ed|snfh)$", Tissue.OEDEMA),
    (rf"necro|{_NEGATION}.*enhanc|enhanc\w* (absent|free|negative)", Tissue.NECROSIS),
    (r"^(ncr|net|netc|ncr net|ncet|non ?c?et?)$", Tissue.NECROSIS),
    (r"enhanc|^et$", Tissue.ENHANCING),
    (r"cyst|^cc$", Tissue.CYST),
    (r"cavity|^rc$", Tissue.CAVITY),
    # A region stands for the tissue that it adds to the regions inside it.
    (r"core|^tc$", Tissue.NECROSIS),
    (r"whole|^wt$", Tissue.OEDEMA),
)


def label_values(dataset: Json) -> dict[str, frozenset[int]]:
    """The values of each foreground class or region of a dataset.json, in its order."""
    labels = dataset.get("labels", {})
    if all(map(str.isdigit, labels)) and all(isinstance(name, str) for name in labels.values()):
        labels = {name: value for value, name in labels.items() if value != "0"}  # the Decathlon's way round
    return {
        name: frozenset(map(int, np.atleast_1d(values)))
        for name, values in labels.items()
        if name not in ("background", "ignore")
    }


def scheme_of_dataset(dataset: Json) -> Scheme:
    """Reads the stored values' meaning from the `labels` of a dataset.json, region-based or label-based."""
    labels = label_values(dataset)
    tissues: dict[int, Tissue] = {}
    for name, values in sorted(labels.items(), key=lambda label: len(label[1])):
        words = _EXCLUDED_TISSUE.sub("", " ".join(re.findall("[a-z]+", name.lower()))).strip()
        tissue = next((tissue for pattern, tissue in _LABEL_NAMES if re.search(pattern, words)), None)
        if tissue is None:
            raise UserError(f"the label name {name!r} is not that of a BraTS tissue or region.")
        if tissue == Tissue.ENHANCING and tissue in tissues.values():
            raise UserError(f"more than one of the labels {list(labels)} reads as the enhancing tumour.")
        tissues = dict.fromkeys(values, tissue) | tissues
    if Tissue.ENHANCING not in tissues.values():
        raise UserError(f"none of the labels {list(labels)} is the enhancing tumour.")
    return scheme_of_tissues(tissues, "dataset.json")


def read_mask_scheme(dataset: Json) -> Scheme:
    """As `scheme_of_dataset`, with the ignore label, and also for a dataset of whole tumours."""
    labels = label_values(dataset)
    is_binary = list(labels.values()) == [{1}] and re.fullmatch(r"(whole.?)?tumou?r|wt", min(labels), re.I)
    scheme = WHOLE_TUMOR if is_binary else scheme_of_dataset(dataset)
    ignore_value = dataset["labels"].get("ignore")
    return scheme if ignore_value is None else replace(scheme, ignore_value=int(ignore_value))


def scheme_of_tissues(tissues: Mapping[int, Tissue], name: str) -> Scheme:
    """The known scheme with these values, or else a new one of this name."""
    known = (scheme for scheme in SCHEMES.values() if scheme.tissues == tissues)
    return next(known, Scheme(name, dict(sorted(tissues.items()))))
