"""The report's plots."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunet_ext.evaluation.comparison import Comparison
from nnunet_ext.evaluation.statistics import NO_DIFFERENCE
from nnunet_ext.evaluation.tables import METRICS

BLUE, GREY = "#0072b2", "#777777"


def _panels(rows: list[str], label: str, columns: tuple[str, ...]) -> tuple[Figure, list[Axes]]:
    """One panel for each region, side by side, with a named row for each model or pair."""
    figure = Figure(figsize=(9 + 0.07 * max(map(len, rows)), 1.1 + 0.38 * len(rows)), layout="constrained")
    panels = list(figure.subplots(1, len(columns), sharex=True, sharey=True))
    for axes, region in zip(panels, columns, strict=True):
        axes.set_title(region if region != "mean" else "Mean of regions", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    panels[0].set_yticks(range(len(rows)), rows, parse_math=False)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel(label, fontsize=10)
    return figure, panels


def box_plot(comparison: Comparison, metric: str) -> Figure:
    values = comparison.statistics.values[metric]
    figure, panels = _panels(list(comparison.tables), METRICS[metric], comparison.statistics.columns)
    for index, axes in enumerate(panels):
        axes.boxplot(
            list(values[..., index]),
            positions=np.arange(len(values)),
            orientation="horizontal",
            widths=0.55,
            manage_ticks=False,
            medianprops={"color": BLUE, "linewidth": 2},
            flierprops={"markersize": 3, "markeredgecolor": GREY},
        )
    if "hd95" in metric:  # one missed region, at 374, would flatten every box
        panels[0].set_xscale("symlog", linthresh=1, linscale=0.4)
        panels[0].set_xlim(left=0)
        panels[0].xaxis.set_major_formatter("{x:g}")
    return figure


def difference_plot(comparison: Comparison, metric: str) -> Figure:
    differences = [d for d in comparison.differences if d.metric == metric]
    columns = comparison.statistics.columns
    pairs = [f"{d.first} minus {d.second}" for d in differences if d.region == columns[0]]
    figure, panels = _panels(
        pairs, f"Mean paired difference in {METRICS[metric]}; blue where it is clear", columns
    )
    for axes, region in zip(panels, columns, strict=True):
        axes.axvline(0, color="black", linewidth=0.8)
        axes.locator_params(axis="x", nbins=4)
        for row, difference in enumerate(d for d in differences if d.region == region):
            colour = GREY if difference.verdict == NO_DIFFERENCE else BLUE
            axes.plot(difference.mean[1:], [row, row], color=colour)
            axes.plot(difference.mean.value, row, "o", color=colour)
    return figure
