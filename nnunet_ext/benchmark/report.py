"""Collects a study's finished jobs into the report of `compare`, with costs, failures and provenance."""

import os
import shlex
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from nnunet_ext.benchmark import figures
from nnunet_ext.benchmark.costs import Cost, cost_of, noted, results_of, share_waited
from nnunet_ext.benchmark.jobs import Prediction, Training, ending_of
from nnunet_ext.benchmark.study import Entry, Study, Terms, folder_name, read_study
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.comparison import Comparison, compare
from nnunet_ext.evaluation.report import layout, page
from nnunet_ext.evaluation.report.layout import Grid, Listing, Plot, Section
from nnunet_ext.evaluation.tables import SIDES, read_scores, write_csv
from nnunet_ext.files import Json
from nnunet_ext.plugin import messages
from nnunet_ext.settings.plans import SECTION

MAX_UNEVEN = 0.1  # the share of a job's time, or of its pace, that may differ without a word
_COSTS = {  # the heading and format of each
    "Parameters": ",",
    "Steps": ",.0f",
    "Minutes": ",.1f",
    "Training GB": ".1f",
    "Seconds a case": ".2f",
    "Prediction GB": ".1f",
}
# All that a report writes. None of it may outlive the settings that it speaks of.
_OUTPUTS = (
    "report.html",
    "summary.csv",
    "differences.csv",
    "ranks.csv",
    "costs.csv",
    "tables.md",
    "tables.tex",
)
_OUTPUT_PATTERNS = ("figures/*.pdf", "figures/*.svg", "models/*/scores.csv", "models/*/scores-seed*.csv")


def remove_report(folder: Path) -> None:
    for pattern in (*_OUTPUTS, *_OUTPUT_PATTERNS):
        for path in folder.glob(pattern):
            path.unlink()


def report(study: Study) -> None:
    """Writes the report and prints its result. Then raises UserError if any job has not finished."""
    # A model is never scored on some of its folds: they might be the easy ones.
    finished = [entry for entry in study.entries if entry.finished]
    caveats, failures = _caveats(study, finished), _failures(study)
    if finished:
        comparison = compare({entry.name: _write_scores(entry, study.folder) for entry in finished})
        costs = [cost_of(entry) for entry in finished]
        write_csv(study.folder / "costs.csv", layout.flattened(costs))
        preface = [*failures, _models(study), _costs(finished, costs, comparison), _provenance(study)]
        path = page.write_report(comparison, study.folder, caveats=caveats, preface=preface)
        print(*layout.result_lines(comparison), sep="\n")
    else:
        names = [entry.name for entry in study.entries]
        path = page.write_page(study.folder, names, [*failures, _provenance(study)], caveats=caveats)
    print(*caveats, f"Report: {path}", sep="\n")
    if failed := study.unfinished():
        lines = "".join(f"\n  {job.title}: {job.log}" for job in failed)
        raise UserError(f"these jobs have not finished. The same command tries them again.{lines}")


def _write_scores(entry: Entry, folder: Path) -> list[Path]:
    """A table for each seed, with the cases of all folds."""
    folder = folder / "models" / folder_name(entry.name)
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for seed, jobs in enumerate(entry.predictions):
        rows = [row for job in jobs for row in _rows(job, folder)]
        paths.append(folder / (f"scores-seed{seed}.csv" if seed else "scores.csv"))
        write_csv(paths[-1], [list(rows[0]), *(list(row.values()) for row in rows)])
    return paths


def _rows(job: Prediction, folder: Path) -> list[dict[str, str]]:
    """With the paths of the masks as seen from `folder`."""
    columns = [f"{side}_file" for side in SIDES]
    return [
        row | {column: os.path.relpath(job.folder / row[column], folder) for column in columns}
        for row in read_scores(job.scores).rows.values()
    ]


def _caveats(study: Study, finished: list[Entry]) -> list[str]:
    terms, caveats = study.terms, []
    if failed := [entry.name for entry in study.entries if entry not in finished]:
        caveats.append(f"Not compared, because a job has not finished: {', '.join(failed)}.")
    if terms.small and not all(entry.brought for entry in study.entries):
        caveats.append(
            "On a CPU every model that the benchmark trains, baselines too, is scaled down to a comparable "
            "size. These scores do not stand for the full-size networks."
        )
    if brought := [entry.name for entry in finished if entry.brought]:
        caveats.append(f"Trained beforehand, so with a size and a budget of their own: {', '.join(brought)}.")
    caveats += _describe_unequal_mirrors(finished)
    trained = {e.name: results_of(e.trainings) for e in finished if not (e.brought or e.combined)}
    what = "The budgets were not equal" if terms.minutes else "Training times are not comparable"
    caveats += [f"{what}: {cause}." for cause in chain(_uneven_clocks(trained), _uneven_paces(trained))]
    predicted = {entry.name: results_of(entry.predictions) for entry in finished}
    return caveats + [f"Seconds a case are not comparable: {cause}." for cause in _uneven_clocks(predicted)]


def _describe_unequal_mirrors(entries: list[Entry]) -> Iterator[str]:
    """A 2-D and a 3-D model count as equal if both mirror all of their axes, or none."""
    mirrors = {entry.name: text for entry in entries if (text := _format_mirror_axes(entry))}
    if len(set(mirrors.values())) > 1:
        listed = "; ".join(f"{name} {text}" for name, text in mirrors.items())
        yield f"The models mirror unequal axes in prediction, which affects scores and seconds: {listed}."


def _format_mirror_axes(entry: Entry) -> str:
    """Empty for an ensemble."""
    axes = entry.configuration.get(SECTION, {}).get("mirror_axes")
    if axes is None:
        return ""
    if not axes:
        return "none"
    is_complete = len(axes) == len(entry.configuration.get("patch_size", ()))
    return "all" if is_complete else ",".join(map(str, sorted(axes)))


def _uneven_clocks(by_model: dict[str, list[Json]]) -> Iterator[str]:
    if len(hardware := noted([*chain(*by_model.values())], "hardware")) > 1:
        yield f"the jobs ran on {'; '.join(hardware)}"
    shares = {name: share_waited(results) for name, results in by_model.items()}
    if shares and max(shares.values()) - min(shares.values()) > MAX_UNEVEN:
        listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        yield f"the machine was busy, and the models lost time to it ({listed})"


def _uneven_paces(by_model: dict[str, list[Json]]) -> Iterator[str]:
    """A model's runs do the same work a step. Their pace shows what no wait does, such as a shared host."""
    paces = {name: [60 * run["steps"] / run["seconds"] for run in runs] for name, runs in by_model.items()}
    if uneven := [
        f"{name} {min(own):,.1f} to {max(own):,.1f}"
        for name, own in paces.items()
        if min(own) < (1 - MAX_UNEVEN) * max(own)
    ]:
        yield f"the machine's speed changed between a model's runs (steps a minute: {', '.join(uneven)})"


def _failures(study: Study) -> list[Section]:
    listings = [
        Listing(job.title, ending_of(job.log) if job.log.exists() else "It never started.")
        for job in study.unfinished()
    ]
    return [Section("failures", "Failed jobs", listings)] if listings else []


def _costs(entries: list[Entry], costs: list[Cost], comparison: Comparison) -> Section:
    dice = comparison.mean_dice
    rows = [
        [
            cost.model,
            layout.interval(dice[cost.model], "dice"),
            *(
                "" if n is None else format(n, spec)
                for n, spec in zip(cost[1:], _COSTS.values(), strict=True)
            ),
        ]
        for cost in costs
    ]
    styles = figures.styles_of([entry.name for entry in entries])
    trainings: dict[str, list[Json]] = {}
    for entry in entries:
        results = results_of(entry.trainings)
        if not entry.combined and results not in trainings.values():  # a shared training gets one curve
            trainings[entry.name] = results
    return Section(
        "cost",
        "Cost",
        [
            Grid("Accuracy and cost", ["Model", "Mean Dice", *_COSTS], rows),
            "Steps and minutes are those of training one fold. Seconds are the median over the cases. GB is "
            "the peak memory of the process on a CPU, and of its tensors on a GPU.",
            Plot("accuracy", figures.accuracy_against_cost(costs, dice, styles)),
            Plot("curves", figures.learning_curves(trainings, styles)),
            "Each model has a loss and patches of its own, so the curves show whether it has converged, and "
            "not which is better.",
        ],
    )


def _models(study: Study) -> Section:
    rows = []
    for entry in study.entries:
        configuration, settings = entry.configuration, entry.configuration.get(SECTION, {})
        optimiser = (
            f"{settings['optimizer']} {settings['learning_rate']:g}" if "optimizer" in settings else ""
        )
        patch = "x".join(map(str, configuration.get("patch_size", [])))
        others = (configuration.get("batch_size", ""), optimiser, settings.get("tile_step", ""))
        rows.append([entry.name, entry.about, patch, *map(str, others), _format_mirror_axes(entry)])
    header = ["Model", "What it is", "Patch", "Batch", "Optimiser", "Tile step", "Mirrored axes"]
    return Section("models", "Models", [describe(study.terms), Grid("Models", header, rows)])


def describe(terms: Terms) -> str:
    folds = f"fold{'s' * (len(terms.folds) > 1)} {', '.join(map(str, terms.folds))}"
    seeds = f" and each of {terms.seeds} seeds" * (terms.seeds > 1)
    scored = f"{terms.test}, which the folds predict together" if terms.test else "each fold's held-out cases"
    where = "the CPU" if terms.small else "a GPU"
    return f"{terms.dataset}, {folds}: {terms.budget} on {where} for each fold{seeds}, scored on {scored}."


def _provenance(study: Study) -> Section:
    trainings: dict[str, str] = {}
    for job in (job for entry in study.entries for job in entry.jobs if isinstance(job, Training)):
        if run := job.run:
            words = [run.dataset, run.configuration, str(job.fold), "-tr", run.trainer, "-p", run.plans]
            trainings.setdefault(shlex.join(["nnUNetv2_train", *words, "-device", job.device]), job.title)
    results = results_of([entry.jobs for entry in study.entries])
    listings = {
        "The whole benchmark": [study.command],
        "Each training on its own": [f"# {title}\n{command}" for command, title in trainings.items()],
        "Hardware": noted(results, "hardware"),
        "Software": noted(results, "software"),
    }
    parts = [Listing(title, "\n".join(lines)) for title, lines in listings.items() if lines]
    return Section("provenance", "Commands and versions", [*parts, "study.json holds every setting."])


if __name__ == "__main__":
    messages.install()
    report(read_study(Path(sys.argv[1])))
