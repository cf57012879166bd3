"""The axis order that a model was trained on, which nnU-Net's plans do not record."""

import os
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import nibabel as nib

from nnunet_ext import paths
from nnunet_ext.brats.volumes import read_affine
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, read_json
from nnunet_ext.inference.frame import READERS

MAX_HEADERS = 200  # for each directory


def find_training_orientations(model_directory: Path, plans: Json, dataset: Json) -> list[str]:
    """Axis codes such as "LPS", the most frequent first; empty if no training case's header is left."""
    if READERS[plans["image_reader_writer"]]:
        return ["RAS"]
    directories = sorted(model_directory.glob("fold_*/validation"))
    for variable, name in ((paths.PREPROCESSED, "gt_segmentations"), (paths.RAW, "labelsTr")):
        if os.environ.get(variable):
            root = paths.root(variable) / plans["dataset_name"]
            with suppress(UserError):
                if read_json(root / "dataset.json") == dataset:  # another dataset may have the same name
                    directories.append(root / name)
    counts = Counter[str]()
    for directory in directories:
        for path in islice(sorted(directory.glob(f"*{dataset['file_ending']}")), MAX_HEADERS):
            with suppress(UserError):
                counts["".join(nib.aff2axcodes(read_affine(path)))] += 1
    return [codes for codes, _ in counts.most_common()]
