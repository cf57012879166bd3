"""BraTS 2023's scores, plainly, on whole volumes: the benchmark's baseline and the tests' reference."""

import math

import numpy as np
import surface_distance
from scipy import ndimage

MISSED = 374


def dice(reference: np.ndarray, prediction: np.ndarray) -> float:
    total = reference.sum() + prediction.sum()
    return 2 * (reference & prediction).sum() / total if total else 1


def hd95(reference: np.ndarray, prediction: np.ndarray, spacing: tuple[float, ...]) -> float:
    if not (reference.any() and prediction.any()):
        return MISSED if reference.any() or prediction.any() else 0
    distances = surface_distance.compute_surface_distances(reference, prediction, spacing)
    return surface_distance.compute_robust_hausdorff(distances, 95)


def plain_scores(
    reference: np.ndarray, prediction: np.ndarray, spacing: tuple[float, ...], dilations: int, smallest: float
) -> dict[str, float]:
    cube, eighteen = np.ones((3, 3, 3)), ndimage.generate_binary_structure(3, 2)
    lesions, lesion_count = ndimage.label(ndimage.binary_dilation(reference, eighteen, dilations), cube)
    parts, part_count = ndimage.label(prediction, cube)
    touched, kept = set(), []
    for number in range(1, lesion_count + 1):
        lesion = (lesions == number) & reference
        serving = set(np.unique(parts[ndimage.binary_dilation(lesion, eighteen, dilations)])) - {0}
        touched |= serving
        if lesion.sum() * math.prod(spacing) > smallest:
            predicted = np.isin(parts, list(serving))
            kept.append((dice(lesion, predicted), hd95(lesion, predicted, spacing), bool(serving)))
    false = part_count - len(touched)
    count = len(kept) + false
    return {
        "dice": dice(reference, prediction),
        "hd95": hd95(reference, prediction, spacing),
        "lesion_dice": sum(k[0] for k in kept) / count if count else 1,
        "lesion_hd95": (sum(k[1] for k in kept) + MISSED * false) / count if count else 0,
        "lesions_found": sum(k[2] for k in kept),
        "lesions_missed": sum(not k[2] for k in kept),
        "false_lesions": false,
    }
