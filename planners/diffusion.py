"""The planner of the diffusion segmenter."""

import numpy as np
from nnunet_ext.trainers import DiffusionTrainer

from nnunet_ext.files import Json
from nnunet_ext.training.planner import SMALL_RECIPE, RecipePlanner

PAPER: Json = {
    "optimizer": "adam",
    "weight_decay": 1e-5,
    "warmup": 0,
    "averaging": 0,
    "augmentation": "none",
    "recycling": False,
    "mirror_axes": [],
    "steps": 5,
    "refine": True,
    "et_samples": 5,
    "screening": 0,
    "context": None,
}
PAPER_PATCH, PAPER_BATCH = (224, 224), 12

SMALL: Json = SMALL_RECIPE | {
    "widths": [16, 32, 64, 96],
    "et_widths": [8, 16, 32, 48],
    "blocks": 1,
    "recycling": False,
    "class_balance": 0,
    "refine": False,
    "validation_iterations": 3,
}
SMALL_PATCH, SMALL_BATCH = (64, 64), 12


class DiffusionPlanner(RecipePlanner):
    trainer = DiffusionTrainer
    plans_name = "DiffusionPlans"

    def variants(self, configurations: Json) -> Json:
        full = configurations["2d"]
        small = self.with_patch(full, np.minimum(SMALL_PATCH, full["patch_size"]), SMALL_BATCH)
        return {
            "2d_paper": self.variant("2d", self.with_patch(full, PAPER_PATCH, PAPER_BATCH), **PAPER),
            "2d_small": self.variant("2d", small, **SMALL),
        }
