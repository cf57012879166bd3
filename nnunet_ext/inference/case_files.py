"""The names and the content of one case's output files."""

import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_ext.brats.names import ENDING
from nnunet_ext.brats.sequences import T1CE
from nnunet_ext.brats.volumes import Volume, read_mask
from nnunet_ext.evaluation.overlay import draw_overlays
from nnunet_ext.files import atomic
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.inference.segmentation import Segmentation

PREVIEWS, PROBABILITIES, UNCERTAINTY = "previews", "probabilities", "uncertainty"


def write_prediction(
    directory: Path,
    case: str,
    segmentation: Segmentation,
    scans: Mapping[str, Volume],
    extras: Collection[str],
) -> None:
    """Writes the mask, its preview, and the maps of each of `extras`: PROBABILITIES and UNCERTAINTY."""
    for extra in extras:
        for name, voxels in getattr(segmentation, extra).items():
            segmentation.save(_make_parent(directory / _format_map_name(extra, case, name)), voxels)
    if scheme := segmentation.labels.scheme:
        mask = replace(segmentation.grid, voxels=segmentation.mask)
        figure = draw_overlays(scans.get(T1CE, segmentation.grid), {case: (mask, scheme)})
        with atomic(_make_parent(directory / PREVIEWS / f"{case}.png")) as temporary_path:
            figure.savefig(temporary_path, dpi=120)
    segmentation.save(directory / (case + ENDING))


def write_edition_mask(source: Path, target: Path, case: str, predictor: Predictor) -> None:
    """Copies the mask in `source` to `target` with the values of the case's edition, where those differ."""
    if edition := predictor.find_edition_labels(case):
        assert predictor.labels.scheme and edition.scheme
        mask, _ = read_mask(source / (case + ENDING))
        table = np.zeros(256, np.uint8)
        table[list(predictor.labels.values)] = edition.values
        with atomic(_make_parent(target / edition.scheme.name / (case + ENDING))) as temporary_path:
            mask.save(temporary_path, table[mask.voxels])


def write_stock_probabilities(source: Path, target: Path, case: str, predictor: Predictor) -> None:
    """Converts the probability maps in `source` to the CASE.npz and CASE.pkl that nnUNetv2_ensemble reads."""
    if names := predictor.labels.get_stock_output_names():
        # The model's own reader gives the axis order and the properties that the stock predictor stores.
        reader = predictor.members[0].plans.image_reader_writer_class()
        maps = [str(source / _format_map_name(PROBABILITIES, case, name)) for name in names]
        probabilities, properties = reader.read_images(maps)
        with atomic(target / f"{case}.npz") as temporary_path:
            np.savez_compressed(temporary_path, probabilities=probabilities)
        with atomic(target / f"{case}.pkl") as temporary_path:
            temporary_path.write_bytes(pickle.dumps(properties))


def _format_map_name(extra: str, case: str, output_name: str) -> str:
    return f"{extra}/{case}_{re.sub(r'\W+', '_', output_name)}{ENDING}"


def _make_parent(path: Path) -> Path:
    path.parent.mkdir(exist_ok=True)
    return path
