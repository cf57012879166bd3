"""Writes CSV files, and reads them back, also after a spreadsheet has saved them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nnunet_ext.errors import UserError
from nnunet_ext.files import atomic

MAX_BYTES = 100_000_000  # over 100,000 cases
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""

    def cell(value: object) -> object:
        if isinstance(value, float):
            return f"{value:.10g}"
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    with (
        atomic(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, lineterminator="\n").writerows([cell(value) for value in row] for row in rows)


def read_records(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The numbered rows below the header with `columns`, for any separator and title rows."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f'{path} is not UTF-8 ({error}). Save it as "CSV UTF-8".') from error
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
        try:
            headers = (["_".join(cell.lower().split()) for cell in row] for row in reader)
            header = next((names for names in headers if set(columns) <= set(names)), None)
            if header is None:
                continue
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise UserError(f"{path} has two columns named {twice[0]}.")
            for row in reader:
                cells = [cell.strip() for cell in row]
                cells = [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]
                if any(cells[len(header) :]):
                    raise UserError(f"{path}, line {reader.line_num}: more cells than the header has.")
                if any(cells):
                    yield reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False))
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}.") from error
        return
    raise UserError(f"{path} has no header with the columns {', '.join(columns)}. Save it as CSV.")
