"""Corrects the multi-class result with the ET denoiser's. Logits are (K, *size); `outputs` names the K.

The paper gives no rule. Ours: inside the predicted whole tumour, a voxel that gains ET joins the core, and
a core voxel that loses ET becomes necrosis.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

BOUND = 16.0  # on the logits that we return; finite, so that nnU-Net can resample them
_NO_TUMOUR = ("background", "resection cavity")


def has_regions(outputs: Sequence[str]) -> bool:
    return "WT" in outputs


def background(outputs: Sequence[str], like: Tensor) -> Tensor:
    """The logits of a voxel that no network needs to see, to broadcast against `like`."""
    logits = like.new_tensor([0 if name == "background" else -BOUND for name in outputs])
    return logits.view(-1, *[1] * (like.ndim - 1))


def tumour_probability(logits: Tensor, outputs: Sequence[str]) -> Tensor:
    if has_regions(outputs):
        return logits.amax(0).sigmoid()
    return logits.softmax(0)[[i for i, name in enumerate(outputs) if name not in _NO_TUMOUR]].sum(0)


def whole_tumour(logits: Tensor, outputs: Sequence[str]) -> Tensor:
    """Where nnU-Net would paint tumour."""
    if has_regions(outputs):
        return logits.amax(0) > 0
    is_tumour = torch.tensor([name not in _NO_TUMOUR for name in outputs], device=logits.device)
    return is_tumour[logits.max(0).indices]


def fuse(logits: Tensor, outputs: Sequence[str], et_mean: Tensor | None, weight: float) -> Tensor:
    """Bounded logits in which ET lies within TC within WT. `et_mean` is the ET samples' mean, if any."""
    et = outputs.index("ET")
    regions = has_regions(outputs)
    fused = logits.clamp(-BOUND, BOUND) if regions else logits.log_softmax(0).clamp(min=-BOUND)
    if regions:
        wt, tc = outputs.index("WT"), outputs.index("TC")
        fused[tc] = fused[tc].maximum(fused[et])  # nnU-Net paints an inner region wherever it is found
        fused[wt] = fused[wt].maximum(fused[tc])
    if et_mean is None:
        return fused

    inside = whole_tumour(fused, outputs)
    enhancing = torch.lerp(fused[et].sigmoid() if regions else fused[et].exp(), et_mean, weight)
    if regions:
        fused[et] = enhancing.logit().clamp(min=-BOUND).minimum(fused[wt]).where(inside, fused[et])
        fused[tc] = fused[tc].maximum(fused[et])
        return fused

    # Exclusive classes: the old winner and the new one trade their logits.
    best, old = fused.max(0, keepdim=True)
    new = torch.where(inside & (enhancing > 0.5), et, old.masked_fill(old == et, outputs.index("necrosis")))
    return fused.scatter(0, old, fused.gather(0, new)).scatter(0, new, best)
