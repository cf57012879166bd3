"""The plots that a benchmark adds to the report."""

from collections.abc import Mapping, Sequence
from itertools import cycle, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nnunet_ext.benchmark.costs import Cost
from nnunet_ext.evaluation.statistics import Estimate
from nnunet_ext.files import Json

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # Okabe and Ito's
_SHAPES = (("o", "-"), ("s", "--"), ("^", ":"), ("D", "-."))


def styles_of(models: Sequence[str]) -> dict[str, Json]:
    looks = cycle(product(_SHAPES, _COLOURS))
    return {
        model: {"color": colour, "marker": marker, "linestyle": line}
        for model, ((marker, line), colour) in zip(models, looks, strict=False)
    }


def _panels(labels: Sequence[tuple[str, str]], styles: Mapping[str, Json]) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(11, max(3.4, 0.24 * len(styles))), layout="constrained")
    panels = list(figure.subplots(1, len(labels)))
    for axes, (x, y) in zip(panels, labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    handles = [Line2D([], [], **style) for style in styles.values()]
    for text in figure.legend(handles, list(styles), loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    return figure, panels


def learning_curves(trainings: Mapping[str, list[Json]], styles: Mapping[str, Json]) -> Figure:
    """A line for each fold and seed."""
    curves = {"train_losses": "Training loss", "mean_fg_dice": "Pseudo Dice"}
    labels = [("Minutes of training", title) for title in curves.values()]
    figure, panels = _panels(labels, {model: styles[model] for model in trainings})
    for axes, key in zip(panels, curves, strict=True):
        for model, results in trainings.items():
            for result in results:
                minutes = np.divide(result["epoch_seconds"], 60)
                axes.plot(minutes, result[key], **styles[model], markevery=[-1], markersize=4, linewidth=1)
        axes.set_xlim(left=0)
    return figure


def accuracy_against_cost(
    costs: Sequence[Cost], dice: Mapping[str, Estimate], styles: Mapping[str, Json]
) -> Figure:
    titles = ("Minutes of training", "Seconds a case", "Million parameters")
    figure, panels = _panels(list(zip(titles, ("Mean Dice", "", ""), strict=True)), styles)
    for cost in costs:
        style, (value, low, high) = styles[cost.model], dice[cost.model]
        for axes, x in zip(
            panels, (cost.training_minutes, cost.seconds_a_case, cost.parameters / 1e6), strict=True
        ):
            axes.plot([x, x], [low, high], color=style["color"], linewidth=1, alpha=0.5)
            axes.plot(x, value, **style)
    for axes in panels:
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    return figure
