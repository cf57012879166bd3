"""What our planners share: nnU-Net's planning, with the memory cost of our own network."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.utilities.json_export import recursive_fix_for_json_export

from nnunet_ext import paths
from nnunet_ext.brats.schemes import REGIONS, SCHEMES
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, read_json
from nnunet_ext.networks.base import Geometry
from nnunet_ext.plugin.training import keeping_split
from nnunet_ext.settings.common import FORMAT
from nnunet_ext.settings.plans import SECTION, levels_of
from nnunet_ext.training.memory import GIGABYTE, Cost
from nnunet_ext.training.trainer import RecipeTrainer

# Cost hardly depends on channels and classes, and a dataset with odd names needs plans before `configure`.
TYPICAL_DATASET = {
    "channel_names": dict(enumerate(SEQUENCES)),
    **SCHEMES["brats2023"].describe(label_based=False),
}
# Tuned, with each planner's own small settings, for a quarter of an hour on two cores; see docs/results.md.
SMALL_RECIPE: Json = {
    "minutes": 15,
    "optimizer": "muon",
    "learning_rate": 4e-3,
    "weight_decay": 0.05,
    "shading": 0.35,
    "foreground_fraction": 0.5,
}
# What decides the contents of a folder of preprocessed data, besides the transpose.
PREPROCESSING_KEYS = (
    "spacing",
    "preprocessor_name",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
)


class RecipePlanner(ExperimentPlanner):
    """A subclass names its `trainer` and its `plans_name`, and adds its configurations in `variants`.

    The plans keep a U-Net's description for each patch, which gives our network its strides and lets
    nnU-Net's own trainer run as a baseline.
    """

    trainer: ClassVar[type[RecipeTrainer]]
    plans_name: ClassVar[str]

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float = 8,
        preprocessor_name: str = "DefaultPreprocessor",
        plans_name: str | None = None,
        overwrite_target_spacing: Sequence[float] | None = None,
        suppress_transpose: bool = False,
    ) -> None:
        with keeping_split():
            super().__init__(
                dataset_name_or_id,
                gpu_memory_target_in_gb,
                preprocessor_name,
                plans_name or self.plans_name,
                overwrite_target_spacing,
                suppress_transpose,
            )
        self.lowres_creation_threshold = 0  # neither paper has a cascade
        # nnU-Net's search now counts in bytes, and stops at a patch of which two fit.
        self.UNet_reference_val_2d = self.UNet_reference_val_3d = GIGABYTE
        self.UNet_reference_val_corresp_GB = 1
        self.UNet_reference_val_corresp_bs_2d = self.UNet_reference_val_corresp_bs_3d = 1
        self._costs: dict[Geometry, Cost] = {}

    def variants(self, configurations: Json) -> Json:
        """The method's further configurations, given the planned `2d` and `3d_fullres`."""
        raise NotImplementedError

    def variant(self, parent: str, entries: Json | None = None, **settings: Any) -> Json:
        return {"inherits_from": parent, **(entries or {}), SECTION: self._section() | settings}

    def with_patch(self, parent: Json, patch: Sequence[int], batch_size: int) -> Json:
        """The entries for a patch of about this size, whatever the memory target."""
        target, self.UNet_vram_target_GB = self.UNet_vram_target_GB, 1e6  # type: ignore[has-type]
        plan = super().get_plans_for_configuration(parent["spacing"], patch, "", 1, {})
        self.UNet_vram_target_GB = target
        return {
            "patch_size": plan["patch_size"],
            "batch_size": batch_size,
            "architecture": plan["architecture"],
        }

    def _section(self) -> Json:
        return {"format": FORMAT, "method": self.trainer.settings_class.model_fields["method"].default}

    def _cost(self, arch_kwargs: Json) -> Cost:
        kind = self.trainer.settings_class
        geometry = Geometry(*levels_of({"architecture": {"arch_kwargs": arch_kwargs}}, kind))
        if not geometry.strides:
            raise UserError(
                f"no patch fits the images and {self.UNet_vram_target_GB:g} GB. Raise -gpu_memory_target."
            )
        if geometry not in self._costs:
            settings = kind.model_validate(self._section()).resolved(TYPICAL_DATASET, geometry.dims)
            network = self.trainer.build_network(settings, geometry, len(SEQUENCES), len(REGIONS))
            self._costs[geometry] = Cost.of(network, torch.bfloat16)
        return self._costs[geometry]

    def static_estimate_VRAM_usage(
        self, patch_size: Sequence[int], _in: int, _out: int, _class: str, arch_kwargs: Json, _imports: Any
    ) -> float:
        """Half of what a batch of two takes."""
        cost = self._cost(arch_kwargs)
        return cost.fixed / 2 + cost.per_voxel * np.prod(patch_size, dtype=float)

    def get_plans_for_configuration(
        self, spacing: Any, median_shape: Any, data_identifier: str, dataset_voxels: float, cache: Json
    ) -> Json:
        plan = super().get_plans_for_configuration(
            spacing, median_shape, data_identifier, dataset_voxels, cache
        )
        cost = self._cost(plan["architecture"]["arch_kwargs"])
        voxels = np.prod(plan["patch_size"], dtype=float)
        fitting = cost.samples_within(self.UNet_vram_target_GB * GIGABYTE, plan["patch_size"])
        # As in nnU-Net, one batch covers only a small share of the dataset.
        useful = round(dataset_voxels * self.max_dataset_covered / voxels)
        return plan | {"batch_size": int(max(self.UNet_min_batch_size, min(fitting, useful)))}

    def save_plans(self, plans: Json) -> None:
        configurations = plans["configurations"]
        recursive_fix_for_json_export(plans)
        for configuration in configurations.values():
            configuration[SECTION] = self._section()
        self._share_stock_data(plans)
        configurations |= self.variants(configurations)
        super().save_plans(plans)

    def _share_stock_data(self, plans: Json) -> None:
        stock_file = Path(paths.root(paths.PREPROCESSED), self.dataset_name, "nnUNetPlans.json")
        stock = read_json(stock_file) if stock_file.is_file() else {}
        if any(stock.get(key) != plans[key] for key in ("transpose_forward", "image_reader_writer")):
            return
        for name, ours in plans["configurations"].items():
            theirs = stock["configurations"].get(name, {})
            if all(theirs.get(key) == ours[key] for key in PREPROCESSING_KEYS):
                ours["data_identifier"] = theirs["data_identifier"]
