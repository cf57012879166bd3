"""Counts the clean and the corrupted real cases that `check_scan_content` refuses, and times it."""

import argparse
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

from nnunet_ext.brats.cases import find_cases
from nnunet_ext.brats.content_checks import check_scan_content
from nnunet_ext.brats.names import MASK
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.sequences import FLAIR, SEQUENCES, T1, T1CE, T2
from nnunet_ext.brats.volumes import Volume, read_mask
from nnunet_ext.errors import UserError

Scans = Mapping[str, Volume]
ORDERS = {
    "T1 and T1ce exchanged": (T1CE, T1, T2, FLAIR),
    "T2 and FLAIR exchanged": (T1, T1CE, FLAIR, T2),
    "T1 and FLAIR exchanged": (FLAIR, T1CE, T2, T1),
    "T1ce and FLAIR exchanged": (T1, FLAIR, T2, T1CE),
    "T1 and T2 exchanged": (T2, T1CE, T1, FLAIR),
    "The Decathlon's order": (FLAIR, T1, T1CE, T2),
    "Alphabetical order of 2023": (T1CE, T1, FLAIR, T2),
}


def corrupt_scans(scans: Scans, other_patient: Scans, index: int) -> Iterator[tuple[str, Scans]]:
    """`index` selects the corrupted sequence and the axis of a shift."""
    for name, order in ORDERS.items():
        yield name, {role: scans[source] for role, source in zip(SEQUENCES, order, strict=True)}
    role, axis = SEQUENCES[index % 4], index % 3
    scan = scans[role]
    voxels, brain = scan.voxels, scan.voxels != 0
    displaced = {
        "Another patient's sequence": other_patient[role].oriented(scan.affine).voxels,
        **{f"Shifted by {mm} mm": np.roll(voxels, round(mm / scan.spacing[axis]), axis) for mm in (4, 6, 10)},
        "Rotated by 10 degrees": ndimage.rotate(voxels, 10, reshape=False, order=0),
        "Mirrored": voxels[::-1],
    }
    corrupted = displaced | {f"{name}, masked again": each * brain for name, each in displaced.items()}
    low, high = np.percentile(voxels[brain], [1, 99])
    corrupted["Brightest 1% wrapped in uint16"] = (voxels * (2**16 / high)).astype(int).astype(np.uint16)
    corrupted["Darkest 1% wrapped in uint16"] = ((voxels - int(low) - 1) * brain).astype(np.uint16)
    for name, each in corrupted.items():
        yield name, {**scans, role: replace(scan, voxels=each)}


def is_refused(scans: Scans, mask: Volume | None = None) -> bool:
    try:
        check_scan_content(scans, mask)
    except UserError:
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="cases with masks, all of one shape")
    parser.add_argument("--half", choices=["calibration", "held-out"], help="every other case (default: all)")
    args = parser.parse_args()
    cases = find_cases([args.source])[0]
    if args.half:
        cases = cases[args.half == "held-out" :: 2]

    counts, cpu_seconds = Counter[str](), []
    previous = read_scans(cases[-1])
    for index, case in enumerate(cases):
        scans, mask = read_scans(case), read_mask(case.file(MASK))[0]
        start = time.process_time()
        counts["Clean"] += is_refused(scans)
        cpu_seconds.append(time.process_time() - start)
        counts["Clean, with the mask"] += is_refused(scans, mask)
        counts["T1 and T1ce exchanged, with the mask"] += is_refused(
            scans | {T1: scans[T1CE], T1CE: scans[T1]}, mask
        )
        for name, corrupted in corrupt_scans(scans, previous, index):
            counts[name] += is_refused(corrupted)
        previous = scans
    for name, count in counts.items():
        print(f"| {name} | {count} of {len(cases)} |")
    print(f"CPU time for a clean case: {1000 * np.mean(cpu_seconds):.1f} ms")


if __name__ == "__main__":
    main()
