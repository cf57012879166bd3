"""The planner of the hybrid Swin network."""

import math

import numpy as np
from nnunet_ext.trainers import HybridSwinTrainer

from nnunet_ext.files import Json
from nnunet_ext.settings.hybrid_swin import ABLATIONS
from nnunet_ext.training.planner import SMALL_RECIPE, RecipePlanner

PAPER: Json = {
    "epochs": 100,
    "cross_entropy_weight": 0.5,
    "deep_supervision": False,
    "averaging": 0,
    "tile_step": 0.4,
    "mirror_axes": [],
}
PAPER_PATCH, PAPER_BATCH = (128, 128, 128), 2

SMALL: Json = SMALL_RECIPE | {
    "widths": [8, 16, 32, 64, 96],
    "window": 4,
    "norm": "batch",
    "augmentation": "mirror",
    "validation_iterations": 10,
    "tile_step": 0.75,
}
SMALL_PATCH, SMALL_BATCH = (32, 32, 32), 4


class HybridSwinPlanner(RecipePlanner):
    trainer = HybridSwinTrainer
    plans_name = "HybridSwinPlans"

    def variants(self, configurations: Json) -> Json:
        full = configurations.get("3d_fullres")
        if full is None:  # the images are two-dimensional
            return {}
        small = self.with_patch(full, np.minimum(SMALL_PATCH, full["patch_size"]), SMALL_BATCH)
        steps_per_pass = math.ceil(0.8 * self.dataset_json["numTraining"] / PAPER_BATCH)  # a fold's cases
        variants = {
            "3d_paper": self.variant(
                "3d_fullres",
                self.with_patch(full, PAPER_PATCH, PAPER_BATCH),
                iterations_per_epoch=steps_per_pass,
                **PAPER,
            ),
            "3d_small": self.variant("3d_fullres", small | {"batch_dice": True}, **SMALL),
        }
        for name, ablation in ABLATIONS.items():
            variants[f"3d_fullres_{name}"] = self.variant("3d_fullres", **ablation)
            variants[f"3d_small_{name}"] = self.variant("3d_small", **SMALL, **ablation)
        return variants
