"""Batched transforms with given parameters. None reads a value back from the device.

The intensity transforms take `rows` (R, *size), each one channel of one sample, and parameters by row.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunet_ext.training.augmentation.crops import OUTSIDE_LABEL

EPSILON = 1e-7
BLUR_WIDTH = 6  # the kernel's length, in standard deviations
SHADING_OFFSET = 0.7  # the deviation of a whole channel's shift, over that of each corner's


def copy_to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def warp(
    images: Tensor, label_maps: Tensor, theta: Tensor, size: Sequence[int], labels: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Interpolates linearly. A voxel takes the label with the largest weight.

    `theta` (B, dims, dims + 1) maps a voxel's offset from the centre of `size` to its index in `images`.
    """
    dims, coordinates = len(size), []
    offsets = torch.meshgrid(
        [torch.arange(n, device=theta.device) - (n - 1) / 2 for n in size], indexing="ij"
    )
    for row, length in zip(theta.unbind(1), images.shape[2:], strict=True):
        *factors, index = row.T.reshape(dims + 1, -1, *[1] * dims)
        for factor, offset in zip(factors, offsets, strict=True):
            index = index.addcmul(factor, offset)
        coordinates.append(index.mul_(2 / length).add_(1 / length - 1))
    grid = torch.stack(coordinates[::-1], dim=-1)
    best_label = label_maps.new_full((len(images), 1, *size), OUTSIDE_LABEL)
    best_weight = 1 - F.grid_sample((label_maps != OUTSIDE_LABEL).float(), grid, align_corners=False)
    for label in labels:
        weight = F.grid_sample((label_maps == label).float(), grid, align_corners=False)
        best_label.masked_fill_(weight > best_weight, label)
        best_weight = best_weight.maximum(weight)
    return F.grid_sample(images, grid, align_corners=False), best_label


def add_noise(rows: Tensor, deviations: np.ndarray) -> Tensor:
    return rows.addcmul(torch.randn_like(rows), _broadcast(deviations, rows))


def scale_brightness(rows: Tensor, factors: np.ndarray) -> Tensor:
    return rows * _broadcast(factors, rows)


def scale_contrast(rows: Tensor, factors: np.ndarray) -> Tensor:
    """Scales around the mean, and keeps the range."""
    flat = rows.flatten(1)
    mean, (low, high) = flat.mean(1, keepdim=True), flat.aminmax(dim=1, keepdim=True)
    return ((flat - mean) * _broadcast(factors, flat) + mean).clamp_(low, high).view_as(rows)


def apply_gamma(rows: Tensor, gammas: np.ndarray) -> Tensor:
    """Keeps the mean and the standard deviation."""
    flat = rows.flatten(1)
    (std, mean), (low, high) = torch.std_mean(flat, 1, keepdim=True), flat.aminmax(dim=1, keepdim=True)
    result = ((flat - low) / (high - low).clamp(min=EPSILON)).pow_(_broadcast(gammas, flat))
    new_std, new_mean = torch.std_mean(result, 1, keepdim=True)
    return result.sub_(new_mean).mul_(std / new_std.clamp(min=EPSILON)).add_(mean).view_as(rows)


def apply_inverted_gamma(rows: Tensor, gammas: np.ndarray) -> Tensor:
    return apply_gamma(-rows, gammas).neg_()


def blur(rows: Tensor, sigmas: np.ndarray) -> Tensor:
    """A Gaussian with `sigmas` (R, dims), reflected at the borders."""
    for axis, sigma in enumerate(sigmas.T, start=1):
        length, radii = rows.shape[axis], (BLUR_WIDTH * sigma + 0.5) // 2
        offsets = np.arange(-int(radii.max()), int(radii.max()) + 1)
        weights = np.exp(-0.5 * (offsets / sigma[:, None]) ** 2) * (abs(offsets) <= radii[:, None])
        reflected = np.pad(np.arange(length), offsets[-1], "reflect")
        sources = reflected[np.arange(length)[:, None] + offsets + offsets[-1]]
        rows = _mix_along_axis(rows, axis, sources, (weights / weights.sum(1, keepdims=True))[:, None])
    return rows


def reduce_resolution(rows: Tensor, scales: np.ndarray) -> Tensor:
    """Downsamples by `scales` (R, dims) to the nearest voxel, and upsamples linearly."""
    for axis, scale in enumerate(scales.T, start=1):
        length = rows.shape[axis]
        coarse_length = np.maximum(1, np.round(length * scale))[:, None, None]
        position = ((np.arange(length)[:, None] + 0.5) * coarse_length / length - 0.5).clip(min=0)
        coarse = np.minimum(np.floor(position) + np.array([0, 1]), coarse_length - 1)
        # In fp32, to break ties as torch's nearest-exact does.
        sources = (coarse + 0.5).astype(np.float32) * (length / coarse_length).astype(np.float32)
        weights = np.concatenate([1 - position % 1, position % 1], axis=2)
        rows = _mix_along_axis(rows, axis, sources.astype(np.int64).clip(max=length - 1), weights)
    return rows


def add_shading(images: Tensor, deviation: float) -> Tensor:
    """Adds a smooth random field to each channel of `images` (B, C, *size), as an uneven coil does."""
    count, size = images.shape[:2], images.shape[2:]
    corners = torch.randn(*count, *[2] * len(size), device=images.device)
    corners += SHADING_OFFSET * torch.randn(*count, *[1] * len(size), device=images.device)
    field = F.interpolate(
        corners, size, mode="trilinear" if len(size) == 3 else "bilinear", align_corners=True
    )
    return images + deviation * field * (images != 0)  # outside the brain stays 0


def _broadcast(values: np.ndarray, rows: Tensor) -> Tensor:
    return copy_to_device(values.astype(np.float32), rows.device).view(-1, *[1] * (rows.ndim - 1))


def _mix_along_axis(rows: Tensor, axis: int, sources: np.ndarray, weights: np.ndarray) -> Tensor:
    """Each voxel becomes a weighted sum of `sources` along `axis`. Both broadcast to (R, length, taps)."""
    length = rows.shape[axis]
    index, values = (
        copy_to_device(array, rows.device).expand(len(rows), length, -1)
        for array in (sources, weights.astype(np.float32))
    )
    matrices = rows.new_zeros(len(rows), length, length).scatter_add_(2, index, values)
    moved = rows.movedim(axis, 1)
    return (matrices @ moved.flatten(2)).view(moved.shape).movedim(1, axis)
