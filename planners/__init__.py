"""What `nnUNetv2_plan_experiment -pl` finds."""

from .diffusion import DiffusionPlanner
from .hybrid_swin import HybridSwinPlanner

__all__ = ["DiffusionPlanner", "HybridSwinPlanner"]
