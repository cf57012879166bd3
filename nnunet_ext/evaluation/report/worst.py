"""The cases with the lowest Dice, with pictures where their files can still be found."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from nnunet_ext.brats.cases import find_cases
from nnunet_ext.brats.schemes import MASK_SCHEMES, Scheme, read_mask_scheme
from nnunet_ext.brats.sequences import T1CE, channels_of
from nnunet_ext.brats.volumes import Volume, read_mask, read_volume
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.comparison import Comparison
from nnunet_ext.evaluation.masks import description_of
from nnunet_ext.evaluation.overlay import draw_overlays
from nnunet_ext.evaluation.tables import Table
from nnunet_ext.files import read_json

COUNT = 5


class WorstCase(NamedTuple):
    name: str
    dice: dict[str, float]  # by model, the mean over regions
    overlay: Figure | None


def worst_cases(comparison: Comparison) -> list[WorstCase]:
    regions = comparison.first.regions
    dice = {
        case: {
            model: sum(table.numbers["dice"][case, region] for region in regions) / len(regions)
            for model, table in comparison.tables.items()
        }
        for case in sorted(comparison.first.cases)
    }
    lowest = sorted(dice, key=lambda case: sum(dice[case].values()))[:COUNT]
    return [WorstCase(case, dice[case], _overlay(comparison, case)) for case in lowest]


def _overlay(comparison: Comparison, case: str) -> Figure | None:
    try:
        reference = _mask(comparison.first, case, "reference")
        predictions = {model: _mask(table, case, "prediction") for model, table in comparison.tables.items()}
        return draw_overlays(
            read_volume(_t1ce(reference[0].path, case)), {"(reference)": reference} | predictions
        )
    except (UserError, LookupError):  # tables travel without their images; the page says so
        return None


def _mask(table: Table, case: str, side: str) -> tuple[Volume, Scheme]:
    row = table.rows[case, "WT"]
    path = table.path.parent / row[f"{side}_file"]
    scheme = MASK_SCHEMES.get(row[f"{side}_scheme"]) or read_mask_scheme(
        read_json(description_of(path) or path)
    )
    return read_mask(path)[0], scheme


def _t1ce(mask: Path, case: str) -> Path:
    """In an nnU-Net dataset by its channel number; in a download, beside the mask."""
    if mask.parent.name.startswith("labels") and (description := description_of(mask)):
        dataset = read_json(description)
        (channel,) = channels_of([T1CE], dataset["channel_names"], "")
        images = mask.parent.with_name(mask.parent.name.replace("labels", "images"))
        return images / f"{case}_{channel:04d}{dataset['file_ending']}"
    return {found.name: found for found in find_cases([mask.parent])[0]}[case].file(T1CE)
