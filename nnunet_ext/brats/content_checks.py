"""Refuses scans whose content contradicts their roles. docs/checks.md has the measured rates."""

import itertools
from collections.abc import Mapping

import numpy as np

from nnunet_ext.brats.alignment import Alignment, measure_alignments
from nnunet_ext.brats.contrast import Contrast
from nnunet_ext.brats.lattice import Lattice
from nnunet_ext.brats.sequences import SEQUENCES, T1, T1CE
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError

# The thresholds hold for a stripped brain. A smaller interior has too few samples; more is a whole head.
MIN_INTERIOR_ML, MAX_FOREGROUND_ML = 150, 2600
MAX_CORRELATION = 0.995
MIN_ENHANCEMENT = -1.4
MAX_LOG_LIKELIHOOD_RATIO = 3
MIN_SIMILARITY, MAX_OFFSET_MM = 0.1, 5
_MIN_WRAPPED_EDGES = {2**8: 200, 2**16: 20}  # by period; 8-bit scans are windowed, so have more large steps


def check_scan_content(scans: Mapping[str, Volume], mask: Volume | np.ndarray | None = None) -> None:
    """Raises UserError for wrapped intensities, and for exchanged, unrelated or misregistered sequences.

    `scans` are on one grid, by role, as `read_scans` returns them; roles outside SEQUENCES are ignored.
    `mask` is non-zero in the tumour, in any label scheme. An array must be on the grid of `scans`.
    """
    scans = {role: scans[role] for role in SEQUENCES if role in scans}
    for role, scan in scans.items():
        _check_wraparound(role, scan)
    if len(scans) < 2:
        return
    volumes = list(scans.values())
    lattice = Lattice(volumes)
    if lattice.interior_ml < MIN_INTERIOR_ML or lattice.foreground_ml > MAX_FOREGROUND_ML:
        return
    titles = [f"the {role} ({scan.path})" for role, scan in scans.items()]
    _check_alignment(lattice, titles)
    if isinstance(mask, Volume):
        mask = mask.on_grid_of(volumes[0])
    _check_roles(Contrast(lattice, list(scans)), titles, None if mask is None else lattice.sample_mask(mask))


def _check_wraparound(role: str, scan: Volume) -> None:
    """Large steps between neighbours get rarer with their size, unless values wrapped around the range."""
    low, high = scan.value_range
    for period in (period for period in _MIN_WRAPPED_EDGES if 0.9 * period < high - low < period):
        slices = scan.voxels[:, :, :: max(1, scan.voxels.shape[2] // 64)].astype(np.float32)
        is_measured = (slices != 0) & (slices != high)  # the maximum may be saturated
        steps = np.abs(np.diff(slices, axis=0))[is_measured[:-1] & is_measured[1:]]
        wrapped_count = np.count_nonzero(steps > 0.8 * period)
        natural_count = np.count_nonzero(steps > 0.6 * period) - wrapped_count
        if wrapped_count > max(_MIN_WRAPPED_EDGES[period], natural_count / 4):
            raise UserError(
                f"the intensities of the {role} ({scan.path}) wrapped around: neighbouring voxels jump "
                f"between {low:g} and {high:g}. Convert it again from its source, to float32."
            )


def _check_alignment(lattice: Lattice, titles: list[str]) -> None:
    # With fewer sequences, the best pair is chosen among fewer, and clean cases score lower.
    min_similarity = MIN_SIMILARITY if len(titles) == len(SEQUENCES) else MIN_SIMILARITY / 2
    if not (failed := [each for each in measure_alignments(lattice) if _is_misaligned(each, min_similarity)]):
        return
    worst = min(failed, key=lambda alignment: (alignment.similarity, len(alignment.group)))
    subject = " and ".join(titles[index] for index in worst.group)
    raise UserError(
        f"the anatomy in {subject} does not match the other sequences (edge similarity "
        f"{worst.similarity:.2f}, best at a shift of {worst.offset_mm:.0f} mm). Check that all are of one "
        "patient and visit, and co-register them."
    )


def _is_misaligned(alignment: Alignment, min_similarity: float) -> bool:
    """Motion and thick slices also lower the similarity, so a moderate finding needs a second one."""
    if alignment.similarity > 0.3 and alignment.outline_mismatch <= 0.01:
        return False  # as most clean cases, without the search for the offset
    similarity, offset_mm = alignment.similarity, alignment.offset_mm
    return (
        similarity < min_similarity
        or offset_mm > MAX_OFFSET_MM
        or (similarity < 0.16 and offset_mm > 3.5)
        or (similarity < 0.2 and alignment.outline_difference > 0.04)
        or (alignment.outline_mismatch > 0.01 and (similarity < 0.3 or offset_mm > 2.5))
    )


def _check_roles(contrast: Contrast, titles: list[str], tumour: np.ndarray | None) -> None:
    for first, second in itertools.combinations(range(len(titles)), 2):
        if contrast.correlations[0, first, second] > MAX_CORRELATION:
            raise UserError(f"{titles[first]} and {titles[second]} are one image at two intensity scales.")
    roles, ratio = contrast.find_best_roles()
    if ratio <= MAX_LOG_LIKELIHOOD_RATIO:
        roles = contrast.roles
    if {T1, T1CE} <= set(roles):
        threshold = MIN_ENHANCEMENT if roles == contrast.roles else 0
        if contrast.measure_enhancement(roles, tumour) < threshold:
            roles = tuple({T1: T1CE, T1CE: T1}.get(role, role) for role in roles)
    findings = [
        f"{title} looks like a {found}"
        for title, labelled, found in zip(titles, contrast.roles, roles, strict=True)
        if found != labelled
    ]
    if findings:
        raise UserError(
            f"{', and '.join(findings)}. Rename the files, or give their order as `channel_names` in a "
            "dataset.json beside them."
        )
