"""Turns a batch of crops into the network's input and targets, with nnU-Net's probabilities and ranges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_ext.files import Json
from nnunet_ext.training.augmentation import transforms
from nnunet_ext.training.augmentation.crops import OUTSIDE_LABEL
from nnunet_ext.training.augmentation.transforms import copy_to_device

SHADING_PROBABILITY = 0.6


@dataclass(frozen=True)
class Pipeline:
    """Parameters are drawn on the host, from NumPy's global generator, so no branch waits for the device."""

    patch_size: Sequence[int]
    target_scales: Sequence[Sequence[float]] | None  # for deep supervision
    regions: Sequence[Any] | None  # each a label or a list of labels
    changes_intensities: bool = False
    is_dummy_2d: bool = False
    mirror_axes: Sequence[int] = ()
    masked_channels: Sequence[int] = ()  # set to 0 outside the case's non-zero voxels
    shading: float = 0

    def __call__(self, crops: Json) -> Json:
        """`crops` is a batch of `CropLoader`, with its images and label maps on the device."""
        images, label_maps = self._extract_patches(crops)
        if self.changes_intensities:
            self._change_intensities(images)
        for axis in self.mirror_axes:
            is_mirrored = np.random.uniform(size=len(images)) < 0.5
            for tensor in (images, label_maps):
                _apply_where(is_mirrored, tensor, partial(torch.flip, dims=[axis + 2]))
        if self.masked_channels:
            is_outside = label_maps[:, 0] == OUTSIDE_LABEL
            for channel in self.masked_channels:
                images[:, channel].masked_fill_(is_outside, 0)
        if self.shading:
            is_shaded = np.random.uniform(size=len(images)) < SHADING_PROBABILITY
            _apply_where(is_shaded, images, partial(transforms.add_shading, deviation=self.shading))
        return {
            "data": images,
            "target": self._build_targets(label_maps.clamp_(min=0)),
            "keys": crops["keys"],
        }

    def _extract_patches(self, crops: Json) -> list[Tensor]:
        dims, parts = len(self.patch_size), []
        for name in filter(crops.__contains__, ("plain", "warped")):
            images, label_maps = (tensor[:, :, 0] if dims == 2 else tensor for tensor in crops[name])
            if name == "warped":
                theta = copy_to_device(crops["theta"][:, -dims:, -dims - 1 :], images.device)
                images, label_maps = transforms.warp(
                    images, label_maps, theta, self.patch_size, crops["labels"]
                )
            parts.append((images, label_maps))
        if len(parts) == 1:
            return [tensor.contiguous() for tensor in parts[0]]
        order = copy_to_device(crops["order"], images.device)
        return [torch.cat(pair).index_select(0, order) for pair in zip(*parts, strict=True)]

    def _change_intensities(self, images: Tensor) -> None:
        batch_size, channels, *size = images.shape
        rows, row_count, uniform = images.view(-1, *size), batch_size * channels, np.random.uniform
        scales = uniform(0.5, 1, (row_count, 1)).repeat(len(size), axis=1)
        if self.is_dummy_2d:
            scales[:, 0] = 1
        # The probability for a sample, that for each of its channels, the transform, and its parameters.
        for probability, channel_probability, transform, parameters in (
            (0.1, 1, transforms.add_noise, uniform(0, 0.1, batch_size).repeat(channels)),
            (0.2, 0.5, transforms.blur, uniform(0.5, 1, (row_count, len(size)))),
            (0.15, 1, transforms.scale_brightness, _draw_around_one(0.75, 1.25, row_count)),
            (0.15, 1, transforms.scale_contrast, _draw_around_one(0.75, 1.25, row_count)),
            (0.25, 0.5, transforms.reduce_resolution, scales),
            (0.1, 1, transforms.apply_inverted_gamma, _draw_around_one(0.7, 1.5, row_count)),
            (0.3, 1, transforms.apply_gamma, _draw_around_one(0.7, 1.5, row_count)),
        ):
            is_selected = (uniform(size=batch_size) < probability).repeat(channels)
            is_selected &= uniform(size=row_count) < channel_probability
            _apply_where(is_selected, rows, transform, parameters[is_selected])

    def _build_targets(self, label_maps: Tensor) -> Tensor | list[Tensor]:
        target = label_maps
        if self.regions is not None:
            masks = [[label_maps == int(label) for label in np.atleast_1d(region)] for region in self.regions]
            target = torch.cat([reduce(torch.logical_or, parts) for parts in masks], dim=1)
        if self.target_scales is None:
            return target
        values, sizes = target.float(), np.round(np.multiply(self.patch_size, self.target_scales)).astype(int)
        return [
            target
            if size == list(self.patch_size)
            else F.interpolate(values, size, mode="nearest-exact").to(target)
            for size in sizes.tolist()
        ]


def _apply_where(is_selected: np.ndarray, tensor: Tensor, transform: Callable, *arguments: object) -> None:
    """Replaces the selected entries along the first axis of `tensor` by their transform."""
    if is_selected.any():
        index = copy_to_device(np.flatnonzero(is_selected), tensor.device)
        tensor.index_copy_(0, index, transform(tensor.index_select(0, index), *arguments))


def _draw_around_one(low: float, high: float, count: int) -> np.ndarray:
    """Uniform from `low` to 1 or, as often, from 1 to `high`."""
    ends = np.random.choice([low, high], count)
    return 1 + (ends - 1) * np.random.uniform(size=count)
