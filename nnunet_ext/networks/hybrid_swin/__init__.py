"""The clinical-knowledge hybrid Swin network. Section and equation numbers are those of its paper."""

from nnunet_ext.networks.hybrid_swin.network import HybridSwin

__all__ = ["HybridSwin"]
