"""Lines up several score tables, if they can be compared."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np

from nnunet_ext.brats.patients import group_patients, read_stated_patients
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.evaluation.statistics import LEVEL, Difference, Estimate, Rank, Statistics, Summary
from nnunet_ext.evaluation.tables import DEFINITIONS, METRICS, Table, read_scores

File = str | PathLike[str]

_HEADLINE = ("dice", "mean")


@dataclass(frozen=True)
class Comparison:
    tables: dict[str, Table]  # by model, of its first run
    statistics: Statistics
    summaries: list[Summary]
    differences: list[Difference]
    ranks: list[Rank]
    patient_ids: dict[str, str]  # by case

    @property
    def first(self) -> Table:
        """Its cases and definitions are those of all."""
        return next(iter(self.tables.values()))

    @property
    def mean_dice(self) -> dict[str, Estimate]:
        """By model, over the regions."""
        return {s.model: s.mean for s in self.summaries if (s.metric, s.region) == _HEADLINE}

    @property
    def headline(self) -> list[Difference]:
        return [d for d in self.differences if (d.metric, d.region) == _HEADLINE]

    @property
    def too_few_patients(self) -> bool:
        """Whether even a model that won on every patient would fall short of a verdict."""
        return len(self.differences) * 2.0 ** (1 - self.statistics.patients) >= LEVEL


def compare(
    scores: Mapping[str, File | Sequence[File]], *, seed: int = 0, patients: File | None = None
) -> Comparison:
    """As `nnunet-ext compare`. Each model has a score table, or a list with one for each training run."""
    if not scores or not all(scores.values()) or seed < 0:
        raise UserError("give at least one table, and a seed of 0 or more.")
    runs = {
        name: [read_scores(Path(file)) for file in ([files] if isinstance(files, str | PathLike) else files)]
        for name, files in scores.items()
    }
    # The longest spelling is the original one: a spreadsheet drops leading zeros.
    cases = max((t.cases for tables in runs.values() for t in tables), key=lambda names: len("".join(names)))
    runs = {name: [table.rename_cases(cases) for table in tables] for name, tables in runs.items()}
    first, *others = (table for tables in runs.values() for table in tables)
    for table in (first, *others):
        table.check_held_out()
    refuse_if_any(
        [line for other in others for line in _mismatches(first, other)], "these tables cannot be compared."
    )

    patient_ids = _group_cases([first, *others], Path(patients) if patients else None)
    cases_by_patient = defaultdict(list)
    for case, patient_id in patient_ids.items():
        cases_by_patient[patient_id].append(case)
    regions = first.regions

    def by_patient(numbers: dict[tuple[str, str], float]) -> np.ndarray:
        rows = np.array(
            [
                [sum(numbers[c, r] for c in cases) / len(cases) for r in regions]
                for cases in cases_by_patient.values()
            ]
        )
        return np.column_stack([rows, rows.mean(1)])

    values, run_means = {}, {}
    for metric in (m for m in METRICS if m in first.numbers):
        by_model = [np.stack([by_patient(t.numbers[metric]) for t in tables]) for tables in runs.values()]
        values[metric] = np.stack([each.mean(0) for each in by_model])
        run_means[metric] = [each.mean(1) for each in by_model]
    statistics = Statistics(list(runs), values, seed, run_means, (*regions, "mean"))
    tables = {name: each[0] for name, each in runs.items()}
    return Comparison(
        tables, statistics, statistics.summaries(), statistics.differences(), statistics.ranks(), patient_ids
    )


def _group_cases(tables: list[Table], patient_table: Path | None) -> dict[str, str]:
    """Cases are of one patient if any table says so. `patient_table` overrides the tables."""
    cases = sorted(tables[0].cases)
    stated = read_stated_patients(patient_table, cases)
    links = defaultdict(list)
    for index, table in enumerate(tables):
        for case, patient_id in table.patient_ids.items():
            if case not in stated:
                links[index, patient_id].append(case)
    recorded = {case: patient_id for table in tables for case, patient_id in table.patient_ids.items()}
    return group_patients(cases, recorded | stated, links.values())


def _mismatches(first: Table, other: Table) -> list[str]:
    lines = []
    for has, lacks in ((first, other), (other, first)):
        absent = sorted(has.cases - lacks.cases) + [r for r in has.regions if r not in lacks.regions]
        if absent := absent + [m for m in METRICS if m in has.numbers.keys() - lacks.numbers]:
            lines.append(f"{lacks.path} lacks {', '.join(absent)}, which {has.path} has.")
    for name in DEFINITIONS:
        ours, theirs = (table.definitions.get(name, "not stated") for table in (first, other))
        if ours != theirs:
            lines.append(f"{name} is {ours} in {first.path} and {theirs} in {other.path}.")
    volumes, other_volumes = (table.numbers.get("reference_ml", {}) for table in (first, other))
    for key in sorted(volumes.keys() & other_volumes.keys()):
        if not math.isclose(
            volumes[key], other_volumes[key], rel_tol=1e-3, abs_tol=0.051
        ):  # allows for rounding
            lines.append(
                f"the reference of {' '.join(key)} has {volumes[key]:g} ml in {first.path} and "
                f"{other_volumes[key]:g} ml in {other.path}. Score both against the same references."
            )
            break
    return lines
