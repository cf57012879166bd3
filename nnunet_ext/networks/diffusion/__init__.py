"""The diffusion segmenter with ET refinement. Equation numbers are those of its paper."""

from nnunet_ext.networks.diffusion.network import DiffusionSegmenter

__all__ = ["DiffusionSegmenter"]
