"""nnU-Net's default resampling on any device. Spline interpolation is one matrix product for each axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.preprocessing.resampling.default_resampling import determine_do_sep_z_and_axis
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager
from scipy import ndimage
from torch import Tensor

_DEFAULT_FUNCTION = "resample_data_or_seg_to_shape"
_KNOWN_OPTIONS = {"is_seg", "order", "order_z", "force_separate_z"}


class DeviceResampling(ConfigurationManager):
    """A configuration for prediction. Plans that name another resampling function keep that one."""

    def __init__(self, configuration: ConfigurationManager, device: torch.device) -> None:
        super().__init__(configuration.configuration)
        self.device = device

    def resampling_fn_data(self, *arguments: Any) -> np.ndarray:
        return np.asarray(self._resample("resampling_fn_data", *arguments))

    def resampling_fn_probabilities(self, *arguments: Any) -> Tensor:
        return torch.as_tensor(self._resample("resampling_fn_probabilities", *arguments))

    def resampling_fn_seg(self, mask: np.ndarray, shape: Sequence[int], *_: object) -> np.ndarray:
        """Prediction does not use the resampled mask of non-zero voxels."""
        return np.broadcast_to(mask.dtype.type(0), (len(mask), *shape))

    def _resample(self, key: str, maps: Any, shape: Sequence[int], *spacings: Sequence[float]) -> Any:
        options = self.configuration[f"{key}_kwargs"]
        if (
            self.configuration[key] != _DEFAULT_FUNCTION
            or set(options) != _KNOWN_OPTIONS
            or options["is_seg"]
        ):
            return getattr(super(), key)(maps, shape, *spacings)
        if tuple(maps.shape[1:]) == tuple(shape):
            return maps
        _, slice_axis = determine_do_sep_z_and_axis(options["force_separate_z"], *spacings)
        arguments = shape, options["order"], slice_axis, options["order_z"]
        channels = torch.as_tensor(maps, dtype=torch.float32)
        try:
            return torch.stack([_resample_channel(x.to(self.device), *arguments).cpu() for x in channels])
        except torch.OutOfMemoryError:
            return torch.stack([_resample_channel(x, *arguments) for x in channels])


def _resample_channel(
    volume: Tensor, shape: Sequence[int], order: int, slice_axis: int | None, slice_order: int
) -> Tensor:
    """With `slice_axis`, each slice is resampled and clipped to its own range, and that axis comes last."""
    axes = [axis for axis in range(3) if axis != slice_axis]
    low, high = volume.amin(axes, keepdim=True), volume.amax(axes, keepdim=True)
    for axis in axes:
        volume = _resample_axis(volume, axis, shape[axis], order)
    volume = volume.clamp(low, high)
    return (
        volume if slice_axis is None else _resample_axis(volume, slice_axis, shape[slice_axis], slice_order)
    )


def _resample_axis(volume: Tensor, axis: int, length: int, order: int) -> Tensor:
    old_length = volume.shape[axis]
    if length == old_length:
        return volume
    coordinates = old_length / length * (np.arange(length) + 0.5) - 0.5
    responses = [
        ndimage.map_coordinates(impulse, [coordinates], order=order, mode="nearest")
        for impulse in np.eye(old_length)
    ]
    # Far from its impulse, a spline's response is a denormal number, which is slow on a CPU.
    matrix = torch.from_numpy(np.round(responses, 12)).to(volume)
    return (volume.movedim(axis, -1) @ matrix).movedim(-1, axis)
