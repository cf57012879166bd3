"""What a model's outputs stand for, and how their probabilities become a mask. Maps are (K, X, Y, Z)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from nnunet_ext.brats.editions import infer_schemes
from nnunet_ext.brats.schemes import REGIONS, SCHEMES, Scheme, Tissue, label_values, scheme_of_tissues
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.settings.common import output_values
from nnunet_ext.settings.diffusion import name_outputs

BACKGROUND = "background"
# The tissue that each output paints. A region paints what it adds to the regions inside it.
_TISSUES = {str(t): t for t in Tissue} | {"WT": Tissue.OEDEMA, "TC": Tissue.NECROSIS, "ET": Tissue.ENHANCING}


@dataclass(frozen=True)
class Labels:
    names: tuple[str, ...]  # WT, TC and ET; or the background and tissues; or another dataset's own names
    values: tuple[int, ...]  # that each output paints
    exclusive: bool  # classes, of which the likeliest wins, rather than regions, painted in order
    scheme: Scheme | None  # None unless the outputs are those of BraTS
    description: Json  # the entries of a dataset.json for the masks

    @classmethod
    def of_dataset(cls, dataset: Json, names: Sequence[str] | None = None) -> Self:
        """`names` are the outputs' BraTS names, where a model's settings give them."""
        regions, outputs = output_values(dataset)
        values = tuple(dataset["regions_class_order"] if regions else map(min, outputs))
        description: Json = {key: dataset[key] for key in ("labels", "regions_class_order") if key in dataset}
        try:
            names = tuple(names or name_outputs(dataset))
        except UserError:
            own = {values: name for name, values in label_values(dataset).items()}
            return cls(tuple(own.get(v, BACKGROUND) for v in outputs), values, not regions, None, description)
        tissues = {value: _TISSUES[name] for name, value in zip(names, values, strict=True) if value}
        return cls(names, values, not regions, scheme_of_tissues(tissues, "the model's"), description)

    def in_scheme(self, scheme: Scheme) -> Self:
        if self.scheme is None:
            raise UserError(
                f"the model's labels {list(self.names)} are not those of BraTS, so have no scheme."
            )
        values = tuple(0 if name == BACKGROUND else scheme.value(_TISSUES[name]) for name in self.names)
        description = scheme.describe(label_based=self.exclusive or not scheme.fits_regions)
        return replace(self, values=values, scheme=scheme, description=description)

    def find_edition(self, case: str) -> Self | None:
        """These outputs with the values of the edition that the name `case` shows, if those differ."""
        tissues = set(self.scheme.tissues.values()) if self.scheme else set()
        for scheme in SCHEMES.values():
            if set(scheme.tissues.values()) == tissues:
                edition = infer_schemes({case: set(scheme.tissues)})[0].get(case)
                if edition and scheme.tissues.items() <= edition.tissues.items():
                    labels = self.in_scheme(scheme)
                    return labels if labels.values != self.values else None
        return None

    def get_stock_output_names(self) -> list[str]:
        """`names` in the order that nnU-Net derives from `description`; empty if it would derive others."""
        has_regions, outputs = output_values(self.description)
        if has_regions == self.exclusive or len(outputs) != len(self.names):
            return []
        if has_regions:
            order = self.description["regions_class_order"]
        elif sorted(self.values) != (order := list(range(len(outputs)))):  # nnU-Net writes the argmax
            return []
        return [self.names[self.values.index(value)] for value in order]

    def converted(self, probabilities: np.ndarray, target: "Labels") -> np.ndarray:
        """The probabilities of the outputs of `target`, matched by name."""
        if self.exclusive and not target.exclusive:
            inside = [
                [_TISSUES.get(name) in REGIONS[region] for name in self.names] for region in target.names
            ]
            return np.stack([probabilities[chosen].sum(0) for chosen in inside])
        return probabilities[[self.names.index(name) for name in target.names]]

    def nest(self, probabilities: np.ndarray) -> None:
        """nnU-Net paints an inner region wherever it is found, which puts it into the outer ones too."""
        if self.scheme and not self.exclusive:
            for outer in (1, 0):
                np.maximum(probabilities[outer], probabilities[outer + 1], out=probabilities[outer])

    def paint(self, probabilities: np.ndarray) -> np.ndarray:
        values = np.array(self.values, np.min_scalar_type(max(self.values)))
        if self.exclusive:
            return values[probabilities.argmax(0)]
        mask = np.zeros_like(probabilities[0], values.dtype)
        for value, region in zip(values, probabilities, strict=True):
            mask[region > 0.5] = value
        return mask

    def clear(self, probabilities: np.ndarray, mask: np.ndarray) -> None:
        """Makes the voxels of the boolean `mask` certain background."""
        probabilities[:, mask] = 0
        if self.exclusive:
            probabilities[0, mask] = 1

    def measure_volumes_ml(self, mask: Volume) -> dict[str, float]:
        voxel_ml, values = abs(np.linalg.det(mask.affine)) / 1000, mask.voxels.ravel("K")
        values, regions = values[values != 0], self.regions().items()
        return {name: float(np.count_nonzero(np.isin(values, each)) * voxel_ml) for name, each in regions}

    def entropy(self, probabilities: np.ndarray) -> np.ndarray:
        """In bits: over the classes, or of the region that is least certain."""
        terms = special.entr(probabilities) / math.log(2)
        if self.exclusive:
            return terms.sum(0)
        return (terms + special.entr(1 - probabilities.clip(max=1)) / math.log(2)).max(0)

    def regions(self) -> dict[str, list[int]]:
        """The values of each region whose volume is worth reporting."""
        if self.scheme:
            return {region: self.scheme.region(region) for region in REGIONS}
        return {name: sorted(values) for name, values in label_values(self.description).items()}


def common_labels(members: Sequence[Labels]) -> Labels:
    """The outputs that all members can give, with the values of the first."""
    first = members[0]
    alike = all((set(m.names), m.exclusive) == (set(first.names), first.exclusive) for m in members)
    if alike and (first.exclusive or first.scheme is None):
        return first
    if odd := [member for member in members if member.scheme is None]:
        other = next(member for member in members if member is not odd[0])
        raise UserError(f"the labels {list(odd[0].names)} and {list(other.names)} do not match by name.")
    assert first.scheme is not None
    return Labels(tuple(REGIONS), (), False, first.scheme, {}).in_scheme(first.scheme)
