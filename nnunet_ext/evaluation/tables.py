"""scores.csv: how it is written, and how it is read back, also after a spreadsheet has saved it."""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

from nnunet_ext.brats.csv_files import read_records, write_csv
from nnunet_ext.brats.names import match_case_names
from nnunet_ext.brats.predictions import check_held_out
from nnunet_ext.brats.schemes import REGIONS
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.folders import Evaluation
from nnunet_ext.evaluation.lesions import TRACKS
from nnunet_ext.evaluation.scoring import Definitions

FORMAT = 1
# The scores that `compare` takes, with their titles. Those named "hd95" are better when lower.
METRICS = {
    "dice": "Dice",
    "hd95": "HD95 (mm)",
    "nsd": "Surface Dice",
    "lesion_dice": "Lesion-wise Dice",
    "lesion_hd95": "Lesion-wise HD95 (mm)",
}
DEFINITIONS = [field.name for field in fields(Definitions)]
SIDES = ("reference", "prediction")
_REQUIRED_COLUMNS = ("case", "region", "dice")


def check_output_path(path: Path) -> None:
    """Refuses a `path` that `write_scores` could not write, or that holds another kind of file."""
    if path.suffix.lower() != ".csv":
        raise UserError(f"-o names the table to write, and {path} does not end in .csv.")
    try:
        if path.exists():
            path.open("r+b").close()
        TemporaryFile(dir=next(filter(Path.exists, path.absolute().parents))).close()
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.") from error
    if path.exists() and path.stat().st_size:
        try:
            next(read_records(path, _REQUIRED_COLUMNS), None)
        except UserError as error:
            raise UserError(f"{path} is not a score table, and would be lost. Choose another -o.") from error


def write_scores(evaluation: Evaluation, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    header = list(next(_rows(evaluation, path.parent)))
    write_csv(path, chain([header], (list(row.values()) for row in _rows(evaluation, path.parent))))


def _rows(evaluation: Evaluation, folder: Path) -> Iterator[dict[str, object]]:
    track = TRACKS[evaluation.definitions.track]
    notes = asdict(evaluation.definitions)
    notes |= {"lesion_dilations": track.dilations, "lesion_min_mm3": track.smallest_mm3}
    for case in evaluation.cases:
        for side, file, scheme in zip(SIDES, case.files, case.schemes, strict=True):
            notes[f"{side}_file"] = os.path.relpath(file.absolute(), folder.resolve())
            notes[f"{side}_scheme"] = scheme.name
        for region, scores in case.regions.items():
            row = {"case": case.name, "region": region, **asdict(scores), **notes, "format": FORMAT}
            yield row | {"patient": evaluation.patient_ids.get(case.name, "")}


@dataclass(frozen=True)
class Table:
    path: Path
    rows: dict[tuple[str, str], dict[str, str]]  # by case and region, as text
    numbers: dict[str, dict[tuple[str, str], float]]  # by column, then case and region
    definitions: dict[str, str | float]

    @property
    def cases(self) -> set[str]:
        return {case for case, _ in self.rows}

    @property
    def regions(self) -> list[str]:
        """WT alone for binary masks, else all regions."""
        return ["WT"] if {region for _, region in self.rows} == {"WT"} else list(REGIONS)

    @property
    def patient_ids(self) -> dict[str, str]:
        return {case: row["patient"] for (case, _), row in self.rows.items() if row.get("patient")}

    def rename_cases(self, cases: Collection[str]) -> "Table":
        """A copy that spells its cases as `cases` does, unless two of them would merge."""
        names = {case: case for case in self.cases} | match_case_names(self.cases, cases)
        if len(set(names.values())) < len(names):
            return self

        def rename_keys[Value](values: dict[tuple[str, str], Value]) -> dict[tuple[str, str], Value]:
            return {(names[case], region): value for (case, region), value in values.items()}

        numbers = {column: rename_keys(values) for column, values in self.numbers.items()}
        return replace(self, rows=rename_keys(self.rows), numbers=numbers)

    def check_held_out(self) -> None:
        for file in filter(None, {row.get("prediction_file") for row in self.rows.values()}):
            check_held_out(self.path.parent / file)


def read_scores(path: Path) -> Table:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    numbers: dict[str, dict[tuple[str, str], float]] = {}
    definitions: dict[str, str | float] = {}
    for line, row in read_records(path, _REQUIRED_COLUMNS):
        try:
            key = row["case"], row["region"].upper()
            if not key[0] or key[1] not in REGIONS:
                raise UserError(
                    f"case {key[0]!r} with region {row['region']!r} is no row of scores. Remove it."
                )
            if rows.setdefault(key, row) is not row:
                raise UserError(f"{key[0]} {key[1]} occurs a second time.")
            if row.get("format") and _number("format", row["format"]) != FORMAT:
                raise UserError(f"the table has format {row['format']}, not {FORMAT}. Upgrade nnunet-ext.")
            for column in row.keys() & {*METRICS, "reference_ml"}:
                numbers.setdefault(column, {})[key] = _number(column, row[column])
            for column in row.keys() & DEFINITIONS:
                value = _number(column, row[column]) if column.endswith("_mm") else row[column].lower()
                if definitions.setdefault(column, value) != value:
                    raise UserError(f"{column} is {value!r} here and {definitions[column]!r} above.")
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from error
    table = Table(path, rows, numbers, definitions)
    lacking = [
        f"{case} {region}"
        for case in sorted(table.cases)
        for region in table.regions
        if (case, region) not in rows
    ]
    if lacking or not rows:
        raise UserError(f"{path} has no row for {', '.join(lacking) or 'any case'}.")
    return table


def _number(column: str, text: str) -> float:
    """No score reaches a thousand, so a comma is a decimal mark."""
    is_share = column in METRICS and "hd95" not in column
    try:
        value = float(text.replace(",", ".").removesuffix("%" * is_share)) / (
            100 if text.endswith("%") else 1
        )
    except ValueError:
        value = math.nan
    highest = 1 if is_share else 9999
    if not 0 <= value <= highest:
        raise UserError(f"{column} is {text!r}, and must be a number from 0 to {highest}.")
    return value
