"""Builds the training and validation loaders from what a trainer's nnU-Net hooks return."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA

from nnunet_ext.plugin.workers import Workers
from nnunet_ext.training.augmentation.crops import CropLoader, SpatialRanges
from nnunet_ext.training.augmentation.loader import AugmentingLoader
from nnunet_ext.training.augmentation.pipeline import Pipeline
from nnunet_ext.training.augmentation.workers import CropWorkers


def build_loaders(trainer: Any) -> tuple[AugmentingLoader, AugmentingLoader]:
    settings, labels = trainer.settings, trainer.label_manager
    patch_size = trainer.configuration_manager.patch_size
    rotation, is_dummy_2d, loaded_size, mirror_axes = (
        trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    )
    ignored = [labels.ignore_label] if labels.has_ignore_label else []
    regions = [*labels.foreground_regions, *ignored] if labels.has_regions else None
    validation = Pipeline(patch_size, trainer._get_deep_supervision_scales(), regions)
    training, spatial = replace(validation, shading=settings.shading), None
    if settings.augmentation != "none":
        training = replace(training, mirror_axes=mirror_axes or ())
    if settings.augmentation == "nnunet":
        masked = np.flatnonzero(trainer.configuration_manager.use_mask_for_norm).tolist()
        training = replace(
            training, changes_intensities=True, is_dummy_2d=is_dummy_2d, masked_channels=masked
        )
        spatial = SpatialRanges(rotation, is_dummy_2d or len(patch_size) == 2)

    def build_loader(dataset: Any, pipeline: Pipeline, size: Any, worker_count: int) -> AugmentingLoader:
        crops: Any = CropLoader(
            *(dataset, trainer.batch_size, size, patch_size, labels, trainer.oversample_foreground_percent),
            probabilistic_oversampling=trainer.probabilistic_oversampling,
            spatial=spatial if pipeline is training else None,
        )
        if worker_count and sys.platform == "linux":
            entropy = settings.seed, trainer.global_rank, trainer.budget.steps, int(pipeline is training)
            crops = CropWorkers(crops, worker_count, entropy, pin_memory=trainer.device.type == "cuda")
        elif worker_count:
            crops = Workers(crops, None, num_processes=worker_count, num_cached=worker_count)
        return AugmentingLoader(crops, pipeline, trainer.device)

    (training_set, validation_set), count = trainer.get_tr_and_val_datasets(), get_allowed_n_proc_DA()
    return (
        build_loader(training_set, training, loaded_size, count),
        build_loader(validation_set, validation, patch_size, -(-count // 2)),
    )
