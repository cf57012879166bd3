"""Summaries, paired tests and ranks. The patient is the unit throughout: repeat scans are averaged first."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05
RESAMPLES = 2000
NO_DIFFERENCE = "no clear difference"
COLUMNS = ("WT", "TC", "ET", "mean")
RANKINGS = {"voxel-wise": ("dice", "hd95"), "lesion-wise": ("lesion_dice", "lesion_hd95")}
_FEW = 13  # up to here SciPy meets a tie by trying every choice of signs, far slower than one product


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Summary(NamedTuple):
    metric: str
    region: str
    model: str
    mean: Estimate
    median: Estimate


class Difference(NamedTuple):
    metric: str
    region: str
    first: str
    second: str
    mean: Estimate  # first minus second
    p: float
    p_holm: float
    verdict: str


class Rank(NamedTuple):
    ranking: str
    model: str
    mean_rank: Estimate
    first_in: float  # the share of resamples in which the model comes first; ties share the place


def higher_is_better(metric: str) -> int:
    return -1 if "hd95" in metric else 1


@dataclass(frozen=True)
class Statistics:
    models: list[str]
    values: dict[str, np.ndarray]  # by metric: (models, patients, columns)
    seed: int = 0
    runs: dict[str, list[np.ndarray]] = field(default_factory=dict)  # by metric and model: (runs, columns)
    columns: tuple[str, ...] = COLUMNS

    @property
    def repeated(self) -> bool:
        """Whether a model was trained more than once. `values` then holds the mean of its runs."""
        return any(len(means) > 1 for models in self.runs.values() for means in models)

    @property
    def patients(self) -> int:
        return next(iter(self.values.values())).shape[1]

    @cached_property
    def _draws(self) -> np.ndarray:
        """One set of resamples for everything, which keeps the models paired."""
        return np.random.default_rng(self.seed).integers(
            self.patients, size=(RESAMPLES, self.patients), dtype=np.int32
        )

    def _estimate(self, values: np.ndarray, statistic: str = "mean") -> Estimate:
        reduce = getattr(np, statistic)
        low, high = np.quantile(reduce(values[self._draws], axis=1), [LEVEL / 2, 1 - LEVEL / 2])
        return Estimate(float(reduce(values)), float(low), float(high))

    def _columns(self) -> Iterator[tuple[str, str, np.ndarray]]:
        for metric, values in self.values.items():
            for index, region in enumerate(self.columns):
                yield metric, region, values[..., index]

    def summaries(self) -> list[Summary]:
        return [
            Summary(metric, region, model, self._estimate(row), self._estimate(row, "median"))
            for metric, region, values in self._columns()
            for model, row in zip(self.models, values, strict=True)
        ]

    def differences(self) -> list[Difference]:
        """Holm's correction spans every test, so LEVEL bounds the chance of any false verdict in a report."""
        pairs = [
            (metric, region, self.models[i], self.models[j], values[i] - values[j])
            for metric, region, values in self._columns()
            for i, j in itertools.combinations(range(len(self.models)), 2)
        ]
        tests = [_signed_rank(pair[-1]) for pair in pairs]
        differences = []
        for (metric, region, first, second, gaps), (p, sign), corrected in zip(
            pairs, tests, holm([p for p, _ in tests]), strict=True
        ):
            better, worse = (first, second) if sign * higher_is_better(metric) > 0 else (second, first)
            clear = corrected < LEVEL and self._wins_every_run(metric, region, better, worse)
            verdict = f"{better} is better" if clear else NO_DIFFERENCE
            differences.append(
                Difference(metric, region, first, second, self._estimate(gaps), p, corrected, verdict)
            )
        return differences

    def _wins_every_run(self, metric: str, region: str, better: str, worse: str) -> bool:
        """A test over patients cannot see that one lucky run lifts them all at once."""
        if not self.repeated:
            return True
        high, low = (
            higher_is_better(metric)
            * self.runs[metric][self.models.index(model)][:, self.columns.index(region)]
            for model in (better, worse)
        )
        return bool(high.min() > low.max())

    def ranks(self) -> list[Rank]:
        """As BraTS ranks: on each patient, region and metric; then the mean over all of those."""
        ranks = []
        for ranking, metrics in RANKINGS.items():
            if not set(metrics) <= set(self.values):
                continue
            worse = np.concatenate([-higher_is_better(m) * self.values[m][..., :-1] for m in metrics], axis=2)
            by_patient = stats.rankdata(worse, axis=0).mean(2)
            resampled = np.stack([row[self._draws].mean(1) for row in by_patient])
            leads = np.isclose(resampled, resampled.min(0))
            shares = (leads / leads.sum(0)).mean(1)
            for index in np.argsort(by_patient.mean(1), kind="stable"):
                ranks.append(
                    Rank(ranking, self.models[index], self._estimate(by_patient[index]), float(shares[index]))
                )
        return ranks


def _signed_rank(gaps: np.ndarray) -> tuple[float, float]:
    """Wilcoxon's two-sided p, and the side that the ranks favour."""
    gaps = gaps.round(9)  # or subtraction's rounding would break ties, and make gaps of equal scores
    gaps = gaps[gaps != 0]
    if len(gaps) < 2:
        return 1.0, 0.0
    ranks = stats.rankdata(np.abs(gaps))
    lead = np.sign(gaps) @ ranks
    if len(gaps) > _FEW:
        return float(stats.wilcoxon(gaps).pvalue), float(np.sign(lead))
    signs = 1 - 2 * (np.arange(2 ** len(gaps))[:, None] >> np.arange(len(gaps)) & 1)
    return float(np.mean(np.abs(signs @ ranks) >= abs(lead))), float(np.sign(lead))


def holm(p_values: list[float]) -> list[float]:
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1).tolist()
