"""Puts the report's parts into their files."""

import base64
import io
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from nnunet_ext.evaluation.comparison import Comparison
from nnunet_ext.evaluation.report import figures, layout
from nnunet_ext.evaluation.report.directory import replace_report
from nnunet_ext.evaluation.report.layout import Grid, Plot, Section
from nnunet_ext.evaluation.report.worst import worst_cases
from nnunet_ext.evaluation.statistics import LEVEL, NO_DIFFERENCE
from nnunet_ext.evaluation.tables import METRICS, write_csv
from nnunet_ext.files import atomic

# No dates and no random identifiers, so that the same tables give the same bytes.
_METADATA = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


def write_report(
    comparison: Comparison, folder: Path, *, caveats: Sequence[str] = (), preface: Sequence[Section] = ()
) -> Path:
    """Writes report.html, which needs no other file, and the tables and figures for a paper."""
    with replace_report(folder) as staging_directory:
        _write_comparison(comparison, staging_directory, caveats, preface)
    return folder / "report.html"


def write_page(folder: Path, models: Sequence[str], sections: Sequence[Section], **entries: object) -> Path:
    """Writes a report without a comparison. The template says which further `entries` it takes."""
    with replace_report(folder) as staging_directory:
        _write_html(staging_directory, models, sections, **entries)
    return folder / "report.html"


def _write_comparison(
    comparison: Comparison, folder: Path, caveats: Sequence[str], preface: Sequence[Section]
) -> None:
    records: dict[str, list] = {
        "summary": comparison.summaries,
        "differences": comparison.differences,
        "ranks": comparison.ranks,
    }
    for name, rows in records.items():
        write_csv(folder / f"{name}.csv", layout.flattened(rows))

    leading = [layout.rank_grid(comparison)] if comparison.differences and comparison.ranks else []
    if comparison.statistics.repeated:
        leading.append(layout.spread_grid(comparison))
    sections = [*preface, *(_metric_section(comparison, metric) for metric in comparison.statistics.values)]
    grids = leading + [part for section in sections for part in section.parts if isinstance(part, Grid)]

    note = layout.method_note(comparison)
    full_note = " ".join([note, *caveats])  # a table that is copied out must not lose them
    markdown = [f"{layout.markdown_text(full_note)}\n", *(grid.markdown() for grid in grids)]
    _write(folder / "tables.md", "\n".join(markdown).encode())
    latex = ["% Needs the package booktabs.", *(grid.latex(full_note) for grid in grids)]
    _write(folder / "tables.tex", "\n".join(latex).encode())
    _write_html(
        folder,
        list(comparison.tables),
        sections,
        caveats=caveats,
        note=note,
        comparison=comparison,
        standings=layout.standings_grid(comparison),
        verdicts=layout.verdicts(comparison),
        leading=leading,
        worst=[
            (case, case.overlay and _uri(_render(case.overlay, "png"), "png"))
            for case in worst_cases(comparison)
        ],
    )


def _metric_section(comparison: Comparison, metric: str) -> Section:
    parts: list[Grid | Plot] = [layout.summary_grid(comparison, metric, s) for s in ("mean", "median")]
    parts.append(Plot("boxes", figures.box_plot(comparison, metric)))
    if comparison.differences:
        parts.append(Plot("differences", figures.difference_plot(comparison, metric)))
        parts.append(layout.difference_grid(comparison, metric))
    return Section(metric, METRICS[metric], parts)


def _write_html(folder: Path, models: Sequence[str], sections: Sequence[Section], **entries: object) -> None:
    """Writes report.html and its plots."""
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    templates = Environment(loader=PackageLoader("nnunet_ext.evaluation.report", "."), autoescape=True)
    page = templates.get_template("report.html").render(
        entries,
        models=models,
        sections=sections,
        pictures={
            (section.id, part.name): _save(part.figure, folder / "figures" / f"{section.id}_{part.name}")
            for section in sections
            for part in section.parts
            if isinstance(part, Plot)
        },
        level=f"{LEVEL:.0%}",
        no_difference=NO_DIFFERENCE,
        version=version("nnunet-ext"),
    )
    _write(folder / "report.html", page.encode(errors="backslashreplace"))


def _save(figure: Figure, stem: Path) -> str:
    """Writes both vector formats, and returns the picture for the page."""
    _write(stem.with_suffix(".pdf"), _render(figure, "pdf"))
    figure.set_layout_engine("none")  # laying out again would take as long as drawing
    _write(stem.with_suffix(".svg"), svg := _render(figure, "svg"))
    return _uri(svg, "svg+xml")


def _render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "nnunet-ext", "pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, metadata=_METADATA[kind])
    return buffer.getvalue()


def _uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _write(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)
