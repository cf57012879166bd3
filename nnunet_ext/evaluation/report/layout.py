"""The report's tables: as text for people, in Markdown and LaTeX, and in full as CSV."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from nnunet_ext.evaluation.comparison import Comparison
from nnunet_ext.evaluation.statistics import LEVEL, NO_DIFFERENCE, RESAMPLES, Estimate
from nnunet_ext.evaluation.tables import METRICS

_FEW_PAIRS = 6  # those of four models
_HD95 = {
    "brats": "HD95 is BraTS 2023's: the larger directed 95th percentile, weighted by surface area.",
    "pooled": "HD95 is the 95th percentile of both directions' border-voxel distances, pooled.",
}
_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


class Plot(NamedTuple):
    name: str
    figure: Figure


class Listing(NamedTuple):
    title: str
    text: str


class Grid(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        rows = [[markdown_text(cell) for cell in row] for row in (self.header, *self.rows)]
        rows.insert(1, ["---"] * len(self.header))
        return f"## {self.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def latex(self, note: str) -> str:
        # The braces keep a name that starts with [ or * from being read as an option of the \\ before it.
        header, *rows = (
            " & ".join(f"{{{_latex(c)}}}" for c in row) + r" \\" for row in (self.header, *self.rows)
        )
        lines = [r"\begin{table}", rf"\caption{{{_latex(f'{self.title}. {note}')}}}"]
        lines += [rf"\begin{{tabular}}{{{'l' * len(self.header)}}}", r"\toprule", header, r"\midrule", *rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


class Section(NamedTuple):
    """A part of the page. Its plots are also saved as figures/ID_NAME."""

    id: str
    title: str
    parts: Sequence[str | Grid | Plot | Listing]  # a string is a paragraph


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


def interval(estimate: Estimate, metric: str, sign: str = "") -> str:
    value, low, high = (f"{number:{sign}.{1 if 'hd95' in metric else 3}f}" for number in estimate)
    return f"{value} ({low} to {high})"


def method_note(comparison: Comparison) -> str:
    statistics, definitions = comparison.statistics, comparison.first.definitions
    sentences = [
        f"Cases: {len(comparison.first.cases)}. Patients: {statistics.patients}, with repeat scans averaged.",
        f"Brackets hold {1 - LEVEL:.0%} bootstrap intervals ({RESAMPLES} resamples, seed {statistics.seed}).",
        _HD95.get(str(definitions.get("hd95_definition")), "The tables do not say how HD95 was defined."),
    ]
    if "track" in definitions:
        sentences.append(f"Lesions are counted as in the track {definitions['track']}.")
    if "nsd_tolerance_mm" in definitions:
        sentences.append(f"Surface Dice allows {definitions['nsd_tolerance_mm']} mm.")
    if statistics.repeated:
        sentences.append(
            "A model's scores are means over its runs, and a verdict also needs each of them to beat each of "
            "the other model's."
        )
    if comparison.too_few_patients:
        sentences.append(
            f"These patients are too few for any of {len(comparison.differences)} tests to pass."
        )
    return " ".join(sentences)


def result_lines(comparison: Comparison) -> list[str]:
    """The comparison in brief, for a terminal."""
    lines = [f"{standings_grid(comparison).title} (patients: {comparison.statistics.patients})"]
    lines += [f"  {model}: {dice}" for model, dice in standings_grid(comparison).rows]
    lines += [f"  {gap}, {verdict}" for gap, verdict in verdicts(comparison)]
    if comparison.too_few_patients:
        lines.append(f"These patients are too few for any of {len(comparison.differences)} tests to pass.")
    return lines


def standings_grid(comparison: Comparison) -> Grid:
    best_first = sorted(comparison.mean_dice.items(), key=lambda item: item[1], reverse=True)
    rows = [[model, interval(dice, "dice")] for model, dice in best_first]
    regions = " and ".join(", ".join(comparison.first.regions).rsplit(", ", 1))
    return Grid(f"Mean Dice over {regions}", ["Model", "Mean Dice"], rows)


def verdicts(comparison: Comparison) -> list[tuple[str, str]]:
    """On mean Dice. Among many pairs the unclear ones share a line, or they would bury the rest."""
    gaps = comparison.headline
    shown = [gap for gap in gaps if len(gaps) <= _FEW_PAIRS or gap.verdict != NO_DIFFERENCE]
    lines = [(f"{g.first} minus {g.second}: {interval(g.mean, 'dice', '+')}", g.verdict) for g in shown]
    if unclear := len(gaps) - len(shown):
        lines.append((f"{unclear} of the {len(gaps)} pairs", NO_DIFFERENCE))
    return lines


def summary_grid(comparison: Comparison, metric: str, statistic: str) -> Grid:
    cells = {
        (s.model, s.region): interval(getattr(s, statistic), metric)
        for s in comparison.summaries
        if s.metric == metric
    }
    columns = comparison.statistics.columns
    rows = [[model, *(cells[model, region] for region in columns)] for model in comparison.tables]
    return Grid(f"{METRICS[metric]}: {statistic}", ["Model", *columns[:-1], "Mean of regions"], rows)


def difference_grid(comparison: Comparison, metric: str) -> Grid:
    rows = [
        [f"{d.first} minus {d.second}", d.region, interval(d.mean, metric, "+"), f"{d.p_holm:.2g}", d.verdict]
        for d in comparison.differences
        if d.metric == metric
    ]
    return Grid(
        f"{METRICS[metric]}: paired differences",
        ["Pair", "Region", "Mean difference", "Corrected p", "Verdict"],
        rows,
    )


def rank_grid(comparison: Comparison) -> Grid:
    rows = [
        [r.ranking, r.model, interval(r.mean_rank, "rank"), f"{r.first_in:.0%}"] for r in comparison.ranks
    ]
    return Grid("Ranks by Dice and HD95", ["Ranking", "Model", "Mean rank", "First in resamples"], rows)


def spread_grid(comparison: Comparison) -> Grid:
    rows = []
    for model, runs in zip(comparison.tables, comparison.statistics.runs["dice"], strict=True):
        means = runs[:, comparison.statistics.columns.index("mean")]
        deviation = f"{means.std(ddof=1):.3f}" if len(means) > 1 else ""
        rows.append([model, ", ".join(f"{mean:.3f}" for mean in means), deviation])
    return Grid("Spread between runs", ["Model", "Mean Dice of each run", "Standard deviation"], rows)


def flattened(records: list) -> list[list[object]]:
    """Named tuples as a header and rows, with three columns for each estimate."""
    rows = []
    for record in records:
        row: dict[str, object] = {}
        for name, value in record._asdict().items():
            spread = isinstance(value, Estimate)
            row |= (
                dict(zip((name, f"{name}_low", f"{name}_high"), value, strict=True))
                if spread
                else {name: value}
            )
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
