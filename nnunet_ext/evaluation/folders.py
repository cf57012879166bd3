"""Scores a set of predictions against its references."""

from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path

from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.cases import Case
from nnunet_ext.brats.descriptions import stated_schemes
from nnunet_ext.brats.editions import track_of
from nnunet_ext.brats.mask_checks import (
    check_tumor_extent,
    find_binary_masks,
    find_exchanged_labels,
    measure_exposure,
)
from nnunet_ext.brats.names import ARCHIVE, MASK
from nnunet_ext.brats.patients import read_stated_patients
from nnunet_ext.brats.predictions import check_held_out
from nnunet_ext.brats.schemes import MASK_SCHEMES, Scheme
from nnunet_ext.brats.volumes import Volume, read_mask, read_volumes
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.evaluation.lesions import TRACKS
from nnunet_ext.evaluation.masks import downloaded_schemes, open_masks, open_predictions
from nnunet_ext.evaluation.scoring import Definitions, Scores, score_masks
from nnunet_ext.evaluation.surface import Definition
from nnunet_ext.parallel import map_cases


@dataclass(frozen=True)
class ScoredCase:
    name: str
    regions: dict[str, Scores]
    files: tuple[Path, Path]  # the reference, then the prediction
    schemes: tuple[Scheme, Scheme]


@dataclass(frozen=True)
class Evaluation:
    cases: list[ScoredCase]
    definitions: Definitions
    without_reference: list[str]
    without_prediction: list[str]  # empty unless `only_predicted`
    patient_ids: dict[str, str] = field(default_factory=dict)  # by case, where a table states them


def evaluate(
    reference: str | PathLike[str],
    prediction: str | PathLike[str],
    *,
    scheme: str | None = None,
    prediction_scheme: str | None = None,
    track: str | None = None,
    hd95_definition: Definition = "brats",
    nsd_tolerance_mm: float = 1.0,
    only_predicted: bool = False,
    patients: str | PathLike[str] | None = None,
) -> Evaluation:
    """Scores two files, folders or archives, as `nnunet-ext evaluate` does. One error names all bad cases."""
    reference, prediction = Path(reference), Path(prediction)
    with (
        open_masks(reference, prediction) as references,
        open_predictions(prediction, reference, references) as predictions,
    ):
        if all(side.is_file() and not ARCHIVE.search(str(side)) for side in (reference, prediction)):
            predictions = dict(zip(references, predictions.values(), strict=True))
        paired = {key: case for key, case in sorted(references.items()) if key in predictions}
        missing = [case.name for key, case in sorted(references.items()) if key not in paired]
        extra = [case.name for key, case in sorted(predictions.items()) if key not in paired]
        if not paired:
            raise UserError(
                f"no prediction is named like a reference: {_some(missing)} against {_some(extra)}."
            )

        cases = list(paired.values())
        for key in paired:
            check_held_out(predictions[key].files[MASK][0])
        patient_ids = read_stated_patients(
            Path(patients) if patients else None, [case.name for case in cases], _masks(cases).values()
        )
        definitions = Definitions(
            hd95_definition=hd95_definition, nsd_tolerance_mm=nsd_tolerance_mm, track=track or _track(cases)
        )
        ours = stated_schemes(_masks(cases), _named(scheme), "--scheme")
        stated_cases = set(ours)
        ours |= downloaded_schemes([case for case in cases if case.name not in ours])
        theirs = stated_schemes(
            _masks([predictions[key] for key in paired]), _named(prediction_scheme), "--prediction-scheme"
        )
        if scheme is None and len(theirs) < len(paired):
            options = ", ".join(MASK_SCHEMES)
            raise UserError(
                f"no dataset.json describes the values in {prediction}. Give --prediction-scheme ({options})."
            )

        labels: dict[str, set[int]] = {}
        reference_exposures: dict[str, dict[int, float]] = {}
        prediction_exposures: dict[str, dict[int, float]] = {}

        def score(case: Case) -> ScoredCase:
            other = predictions[case.name.casefold()]
            (true, true_labels), (predicted, predicted_labels) = (
                read_mask(c.file(MASK)) for c in (case, other)
            )
            if true.path.samefile(predicted.path) and not reference.samefile(prediction):
                raise UserError(f"the reference {true.path} and its prediction are the same file.")
            schemes = ours[case.name], theirs.get(other.name) or MASK_SCHEMES[str(scheme)]
            schemes[0].check(true_labels, true.path, "See --scheme.")
            schemes[1].check(predicted_labels, predicted.path, "See --prediction-scheme.")
            check_tumor_extent(true, schemes[0], partial(_read_first_scan, case) if case.scans else None)
            reference_exposures[case.name] = measure_exposure(true.voxels)
            if other.name not in theirs:  # it only inherits --scheme
                prediction_exposures[case.name] = measure_exposure(predicted.voxels)
            if case.scans:
                labels[case.name] = true_labels
            regions = score_masks(
                true.voxels, predicted.on_grid_of(true), true.spacing.tolist(), schemes, definitions
            )
            files = Path(as_packed(true.path)), Path(as_packed(predicted.path))
            return ScoredCase(case.name, regions, files, schemes)

        scored, problems = map_cases(score, cases, "Scoring")
        problems += _check_schemes(scored, stated_cases, labels, (reference_exposures, prediction_exposures))
        if missing and not only_predicted:
            problems.append(
                f"{', '.join(missing)}: no prediction. (--only-predicted scores the other cases.)"
            )
        refuse_if_any(problems, "nothing was scored.")
        return Evaluation(scored, definitions, extra, missing, patient_ids)


def _check_schemes(
    scored: list[ScoredCase],
    stated_cases: set[str],
    labels: dict[str, set[int]],
    exposures: tuple[dict[str, dict[int, float]], ...],
) -> list[str]:
    """A line for each group of masks whose content contradicts the scheme that it was read with."""
    lines = []
    for side, option in enumerate(("--scheme", "--prediction-scheme")):
        schemes = {case.name: case.schemes[side] for case in scored}
        side_exposures = {name: exposures[side][name] for name in schemes if name in exposures[side]}
        side_lines = find_exchanged_labels(side_exposures, schemes, () if side else stated_cases)
        if not side:
            side_lines += find_binary_masks(
                {name: labels[name] for name in schemes if name in labels}, schemes
            )
        lines += [f"{line} Give {option}." for line in side_lines]
    if len({tuple(case.regions) for case in scored}) > 1:
        lines.append("some masks have only the whole tumour, and others have all regions. Score them apart.")
    return lines


def _read_first_scan(case: Case) -> Volume:
    path = case.scans[0]
    return read_volumes(path, len(case.stacks.get(path, [path])))[0]


def _masks(cases: list[Case]) -> dict[str, Path]:
    return {case.name: case.files[MASK][0] for case in cases}


def _named(scheme: str | None) -> Scheme | None:
    if scheme is not None and scheme not in MASK_SCHEMES:
        raise UserError(f"there is no scheme {scheme!r}, only {', '.join(MASK_SCHEMES)}.")
    return MASK_SCHEMES[scheme] if scheme else None


def _track(cases: list[Case]) -> str:
    tracks = sorted({track_of(case.name) for case in cases})
    if len({TRACKS[track] for track in tracks}) > 1:
        raise UserError(
            f"the cases are of the tracks {', '.join(tracks)}, which count lesions differently. Give --track."
        )
    return tracks[0]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)
