"""What our trainers share, on nnU-Net's own hooks.

This file adds the network, fine-tuning and the data. Below it, each a subclass of the next, lie `loop`,
`checkpoints`, `held_out`, `optimisation` and `planned`.
"""

from contextlib import nullcontext
from inspect import getattr_static
from pathlib import Path
from typing import Any

from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from nnunet_ext.networks.base import Geometry, Segmenter, unwrap
from nnunet_ext.plugin import seams
from nnunet_ext.plugin import training as plugin
from nnunet_ext.settings.plans import levels_of, settings_of
from nnunet_ext.training import data
from nnunet_ext.training.augmentation.factory import build_loaders
from nnunet_ext.training.loop import Looping
from nnunet_ext.training.pretrained import load_pretrained

seams.require()  # a user's own subclass does not come through our discovery


class RecipeTrainer(Looping):
    """A subclass names its `settings_class`, and gives `build_network` and `_build_loss`."""

    pretrained = False

    # Network

    @classmethod
    def build_network(
        cls, settings: Any, geometry: Geometry, in_channels: int, out_channels: int
    ) -> Segmenter:
        raise NotImplementedError

    @classmethod
    def build_network_architecture(
        cls,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> Segmenter:
        configuration = configuration_manager.configuration
        settings = settings_of(configuration, cls.settings_class)
        geometry = Geometry(*levels_of(configuration, cls.settings_class))
        network = cls.build_network(settings, geometry, num_input_channels, num_output_channels)
        network.supervise_deeply(enable_deep_supervision)
        return network

    def set_deep_supervision_enabled(self, enabled: bool) -> None:
        unwrap(self.network).supervise_deeply(enabled and self.enable_deep_supervision)  # type: ignore[operator]

    def plot_network_architecture(self) -> None:
        """nnU-Net's plot needs a package that no longer works, and would cost a forward pass."""

    # Fine-tuning

    def initialize(self) -> None:
        super().initialize()
        plugin.divert_pretrained_weights(self)

    def load_pretrained(self, path: Path) -> None:
        def build(channels: int) -> Segmenter:
            plans = self.plans_manager, self.configuration_manager
            return self.build_network_architecture(
                *plans, channels, self.label_manager.num_segmentation_heads
            )

        for line in load_pretrained(path, unwrap(self.network), self.dataset_json, build):
            self.print_to_log_file(line)
        self.pretrained = True

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.pretrained:
            self.save_latest()  # or --c after an early kill would start from random weights

    # Data

    def get_dataloaders(self) -> tuple[Any, Any]:
        """A subclass with its own transforms, and a cascade, get nnU-Net's data path."""
        overrides_transforms = any(
            getattr_static(self, hook) is not getattr_static(RecipeTrainer, hook)
            for hook in ("get_training_transforms", "get_validation_transforms")
        )
        with data.loading_in_process() if self.device.type == "cpu" else nullcontext():
            if not (overrides_transforms or self.is_cascaded):
                return build_loaders(self)
            with plugin.our_workers():
                return super().get_dataloaders()

    def get_tr_and_val_datasets(self) -> tuple[Any, ...]:
        datasets = super().get_tr_and_val_datasets()
        return tuple(map(data.CachedCases, datasets)) if data.loads_in_process() else datasets

    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self) -> tuple:
        rotation, flat, loaded_size, axes = (
            super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        )
        self.inference_allowed_mirroring_axes = self.settings.mirror_axes or None
        if self.settings.augmentation != "nnunet":
            loaded_size = self.configuration_manager.patch_size  # no margin is needed for rotating
        return rotation, flat, loaded_size, axes

    def get_training_transforms(self, *args: Any, **kwargs: Any) -> Any:
        transforms, shading = self._augmentation(*args, **kwargs), self.settings.shading
        return ComposeTransforms([transforms, data.Shading(shading)]) if shading else transforms

    def _augmentation(
        self, patch_size: Any, rotation: Any, scales: Any, axes: tuple[int, ...], *args: Any, **kwargs: Any
    ) -> Any:
        if self.settings.augmentation == "nnunet":
            transforms = super().get_training_transforms(patch_size, rotation, scales, axes, *args, **kwargs)
            return _repeatable(transforms) if data.loads_in_process() else transforms
        del kwargs["use_mask_for_norm"]
        plain = self.get_validation_transforms(scales, **kwargs)
        return data.with_mirroring(plain, axes) if self.settings.augmentation == "mirror" else plain


def _repeatable(transforms: ComposeTransforms) -> ComposeTransforms:
    """The blur times two algorithms that round differently, so a seed alone would not settle its result."""
    for step in transforms.transforms:
        if isinstance(inner := getattr(step, "transform", None), GaussianBlurTransform):
            inner.benchmark = False
    return transforms
