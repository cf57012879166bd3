"""Checks that a mask's content fits a tumour and the scheme that it is read with."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from nnunet_ext.brats.editions import get_family
from nnunet_ext.brats.schemes import WHOLE_TUMOR, Scheme, Tissue
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.overlap import bounding_box

MAX_BRAIN_FRACTION = 0.4  # the largest of 50 real tumours covers 0.18
MAX_TUMOR_ML = 800
_MIN_SUSPECT_IMAGE_FRACTION = 0.05  # a BraTS brain covers about 0.16 of its image
_MIN_FACE_COUNT = 100
_EXPOSURE_MARGIN = 0.25
_MIN_MASKS_AGAINST_STATED_SCHEME = 3


def check_tumor_extent(mask: Volume, scheme: Scheme | None, read_scan: Callable[[], Volume] | None) -> None:
    """Refuses a brain mask or a tissue map. `read_scan` is called only for a large mask."""
    voxel_count = int(np.count_nonzero(mask.voxels))
    if scheme and scheme.ignore_value:
        voxel_count -= int(np.count_nonzero(mask.voxels == scheme.ignore_value))
    image_fraction, volume_ml = voxel_count / mask.voxels.size, voxel_count * math.prod(mask.spacing) / 1000
    if image_fraction < _MIN_SUSPECT_IMAGE_FRACTION:
        return
    brain_fraction = voxel_count / (np.count_nonzero(read_scan().voxels) or 1) if read_scan else 0
    if brain_fraction > MAX_BRAIN_FRACTION:
        extent = f"{min(brain_fraction, 1):.0%} of the brain"
    elif volume_ml > MAX_TUMOR_ML and image_fraction > 2 * _MIN_SUSPECT_IMAGE_FRACTION:
        extent = f"{volume_ml:.0f} ml"
    else:
        return
    raise UserError(f"{mask.path} covers {extent}: it is a brain mask or a tissue map, not a tumour mask.")


def measure_exposure(mask: np.ndarray) -> dict[int, float]:
    """For each label with enough boundary faces, the fraction of them that touch the background."""
    cropped = np.pad(mask[bounding_box(mask)], 1)
    face_counts, exposed_counts = np.zeros((2, 256), np.int64)
    for axis in range(3):
        slices = np.moveaxis(cropped, axis, 0)
        is_boundary = slices[1:] != slices[:-1]
        sides = slices[1:][is_boundary], slices[:-1][is_boundary]
        for labels, neighbors in (sides, sides[::-1]):
            face_counts += np.bincount(labels, minlength=256)
            exposed_counts += np.bincount(labels[neighbors == 0], minlength=256)
    # A speck of one label says nothing about the layout of the tumour.
    min_count = max(_MIN_FACE_COUNT, int(face_counts[1:].max()) // 50)
    labels = np.flatnonzero(face_counts >= min_count)
    return {int(label): float(exposed_counts[label] / face_counts[label]) for label in labels if label}


def find_exchanged_labels(
    exposures: Mapping[str, Mapping[int, float]], schemes: Mapping[str, Scheme], stated_cases: Collection[str]
) -> list[str]:
    """One line for each family of cases in whose masks the necrosis encloses the oedema.

    Most masks of a family decide. A single clear mask suffices only against a scheme inferred from its name.
    """
    families: dict[tuple[object, str, bool], dict[str, tuple[float, float]]] = defaultdict(dict)
    for case, exposure in exposures.items():
        by_tissue = {tissue: exposure.get(value) for value, tissue in schemes[case].tissues.items()}
        necrosis, oedema = by_tissue.get(Tissue.NECROSIS), by_tissue.get(Tissue.OEDEMA)
        if necrosis is not None and oedema is not None:
            families[get_family(case), schemes[case].name, case in stated_cases][case] = necrosis, oedema

    lines = []
    for (_, scheme_name, is_stated), members in families.items():
        exchanged = [case for case, (inner, outer) in members.items() if inner - outer > _EXPOSURE_MARGIN]
        if is_stated and len(members) < _MIN_MASKS_AGAINST_STATED_SCHEME:
            continue
        if len(exchanged) <= len(members) / 2:
            exchanged = [case for case in exchanged if not is_stated and members[case][1] < _EXPOSURE_MARGIN]
        if exchanged:
            more = f" and {len(exchanged) - 3} more" * (len(exchanged) > 3)
            lines.append(
                f"{', '.join(exchanged[:3])}{more}: read as {scheme_name}, the necrosis encloses the oedema. "
                "The values are exchanged, as by nnU-Net's BraTS converter, whose scheme is msd."
            )
    return lines


def find_binary_masks(labels: Mapping[str, Collection[int]], schemes: Mapping[str, Scheme]) -> list[str]:
    """A line if all masks that are read with several tissues hold only the value 1."""
    cases = [case for case in labels if len(schemes[case].tissues) > 1]
    if {value for case in cases for value in labels[case]} - {0} != {1}:
        return []
    return [
        f"{', '.join(cases[:3])}: the masks hold only the value 1, which {schemes[cases[0]].name} reads as "
        f"{schemes[cases[0]].tissues[1]}. The scheme of a binary tumour mask is {WHOLE_TUMOR.name}."
    ]
