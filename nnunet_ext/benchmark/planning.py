"""Turns what the user asks for into a study, once it is certain to be fair."""

import difflib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from nnunet_ext.benchmark import leaks
from nnunet_ext.benchmark.catalogue import ENSEMBLE, ENSEMBLED, MODELS, Model
from nnunet_ext.benchmark.cohort import read_cohort
from nnunet_ext.benchmark.dataset import Dataset
from nnunet_ext.benchmark.jobs import (
    Fold,
    Member,
    Prediction,
    Run,
    Scoring,
    Training,
    find_final_checkpoint,
    key_of,
)
from nnunet_ext.benchmark.study import Entry, Terms, folder_name
from nnunet_ext.benchmark.training_key import select_hashed_settings
from nnunet_ext.brats.cases import Case
from nnunet_ext.brats.splits import SPLITS
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.evaluation.folders import _track
from nnunet_ext.files import Json, read_json, write_json
from nnunet_ext.settings.plans import METHODS, SECTION, inherited, resolved_settings
from nnunet_ext.training.splits import SIDES, Split, check_all_cases_listed, check_fold_index, get_patient_ids

_DECIDE_A_MODEL = ("transpose_forward", "image_reader_writer", "foreground_intensity_properties_per_channel")


def check_request(models: Mapping[str, Path | None], terms: Terms) -> None:
    """What can be refused before anything is read or written."""
    for name, folder in models.items():
        if folder is None and name not in MODELS:
            nearest = difflib.get_close_matches(name, MODELS, n=1, cutoff=0)[0]
            raise UserError(f"there is no model {name!r}. The nearest is {nearest!r}; yours is NAME=FOLDER.")
    names = [*models, *([ENSEMBLE] if set(ENSEMBLED) <= set(models) else [])]
    folders = [folder_name(name).casefold() for name in names]
    for name, folder_of_name in zip(names, folders, strict=True):
        if not name or folders.count(folder_of_name) > 1:
            raise UserError(f"the name {name!r} is too like another model's to get a folder of its own.")
    if "all" in terms.folds and not terms.test:
        raise UserError("fold all trains on every case, and leaves none to score. Add --test SOURCE.")
    if "all" in terms.folds and len(terms.folds) > 1:
        raise UserError("give either fold all or numbered folds.")


class Planner:
    """Checks the cases on construction, and then makes each model's entry."""

    def __init__(self, terms: Terms, work: Path) -> None:
        self.dataset = Dataset(terms.dataset, work)
        self.terms, self.work = terms.model_copy(update={"dataset": self.dataset.name}), work
        self.splits = self._splits()
        self._data = cache(lambda plans, name: self.dataset.data(self.dataset.plans(plans), name))

        self.held_out: list[tuple[list[Fold], dict[str, str]]]  # folds, and the contents of their cases
        scored = trained = self.dataset.cohort
        if terms.test:
            scored = read_cohort(
                terms.test,
                self.dataset.roles,
                terms.scheme,
                work / "test-scans.json",
                content_check=terms.skull_check,
            )
            patient_ids = get_patient_ids(self.dataset.preprocessed, trained.digests | scored.digests)
            refuse_if_any(
                [*leaks.overlaps(trained.digests, scored.digests, patient_ids)],
                f"{terms.test} is no test set.",
            )
            self.held_out = [(list(self.splits), scored.contents)]
        else:
            self.held_out = [
                ([fold], {case: scored.contents[case] for case in sorted(split["val"])})
                for fold, split in self.splits.items()
            ]
        self.scoring = Scoring(
            source=scored.source,
            reference=scored.reference,
            scheme=terms.scheme,
            # One for all, or a fold that happens to lack an edition would have other definitions.
            track=terms.track or _track([Case(name) for name in scored.digests]),
            skull_check=terms.skull_check and terms.test is not None,  # a dataset is like itself
        )

    def _splits(self) -> dict[Fold, Split]:
        digests = self.dataset.cohort.digests
        if self.terms.folds == ["all"]:
            return {"all": {"train": sorted(digests), "val": sorted(digests)}}
        file, known = self.dataset.preprocessed / SPLITS, self.dataset.splits()
        for fold in self.terms.folds:
            check_fold_index(fold, known, file)
        splits: dict[Fold, Split] = {
            fold: {side: known[int(fold)][side] for side in SIDES}
            for fold in self.terms.folds or range(len(known))
        }
        self.terms.folds = list(splits)
        leaks.check_splits(splits, digests, file)
        check_all_cases_listed(known, digests, file)
        return splits

    def entries(self, models: Mapping[str, Path | None]) -> list[Entry]:
        brought = {name: self._brought(name, folder) for name, folder in models.items() if folder}
        entries = {name: brought.get(name) or self._named(name, MODELS[name]) for name in models}
        if all(name in entries and name not in brought for name in ENSEMBLED):
            entries[ENSEMBLE] = self._ensemble([entries[name] for name in ENSEMBLED])
        return list(entries.values())

    def _named(self, name: str, model: Model) -> Entry:
        plans, called, configuration = model.configure(self.dataset.plans, self.terms.small)
        kind = METHODS[configuration[SECTION]["method"]]
        data = self._data(plans["plans_name"], called)
        trainings, predictions, sections = [], [], []
        for seed in range(self.terms.seeds):
            seeded = configuration | {SECTION: configuration[SECTION] | self.terms.settings(seed)}
            settings = resolved_settings(seeded, kind, self.dataset.description)
            section = settings.model_dump(mode="json")
            predicting = {key: section[key] for key in sorted(kind.PREDICTION_KEYS)} | model.prediction
            key = key_of(
                [
                    model.trainer,
                    configuration | {SECTION: select_hashed_settings(settings)},
                    self.terms.device,
                ],
                [plans[entry] for entry in _DECIDE_A_MODEL],
                [self.dataset.description, self.dataset.cohort.contents, data],
                self.dataset.splits() if self.terms.folds != ["all"] else None,
            )
            run = self._publish(model, plans, key, called, configuration | {SECTION: section})
            folder = self.dataset.results / f"{run.trainer}__{run.plans}__{run.configuration}"
            title = name + f", seed {seed}" * (self.terms.seeds > 1)
            trainings.append(self._trainings(title, run, folder))
            predictions.append(self._predictions(title, [Member(model=folder, settings=predicting)]))
            sections.append(section | predicting)
        return Entry(
            name=name,
            about=model.about,
            configuration=configuration | {SECTION: sections[0]},
            trainings=trainings,
            predictions=predictions,
        )

    def _publish(self, model: Model, plans: Json, key: str, called: str, configuration: Json) -> Run:
        """Plans of its own give each run its own results folder, and no later `configure` reaches them."""
        name = f"Benchmark_{key}"
        path = self.dataset.preprocessed / f"{name}.json"
        if not path.exists():
            write_json(path, plans | {"plans_name": name, "configurations": {called: configuration}})
        return Run(dataset=self.dataset.name, trainer=model.trainer, plans=name, configuration=called)

    def _brought(self, name: str, folder: Path) -> Entry:
        leaks.check_brought(folder, self.dataset, self.splits)
        plans = read_json(folder / "plans.json")
        called = plans.get(SECTION, {}).get("configuration") or folder.name.rpartition("__")[2]
        configuration = inherited(plans, called) if called in plans["configurations"] else {}
        # A stock trainer ignores any section in its plans, and its results have no top-level one.
        section = configuration.get(SECTION, {}) if SECTION in plans else {}
        axes = _read_mirror_axes(find_final_checkpoint(folder, next(iter(self.splits))), section)
        return Entry(
            name=name,
            about=f"Trained beforehand: {folder.name}",
            configuration=configuration | {SECTION: section | {"mirror_axes": axes}},
            trainings=[self._trainings(name, None, folder)],
            predictions=[self._predictions(name, [Member(model=folder, settings={})], plans)],
        )

    def _ensemble(self, parts: Sequence[Entry]) -> Entry:
        seeds = range(self.terms.seeds)
        return Entry(
            name=ENSEMBLE,
            about=f"The mean of {' and '.join(ENSEMBLED)}, at the cost of both",
            trainings=[[job for part in parts for job in part.trainings[seed]] for seed in seeds],
            predictions=[
                self._predictions(
                    ENSEMBLE + f", seed {seed}" * (len(seeds) > 1),
                    [part.predictions[seed][0].members[0] for part in parts],
                )
                for seed in seeds
            ],
        )

    def _trainings(self, title: str, run: Run | None, model: Path) -> list[Training]:
        return [
            Training(
                title=f"{'train' if run else 'read'} {title}, fold {fold}",
                folder=self.work / f"train-{key_of(model, fold)}",
                device=self.terms.device,
                run=run,
                model=model,
                fold=fold,
                split=split,
            )
            for fold, split in self.splits.items()
        ]

    def _predictions(self, title: str, members: list[Member], plans: Json | None = None) -> list[Prediction]:
        shared = (
            [member.model_dump() for member in members],
            plans,
            self.scoring.model_dump(),
            self.terms.device,
        )
        return [
            Prediction(
                title=f"predict {title}, {'test set' if self.terms.test else f'fold {folds[0]}'}",
                folder=self.work / f"predict-{key_of(shared, folds, contents)}",
                device=self.terms.device,
                members=members,
                folds=folds,
                cases=list(contents),
                scoring=self.scoring,
            )
            for folds, contents in self.held_out
        ]


def _read_mirror_axes(path: Path, section: Json) -> list[int]:
    from nnunet_ext.checkpoint_files import read_checkpoint, resolve_mirror_axes  # loads torch

    return list(
        resolve_mirror_axes(section.get("mirror_axes"), read_checkpoint(path, "Choose other --folds."))
    )
