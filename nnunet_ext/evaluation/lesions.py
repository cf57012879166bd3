"""The lesion-wise scores of BraTS 2023. docs/scores.md lists the five steps."""

import math
from typing import NamedTuple

import cc3d
import numpy as np

from nnunet_ext.evaluation.overlap import Box, bounding_box, dice
from nnunet_ext.evaluation.surface import MISSED, Definition, Spacing, Surfaces


class Track(NamedTuple):
    dilations: int
    smallest_mm3: float  # a lesion of at most this volume is not scored


TRACKS = {
    "gli": Track(3, 50),
    "ssa": Track(3, 50),
    "ped": Track(3, 50),
    "men": Track(1, 50),
    "met": Track(1, 2),
}


class LesionScores(NamedTuple):
    lesion_dice: float
    lesion_hd95: float
    lesions_found: int
    lesions_missed: int
    false_lesions: int


def score_lesions(
    reference: np.ndarray, prediction: np.ndarray, spacing: Spacing, track: Track, definition: Definition
) -> LesionScores:
    """Of two boolean masks. They may be cropped to their contents: dilation joins nothing beyond those."""
    # Stray predictions can span the brain, so the reference is handled in a box of its own.
    near = tuple(
        slice(max(0, s.start - track.dilations), s.stop + track.dilations) for s in bounding_box(reference)
    )
    lesions, lesion_boxes = _components(_dilate(reference[near], track.dilations))
    parts, part_boxes = _components(prediction)
    touched: set[int] = set()
    dices, distances, missed = [], [], 0
    for lesion, within in lesion_boxes.items():
        box, dilated = _moved(within, [s.start for s in near]), lesions[within] == lesion
        serving = np.unique(parts[box][dilated & prediction[box]]).tolist()
        touched.update(serving)
        undilated = dilated & reference[box]
        if np.count_nonzero(undilated) * math.prod(spacing) <= track.smallest_mm3:
            continue
        around = _enclosing([box, *(part_boxes[part] for part in serving)])
        predicted = _any_of(parts[around], serving)
        true = np.zeros_like(predicted)
        true[_moved(box, [-s.start for s in around])] = undilated
        dices.append(dice(true, predicted))
        distances.append(Surfaces(true, predicted, spacing).hd95(definition))
        missed += not serving

    false = len(part_boxes) - len(touched)
    if not (count := len(dices) + false):
        return LesionScores(1.0, 0.0, 0, 0, 0)
    return LesionScores(
        sum(dices) / count, (sum(distances) + false * MISSED) / count, len(dices) - missed, missed, false
    )


def _dilate(mask: np.ndarray, times: int) -> np.ndarray:
    """With the 18-neighbour element, which is the union of three 3 x 3 squares."""

    def widen(x: np.ndarray, axis: int) -> np.ndarray:
        wider = x.copy()
        source, target = x.swapaxes(0, axis), wider.swapaxes(0, axis)
        target[1:] |= source[:-1]
        target[:-1] |= source[1:]
        return wider

    for _ in range(times):
        along_first = widen(mask, 0)
        mask = widen(along_first, 1) | widen(along_first | widen(mask, 1), 2)
    return mask


def _components(mask: np.ndarray) -> tuple[np.ndarray, dict[int, Box]]:
    if not mask.any():
        return mask, {}
    # Without a margin, cc3d runs out of labels on some masks that are one voxel thin.
    labels, count = cc3d.connected_components(np.pad(mask, (0, 1)), connectivity=26, return_N=True)
    boxes = [bounding_box(mask)] if count == 1 else cc3d.statistics(labels)["bounding_boxes"][1:]
    return labels[:-1, :-1, :-1], dict(enumerate(boxes, start=1))


def _moved(box: Box, by: list[int]) -> Box:
    return tuple(slice(s.start + step, s.stop + step) for s, step in zip(box, by, strict=True))


def _any_of(labels: np.ndarray, chosen: list[int]) -> np.ndarray:
    return labels == chosen[0] if len(chosen) == 1 else np.isin(labels, chosen)


def _enclosing(boxes: list[Box]) -> Box:
    return tuple(
        slice(min(s.start for s in axis), max(s.stop for s in axis)) for axis in zip(*boxes, strict=True)
    )
