"""Adjusts nnU-Net's data path: other augmentation where a recipe asks, and no wasted cores on a CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import ImageOnlyTransform
from batchgeneratorsv2.transforms.spatial.mirroring import MirrorTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from torch import Tensor

from nnunet_ext.training.augmentation.pipeline import SHADING_PROBABILITY
from nnunet_ext.training.augmentation.transforms import add_shading

WORKERS_VARIABLE = "nnUNet_n_proc_DA"
CACHE_BYTES = 1 << 30


@contextmanager
def loading_in_process() -> Iterator[None]:
    """On a CPU the step needs every core, and workers would stall its threads. A user's own count stands."""
    chosen = WORKERS_VARIABLE in os.environ
    os.environ.setdefault(WORKERS_VARIABLE, "0")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[WORKERS_VARIABLE]


def loads_in_process() -> bool:
    return os.environ.get(WORKERS_VARIABLE) == "0"


class _SlicedByCopy(np.ndarray):
    """nnU-Net augments a crop in place, which must not reach the case that it was cut from."""

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index].copy()


class CachedCases:
    """An nnU-Net dataset that keeps its first cases unpacked: a small patch costs less than its unpacking."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.cases: dict[str, tuple] = {}
        self.room = CACHE_BYTES

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "dataset"), name)

    def load_case(self, identifier: str) -> tuple:
        """The image, the mask and the previous stage's mask; in nnU-Net 2.8 also the properties."""
        if identifier in self.cases:
            return self.cases[identifier]
        case = self.dataset.load_case(identifier)
        if self.room <= 0:
            return case
        arrays = [None if array is None else np.array(array[:]).view(_SlicedByCopy) for array in case[:3]]
        self.room -= sum(array.nbytes for array in arrays if array is not None)
        return self.cases.setdefault(identifier, (*arrays, *case[3:]))


def with_mirroring(transforms: ComposeTransforms, axes: tuple[int, ...]) -> ComposeTransforms:
    return ComposeTransforms([MirrorTransform(allowed_axes=axes), transforms])


class Shading(ImageOnlyTransform):
    """`add_shading`, for a subclass that builds on nnU-Net's transforms."""

    def __init__(self, deviation: float) -> None:
        self.deviation = deviation

    def _apply_to_image(self, img: Tensor, **params: Any) -> Tensor:
        return add_shading(img[None], self.deviation)[0] if torch.rand(()) < SHADING_PROBABILITY else img
