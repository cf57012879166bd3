"""Joins the files of one BIDS session, whose names differ in entities such as run, acq and desc."""

import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from nnunet_ext.brats.names import BIDS_NAME, MASK
from nnunet_ext.brats.sequences import SEQUENCES

if TYPE_CHECKING:
    from nnunet_ext.brats.cases import Case


def merge_bids_sessions(cases: list["Case"]) -> tuple[list["Case"], list[Path]]:
    """Returns the merged cases, and the files that a session has in addition to its complete case."""
    sessions: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        is_bids = BIDS_NAME.fullmatch(case.name)
        session = re.match(r"[^_]+(_ses-[^_]+)?" if is_bids else "(?s).*", case.name.casefold())
        sessions[session[0] if session else ""].append(case)

    merged_cases: list[Case] = []
    unmatched_paths: list[Path] = []
    for parts in sessions.values():
        complete = [part for part in parts if all(map(part.has, SEQUENCES))]
        if len(parts) == 1 or len(complete) > 1:  # complete runs or spaces remain separate cases
            merged_cases += parts
            continue
        target = (complete or parts)[0]
        target.name = _join_common_entities(complete or [part for part in parts if part.scans] or parts)
        settled_roles = {*SEQUENCES} if complete else set()
        for part in parts:
            for role, paths in part.files.items() if part is not target else ():
                is_extra = role in settled_roles or (role == MASK and complete and part.scans)
                (unmatched_paths if is_extra else target.files[role]).extend(paths)
        merged_cases.append(target)
    return merged_cases, unmatched_paths


def _join_common_entities(parts: list["Case"]) -> str:
    entity_sets = [set(part.name.casefold().split("_")) for part in parts]
    entities = parts[0].name.split("_")
    return "_".join(entity for entity in entities if all(entity.casefold() in each for each in entity_sets))
