"""What a trainer iterates over: crops from the workers, copied to the device and augmented there."""

from collections.abc import Iterator
from time import perf_counter
from typing import Self

import torch
from torch import Tensor

from nnunet_ext.files import Json
from nnunet_ext.training.augmentation.pipeline import Pipeline
from nnunet_ext.training.augmentation.transforms import copy_to_device

VOLUME_KEYS = ("plain", "warped")


class AugmentingLoader:
    def __init__(self, crops: Iterator[Json], pipeline: Pipeline, device: torch.device) -> None:
        self.crops, self.pipeline, self.device = crops, pipeline, device
        self.wait_seconds = 0.0  # for the last batch's crops
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        start = perf_counter()
        crops = next(self.crops)
        self.wait_seconds = perf_counter() - start
        volumes = {key: list(map(self._copy_volume, crops[key])) for key in VOLUME_KEYS if key in crops}
        return self.pipeline(crops | volumes)

    def _copy_volume(self, volume: Tensor) -> Tensor:
        """On CUDA, the copy overlaps with the previous step's kernels."""
        if self._copy_stream is None:
            return copy_to_device(volume, self.device)
        with torch.cuda.stream(self._copy_stream):
            tensor = copy_to_device(volume, self.device)
        compute_stream = torch.cuda.current_stream(self.device)
        compute_stream.wait_stream(self._copy_stream)
        tensor.record_stream(compute_stream)
        return tensor
