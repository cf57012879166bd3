"""From scans to a mask, with any nnU-Net models."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from nnunet_ext import hardware
from nnunet_ext.brats.background import zero_constant_background
from nnunet_ext.brats.cases import Case, open_cases
from nnunet_ext.brats.content_checks import check_scan_content
from nnunet_ext.brats.names import ENDING, is_hidden, name_and_role, stem_of
from nnunet_ext.brats.scans import read_scans
from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.brats.sequences import SEQUENCES, T1, sequence_named
from nnunet_ext.brats.volumes import Volume
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.overlap import Box, bounding_box
from nnunet_ext.files import Json
from nnunet_ext.inference import cleanup
from nnunet_ext.inference.frame import READERS, Frame
from nnunet_ext.inference.labels import Labels, common_labels
from nnunet_ext.inference.model import Model
from nnunet_ext.inference.orientation import find_training_orientations
from nnunet_ext.inference.plausibility import check_scans
from nnunet_ext.inference.resampling import DeviceResampling
from nnunet_ext.inference.rim import find_rim
from nnunet_ext.inference.segmentation import Segmentation
from nnunet_ext.networks.diffusion import fusion
from nnunet_ext.settings.plans import check_keys

PathName = str | PathLike[str]
PAPER_ET_SAMPLES = 5


@dataclass(frozen=True)
class Prepared:
    """A case that has been read, checked and preprocessed for each model."""

    scans: dict[str, Volume]
    box: Box
    frames: dict[Model, Frame]
    empty: np.ndarray  # within `box`, the voxels where every sequence is background
    rim_voxel_count: int


class Worker(NamedTuple):
    device: torch.device
    models: dict[Model, Model]  # each of the predictor's, and its copy on `device`
    options: dict[str, bool]


class Predictor:
    """Loads its models once. The options are those of `nnunet-ext predict`; see docs/predict.md.

    Example:
        >>> predictor = Predictor("results/nnUNetTrainer__nnUNetPlans__3d_fullres", folds=[0], preset="fast")
        >>> segmentation = predictor.predict("BraTS2021_00495")
        >>> segmentation.save("BraTS2021_00495.nii.gz")
    """

    def __init__(
        self,
        models: PathName | Sequence[PathName],
        *,
        folds: Sequence[int | str] | None = None,
        checkpoint: str = "checkpoint_final.pth",
        preset: Literal["exact", "fast"] = "exact",
        refine: PathName | None = None,
        settings: Mapping[str, Any] | None = None,
        scheme: str | None = None,
        min_component_mm3: float = 0,
        min_et_mm3: float = 0,
        uncertainty: bool = False,
        skull_check: bool = True,
        content_check: bool = True,
        device: str | torch.device | None = None,
        show_progress: bool = False,
    ) -> None:
        folders = as_paths(models)
        if not folders or preset not in ("exact", "fast") or scheme not in (None, *SCHEMES):
            raise UserError(
                f"give a model, the preset exact or fast, and no scheme but {', '.join(SCHEMES)}."
            )
        if not all(0 <= size < math.inf for size in (min_component_mm3, min_et_mm3)):
            raise UserError("the smallest component and the smallest ET are volumes in mm³, from 0 up.")
        self.device, self.preset = hardware.choose_device(device), preset
        # `predict_cases` shares the cases among these.
        uses_all_gpus = self.device == torch.device("cuda") and torch.cuda.device_count() > 1
        self.devices = [self.device]
        if uses_all_gpus:
            self.devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        self.min_component_mm3, self.min_et_mm3 = min_component_mm3, min_et_mm3
        self.uncertainty, self.skull_check, self.content_check = uncertainty, skull_check, content_check
        self.skipped_checks = ["skull"] * (not skull_check) + ["content"] * (not content_check)
        self._options = {"fast": preset == "fast", "show_progress": show_progress}

        load = cache(lambda folder: Model(folder, folds, checkpoint, dict(settings or {}), self.device))
        self.members = [load(folder.resolve()) for folder in folders]
        self.refiner = load(Path(refine).resolve()) if refine else None
        self.models = list(dict.fromkeys(filter(None, [*self.members, self.refiner])))
        check_keys(settings or {}, {key for model in self.models for key in model.settings.PREDICTION_KEYS})
        labels = common_labels([model.labels for model in self.members])
        self.labels = labels.in_scheme(SCHEMES[scheme]) if scheme else labels
        self._has_chosen_scheme = scheme is not None
        self._orientations = {
            model: find_training_orientations(model.folder, model.plans.plans, model.dataset)
            for model in self.models
        }
        if self.refiner and not self.refiner.samples:
            raise UserError(f"--refine takes a model of DiffusionTrainer, and {refine} is none.")
        if (self.refiner or min_et_mm3) and self.labels.scheme is None:
            raise UserError(f"the labels {list(self.labels.names)} do not say which output is ET.")

    def find_edition_labels(self, case: str) -> Labels | None:
        """The labels of the edition that the name `case` shows, if `scheme` is unset and they differ."""
        return None if self._has_chosen_scheme else self.labels.find_edition(case)

    def describe_dataset(self, labels: Labels) -> Json:
        """The dataset.json for masks with `labels`."""
        channels = dict(enumerate(self.members[0].roles))
        return {"channel_names": channels, **labels.description, "file_ending": ENDING}

    def list_warnings(self) -> list[str]:
        return [
            f"The axis order that {model.folder.name} was trained on is unknown, so scans cannot be "
            "reoriented and must be stored in that order. A training mask in its fold_0/validation tells it."
            for model, orientations in self._orientations.items()
            if not orientations
        ]

    @property
    def channels(self) -> list[str] | None:
        """What the numbers in CASE_0000.nii.gz stand for, unless the models disagree."""
        first, *others = (model.roles for model in self.models)
        return None if any(roles != first for roles in others) else first

    @property
    def roles(self) -> list[str]:
        """The sequences that the models need. Results lie on the grid of the first."""
        needed = dict.fromkeys(role for model in self.models for role in model.roles)
        return sorted(needed, key=lambda role: role != T1)

    def describe(self) -> Json:
        """All that decides a mask, apart from the scans."""
        described = {model: model.describe() for model in self.models}
        for model, orientations in self._orientations.items():
            if orientations and not READERS[model.plans.plans["image_reader_writer"]]:
                described[model]["orientations"] = orientations
        return {
            "models": [described[model] for model in self.members],
            "refine": self.refiner and described[self.refiner],
            "preset": self.preset,
            "min_component_mm3": float(self.min_component_mm3),
            "min_et_mm3": float(self.min_et_mm3),
            "values": dict(zip(self.labels.names, self.labels.values, strict=True)),
            "labels": self.labels.description["labels"],
        }

    def predict(self, source: PathName | Mapping[str, PathName]) -> Segmentation:
        """One case: its folder or archive, or its files by sequence, as in `{"t1": ..., "flair": ...}`."""
        for message in self.list_warnings():
            warnings.warn(message, stacklevel=2)
        if isinstance(source, Mapping):
            return self.infer(self.prepare(case_of_files(source)))()
        with open_cases([Path(source)], self.channels) as (cases, _):
            if len(cases) != 1:
                raise UserError(f"{source} holds {len(cases)} cases. For several, use predict_cases.")
            return self.infer(self.prepare(cases[0]))()

    def start_workers(self, case_count: int) -> list[Worker]:
        """One for each device that `case_count` cases can keep busy."""
        devices = self.devices[: max(1, case_count)]
        workers = [Worker(self.device, {model: model for model in self.models}, self._options)]
        if len(devices) > 1:  # a terminal has room for one progress bar
            options = self._options | {"show_progress": False}
            workers = [
                Worker(device, {model: model.replicate(device) for model in self.models}, options)
                for device in devices
            ]
        for worker in workers if self.preset == "exact" else ():
            for model in worker.models.values():
                model.compile_if_worthwhile(case_count // len(workers))
        return workers

    # The three stages of a prediction, which may overlap for different cases. Only `infer` runs networks.

    def prepare(self, case: Case) -> Prepared:
        scans = read_scans(case, self.roles)
        # nnU-Net normalises within the non-zero voxels only if its training scans were stripped.
        stripped = [model for model in self.models if any(model.configuration.use_mask_for_norm)]
        if stripped and not self.skull_check:
            scans = {role: zero_constant_background(scan) for role, scan in scans.items()}
        # nnU-Net crops to this box too, but only after costly passes over the whole.
        box = bounding_box(*(scan.voxels != 0 for scan in scans.values()))
        for model in stripped:
            cropped = _crop_scans({role: scans[role] for role in model.roles}, box)
            check_scans(cropped, model.plans.plans, lenient=not self.skull_check)
        if self.content_check:
            check_scan_content(scans)
        if any(model.configuration.preprocessor_name != "DefaultPreprocessor" for model in self.models):
            box = (slice(None),) * 3
        boxed, rim_voxel_count = _crop_scans(scans, box), 0
        if stripped and self.skull_check:
            rim = find_rim([scan.voxels for scan in boxed.values()])
            if rim_voxel_count := int(np.count_nonzero(rim)):
                boxed = {role: replace(scan, voxels=scan.voxels * ~rim) for role, scan in boxed.items()}
        frames = {model: self._build_frame(model, boxed) for model in self.models}
        empty = np.logical_and.reduce([scan.voxels == 0 for scan in boxed.values()])
        return Prepared(scans, box, frames, empty, rim_voxel_count)

    def _build_frame(self, model: Model, scans: Mapping[str, Volume]) -> Frame:
        channels = [scans[role] for role in model.roles]
        return Frame(
            channels,
            model.plans,
            DeviceResampling(model.configuration, self.device),
            model.dataset,
            self._orientations[model],
        )

    def infer(self, case: Prepared, worker: Worker | None = None) -> Callable[[], Segmentation]:
        """Runs the networks, and returns the last stage."""
        worker = worker or self.start_workers(0)[0]
        logits = {m: worker.models[m].logits(case.frames[m], **worker.options) for m in set(self.members)}
        combined = cache(partial(self._combine, case, logits))
        if self.refiner:
            self._refine(case, worker, self.refiner, combined()[0])
        samplers = [model for model in filter(None, [self.refiner, *self.members]) if model.samples]
        if self.uncertainty and samplers:
            probabilities, maps = combined()
            mean, square = self._sample_et(case, worker, samplers[0], probabilities, PAPER_ET_SAMPLES)
            maps |= {"et_mean": mean, "et_variance": (square - mean**2).clip(min=0)}
        return lambda: self._finish(case, *combined())

    def _combine(self, case: Prepared, logits: Mapping[Model, torch.Tensor]) -> tuple[np.ndarray, Json]:
        """The members' mean probabilities on the scans' grid, and how far the members disagree."""
        each = [
            model.labels.converted(model.probabilities(case.frames[model], logits[model]), self.labels)
            for model in self.members
        ]
        if self.labels.scheme or set(self.roles) <= set(SEQUENCES):  # in CT, 0 is water
            for probabilities in each:
                self.labels.clear(probabilities, case.empty)
        mean = np.mean(each, axis=0) if len(each) > 1 else each[0]
        self.labels.nest(mean)
        if self.uncertainty and len(each) > 1:
            return mean, {"disagreement": np.std(each, axis=0).max(0)}
        return mean, {}

    def _sample_et(
        self, case: Prepared, worker: Worker, model: Model, probabilities: np.ndarray, samples: int
    ) -> np.ndarray:
        tumour = np.isin(self.labels.paint(probabilities), self.labels.regions()["WT"])
        return worker.models[model].et_moments(case.frames[model], tumour, samples, **worker.options)

    def _refine(self, case: Prepared, worker: Worker, refiner: Model, probabilities: np.ndarray) -> None:
        et_mean = torch.from_numpy(self._sample_et(case, worker, refiner, probabilities, 1)[0])
        before, exclusive = torch.from_numpy(probabilities), self.labels.exclusive
        logits = before.log() if exclusive else before.logit()
        fused = fusion.fuse(logits, self.labels.names, et_mean, refiner.diffusion.design.et_weight)
        before.copy_(fused.softmax(0) if exclusive else fused.sigmoid())

    def _finish(self, case: Prepared, probabilities: np.ndarray, maps: Json) -> Segmentation:
        grid = case.scans[self.roles[0]]
        if self.uncertainty:
            maps["entropy"] = self.labels.entropy(probabilities)
        voxel_mm3 = grid.spacing.prod()
        if self.min_component_mm3:
            cleanup.drop_small_components(probabilities, self.labels, self.min_component_mm3 / voxel_mm3)
        if self.min_et_mm3:
            cleanup.drop_small_et(probabilities, self.labels, self.min_et_mm3 / voxel_mm3)
        return Segmentation(grid, self.labels, case.box, probabilities, maps)


def _crop_scans(scans: Mapping[str, Volume], box: Box) -> dict[str, Volume]:
    return {role: replace(scan, voxels=scan.voxels[box]) for role, scan in scans.items()}


def as_paths(names: PathName | Sequence[PathName]) -> list[Path]:
    return [Path(names)] if isinstance(names, str | PathLike) else [Path(name) for name in names]


def case_of_files(files: Mapping[str, PathName], name: str | None = None) -> Case:
    """Without a name, the case takes that of its first file, less the sequence."""
    paths = {sequence_named(role) or role: Path(path) for role, path in files.items()}
    if len(paths) < max(1, len(files)):
        raise UserError(f"give one file for each sequence, not {list(files)}.")
    for role, path in paths.items():
        if (named := name_and_role(path)) and named[1] != role:
            raise UserError(
                f"{path} was given as the {role}, but its name says {named[1]}. Swap or rename it."
            )
    first = next(iter(paths.values()))
    name = name or (name_and_role(first) or [stem_of(first)])[0]
    if Path(name).name != name or is_hidden(name):
        raise UserError(f"{name!r} cannot be the name of a mask's file.")
    return Case(name, {role: [path] for role, path in paths.items()})
