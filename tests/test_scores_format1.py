"""The CSVs in data/format1_scores were written by release 0.1.0 from phantoms. They are never regenerated."""

import csv
from pathlib import Path

import pytest

from nnunet_ext.evaluation.comparison import compare
from nnunet_ext.evaluation.report.layout import flattened

FIXTURES = Path(__file__).parent / "data" / "format1_scores"


def test_format1_score_tables_give_the_stored_comparison():
    comparison = compare({name: FIXTURES / f"{name}.csv" for name in ("near", "far")})
    assert "Muñoz" in comparison.first.cases
    records = {
        "summary": comparison.summaries,
        "differences": comparison.differences,
        "ranks": comparison.ranks,
    }
    for name, rows in records.items():
        with (FIXTURES / f"{name}.csv").open(encoding="utf-8") as file:
            for row, stored_row in zip(flattened(rows), csv.reader(file), strict=True):
                for value, stored in zip(row, stored_row, strict=True):
                    assert value == (stored if isinstance(value, str) else pytest.approx(float(stored)))
