"""Finds one side's masks, and what their values mean."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.cases import Case, find_empty_cases, group_files
from nnunet_ext.brats.descriptions import DESCRIPTION, description_of
from nnunet_ext.brats.editions import infer_schemes
from nnunet_ext.brats.leftovers import is_other_mask
from nnunet_ext.brats.names import MASK, UNSUPPORTED_IMAGE, list_name_prefixes, name_and_role, stem_of
from nnunet_ext.brats.predictions import is_model_output, strip_prediction_affix
from nnunet_ext.brats.schemes import MASK_SCHEMES, Scheme
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.brats.sources import open_sources
from nnunet_ext.brats.volumes import read_mask
from nnunet_ext.errors import UserError, refuse_if_any
from nnunet_ext.parallel import map_cases

__all__ = ["description_of", "downloaded_schemes", "open_masks", "open_predictions"]

_MIN_SEQUENCES = 3  # A_t1 and A_t2 alone may be the masks of two visits


@contextmanager
def open_masks(source: Path, prediction_source: Path | None = None) -> Iterator[dict[str, Case]]:
    """The reference masks by case-folded name, from a file, a directory or an archive. Never a prediction."""
    with _open_files(source, prediction_source) as files:
        cases, _ = group_files(files, SEQUENCES)  # the channels' order does not matter here
        predictions = [path for path in files if is_model_output(path) or strip_prediction_affix(path)]
        references = _among_scans(cases)
        if not references and not _list_scans(cases):
            references = _on_their_own(sorted(set(files) - set(predictions)))
        if not references:
            cause = (
                f"{predictions[-1]} is a model's prediction, and the reference comes first"
                if predictions
                else "none of its scans has one"
            )
            raise UserError(f"{source} holds no reference mask: {cause}.")
        known_cases = {case.name.casefold(): case for case in cases if case.scans} | references
        empty_cases = find_empty_cases(list(known_cases.values()), files, [source])
        refuse_if_any([f"{case}: {case.fault}" for case in empty_cases], "nothing was scored.")
        yield references


@contextmanager
def open_predictions(
    source: Path, reference_source: Path, reference_keys: Collection[str]
) -> Iterator[dict[str, Case]]:
    """The predicted masks by case-folded name. A case with several candidates has all of them as files."""
    with _open_files(source, reference_source) as files:
        cases, _ = group_files(files, SEQUENCES)
        scans = _list_scans(cases)
        other_files = [path for path in files if path not in scans]
        predictions = _among_scans(cases) or _on_their_own(other_files)
        _add_competing_masks(predictions, other_files, reference_keys)
        yield predictions


@contextmanager
def _open_files(source: Path, other_source: Path | None) -> Iterator[list[Path]]:
    """The image files of one side, without those of the other side if that is nested in it."""
    if (source / "labelsTr").is_dir():
        source = source / "labelsTr"
    with open_sources([source]) as (files, damaged):
        refuse_if_any(list(damaged.values()), "nothing was scored.")
        if other_source and source.resolve() in (nested := other_source.resolve()).parents:
            resolved = {path: Path(as_packed(path.parent.resolve())) / path.name for path in files}
            files = [path for path in files if not resolved[path].is_relative_to(nested)]
        if not files:
            raise UserError(f"{source} holds no .nii or .nii.gz file of its own, nor NRRD or MHA.")
        if (source / DESCRIPTION).is_file():  # below predictions lie maps, and masks of earlier runs
            files = [path for path in files if path.absolute().parent == source.absolute()] or files
        yield files


def _list_scans(cases: list[Case]) -> set[Path]:
    return {path for case in cases if len(case.files) >= _MIN_SEQUENCES for path in case.scans}


def _among_scans(cases: list[Case]) -> dict[str, Case]:
    if not any(case.scans and case.has(MASK) for case in cases):
        return {}
    with_masks = [case for case in cases if case.has(MASK)]
    chosen = [case for case in with_masks if not case.is_held_out] or with_masks
    return {case.name.casefold(): case for case in chosen}


def _on_their_own(files: list[Path]) -> dict[str, Case]:
    masks: dict[str, Case] = {}
    readable_stems = {stem_of(path) for path in files if not UNSUPPORTED_IMAGE.search(path.name)}
    for path in files:
        if not (UNSUPPORTED_IMAGE.search(path.name) and stem_of(path) in readable_stems):
            name = _parse_case_name(path)
            masks.setdefault(name.casefold(), Case(name)).files[MASK].append(path)
    for case in masks.values():
        case.drop_automatic_masks()
    return masks


def _parse_case_name(mask_path: Path) -> str:
    parsed = name_and_role(mask_path)
    return strip_prediction_affix(mask_path) or (
        parsed[0] if parsed and parsed[1] == MASK else stem_of(mask_path)
    )


def _add_competing_masks(
    predictions: dict[str, Case], files: list[Path], reference_keys: Collection[str]
) -> None:
    """`A_seg` may be a copy of the reference, so any label map named after A could be the prediction."""
    owners = {key: case for key, case in predictions.items() if key in reference_keys}
    paired_files = {path for case in owners.values() for path in case.files[MASK]}
    for path in (path for path in files if path not in paired_files):
        name, parsed = _parse_case_name(path), name_and_role(path)
        keys = [*reversed(list_name_prefixes(name)), path.parent.name.casefold()]
        owner = next((owners[key] for key in keys if key in owners), None)
        if (
            not owner
            or not name_and_role(owner.files[MASK][0])
            or strip_prediction_affix(owner.files[MASK][0])
        ):
            continue
        if strip_prediction_affix(path) or not (parsed or is_other_mask(name, owner.name)):
            with suppress(UserError):  # an image or a probability map
                read_mask(path)
                owner.files[MASK].append(path)


def downloaded_schemes(cases: list[Case]) -> dict[str, Scheme]:
    """As `import` infers them, for masks that still have a download's names: tools drop the "seg"."""
    advice = f"Give --scheme ({', '.join(MASK_SCHEMES)})."
    for case in cases:
        if not (name_and_role(mask := case.files[MASK][0]) or case.scans):
            raise UserError(f"no dataset.json says what the values in {mask} mean. {advice}")
    # A file that cannot be read is left for the scoring to report, along with every other problem.
    labels, _ = map_cases(lambda case: (case.name, read_mask(case.file(MASK))[1]), cases, "Reading labels")
    schemes, unsettled = infer_schemes(dict(labels))
    refuse_if_any(unsettled, f"the references' scheme is not settled. {advice}")
    return schemes
