"""Scores that count voxels, and the boxes that make counting cheap."""

import numpy as np

Box = tuple[slice, ...]


def dice(reference: np.ndarray, prediction: np.ndarray) -> float:
    """Of two boolean masks. As in BraTS, two empty masks score 1."""
    total = np.count_nonzero(reference) + np.count_nonzero(prediction)
    return float(2 * np.count_nonzero(reference & prediction) / total) if total else 1.0


def share_found(wanted: np.ndarray, other: np.ndarray) -> float:
    """Sensitivity, or with the masks swapped precision. With nothing wanted: 1 if both are empty, else 0."""
    total = np.count_nonzero(wanted)
    return float(np.count_nonzero(wanted & other) / total) if total else float(not other.any())


def bounding_box(*masks: np.ndarray) -> Box:
    """The smallest box around all that is above zero; an empty one if nothing is."""
    # NumPy reduces the axis with the longest steps fastest, so that one goes first.
    profiles = np.zeros((3, max(masks[0].shape)), bool)
    for mask in masks:
        axes = np.argsort(np.abs(mask.strides))[::-1]
        ordered = mask.transpose(axes).view(np.uint8) if mask.dtype == bool else mask.transpose(axes)
        plane = ordered.max(0, initial=0) > 0
        for axis, found in zip(
            axes, (ordered.max((1, 2), initial=0) > 0, plane.any(1), plane.any(0)), strict=True
        ):
            profiles[axis, : len(found)] |= found
    return tuple(map(_span, profiles))


def _span(found: np.ndarray) -> slice:
    where = np.flatnonzero(found)
    return slice(int(where[0]), int(where[-1]) + 1) if len(where) else slice(0, 0)
