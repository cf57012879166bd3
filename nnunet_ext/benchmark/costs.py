"""What each model cost, from the results of its jobs."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from nnunet_ext.benchmark.jobs import Job
from nnunet_ext.benchmark.study import Entry
from nnunet_ext.files import Json


class Cost(NamedTuple):
    """Training is that of one fold. What a user's own model has not recorded is None."""

    model: str
    parameters: int
    steps: float | None
    training_minutes: float
    training_peak_gb: float | None
    seconds_a_case: float
    prediction_peak_gb: float | None


def results_of(jobs_by_seed: Sequence[Sequence[Job]]) -> list[Json]:
    return [result for jobs in jobs_by_seed for job in jobs if (result := job.result)]


def cost_of(entry: Entry) -> Cost:
    trainings, predictions = results_of(entry.trainings), results_of(entry.predictions)
    members = len(entry.predictions[0][0].members)

    def total(key: str) -> float:
        """The mean over folds and seeds, summed over an ensemble's members."""
        return members * fmean(result[key] for result in trainings)

    return Cost(
        entry.name,
        round(total("parameters")),
        total("steps") if trainings[0]["steps"] else None,
        total("seconds") / 60,
        _peak_gb(trainings),
        median(seconds for result in predictions for seconds in result["case_seconds"]),  # the first is slow
        _peak_gb(predictions),
    )


def _peak_gb(results: list[Json]) -> float | None:
    return max(
        (process["peak_bytes"] / 1e9 for result in results for process in result["usage"]), default=None
    )


def share_waited(results: list[Json]) -> float:
    """Of these jobs' time, for a core that another program held."""
    processes = [process for result in results for process in result["usage"]]
    return sum(p["waited_seconds"] for p in processes) / (sum(p["seconds"] for p in processes) or 1)


def noted(results: list[Json], what: str) -> list[str]:
    """Each "hardware" or "software" that these jobs have run on."""
    return sorted({process[what] for result in results for process in result["usage"]})
