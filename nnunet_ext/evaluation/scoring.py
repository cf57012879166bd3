"""All scores of one pair of masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from nnunet_ext.brats.schemes import Scheme
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.lesions import TRACKS, score_lesions
from nnunet_ext.evaluation.overlap import bounding_box, dice, share_found
from nnunet_ext.evaluation.surface import Definition, Surfaces


@dataclass(frozen=True, kw_only=True)
class Definitions:
    """The choices that scores depend on. Every table records them."""

    hd95_definition: Definition = "brats"
    nsd_tolerance_mm: float = 1.0
    track: str = "gli"

    def __post_init__(self) -> None:
        for name, valid in (("hd95_definition", get_args(Definition)), ("track", TRACKS)):
            if getattr(self, name) not in valid:
                raise UserError(f"{name} is {getattr(self, name)!r}, and must be one of {', '.join(valid)}.")
        if not 0 < self.nsd_tolerance_mm < math.inf:
            raise UserError(f"the surface tolerance is {self.nsd_tolerance_mm} mm, and must be above 0.")


@dataclass(frozen=True)
class Scores:
    dice: float
    hd95: float
    nsd: float
    sensitivity: float
    precision: float
    reference_ml: float
    prediction_ml: float
    lesion_dice: float
    lesion_hd95: float
    lesions_found: int
    lesions_missed: int
    false_lesions: int


def score_region(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    definitions: Definitions | None = None,
) -> Scores:
    """Of two boolean masks (X, Y, Z) on one grid, whose voxels measure `spacing` mm."""
    definitions = definitions or Definitions()
    _check_shapes(reference, prediction)
    surfaces = Surfaces(np.asarray(reference, bool), np.asarray(prediction, bool), tuple(map(float, spacing)))
    reference, prediction = surfaces.masks  # cropped
    millilitres = math.prod(surfaces.spacing) / 1000
    return Scores(
        dice(reference, prediction),
        surfaces.hd95(definitions.hd95_definition),
        surfaces.surface_dice(definitions.nsd_tolerance_mm),
        share_found(reference, prediction),
        share_found(prediction, reference),
        int(np.count_nonzero(reference)) * millilitres,
        int(np.count_nonzero(prediction)) * millilitres,
        *score_lesions(
            reference, prediction, surfaces.spacing, TRACKS[definitions.track], definitions.hd95_definition
        ),
    )


def score_masks(
    reference: np.ndarray,
    prediction: np.ndarray,
    spacing: Sequence[float],
    schemes: tuple[Scheme, Scheme],
    definitions: Definitions | None = None,
) -> dict[str, Scores]:
    """The scores of each region that both schemes define, from two label maps and the scheme of each."""
    return {
        region: score_region(*pair, spacing, definitions)
        for region, pair in split_regions(reference, prediction, schemes).items()
    }


def split_regions(
    reference: np.ndarray, prediction: np.ndarray, schemes: tuple[Scheme, Scheme]
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each region's pair of boolean masks, cropped to the tumours, without the voxels that are ignored."""
    _check_shapes(reference, prediction)
    box = bounding_box(reference, prediction)
    masks = [np.ascontiguousarray(mask[box]) for mask in (reference, prediction)]
    if ignore_value := schemes[0].ignore_value:
        is_annotated = masks[0] != ignore_value
        masks = [mask * is_annotated for mask in masks]
    regions = [region for region in schemes[0].regions if region in schemes[1].regions]
    sides = []
    for mask, scheme in zip(masks, schemes, strict=True):
        known = {value: mask == value for value in scheme.tissues}
        if sum(map(np.count_nonzero, known.values())) != np.count_nonzero(mask):
            replace(scheme, ignore_value=None).check(np.unique(mask).tolist())
        sides.append([np.logical_or.reduce([known[value] for value in scheme.region(r)]) for r in regions])
    return dict(zip(regions, zip(*sides, strict=True), strict=True))


def _check_shapes(reference: np.ndarray, prediction: np.ndarray) -> None:
    if reference.ndim != 3 or reference.shape != prediction.shape:
        raise UserError(f"masks must share three axes, but have {reference.shape} and {prediction.shape}.")
