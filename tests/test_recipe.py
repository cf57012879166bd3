"""The optimiser and the augmentation that we add to nnU-Net's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nnunet_ext.training import muon
from nnunet_ext.training.augmentation.pipeline import SHADING_PROBABILITY
from nnunet_ext.training.augmentation.transforms import SHADING_OFFSET
from nnunet_ext.training.data import Shading

from helpers import relative_error, shorten, trained


@given(rows=st.integers(8, 40), extra=st.integers(8, 100), tall=st.booleans())
def test_orthogonalising_keeps_the_singular_vectors_and_evens_their_values(rows, extra, tall):
    torch.manual_seed(0)
    matrix = 1e-4 * torch.randn((rows + extra, rows) if tall else (rows, rows + extra))
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    values = u.T @ muon.orthogonalised(matrix[None])[0] @ v.T
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.3
    assert relative_error(values, values.diag().diag()) < 1e-3


def test_muon_steps_as_torchs_for_a_kernel_and_as_adamw_for_the_rest():
    torch.manual_seed(0)
    ours = [torch.randn(shape).requires_grad_() for shape in ((16, 8, 3, 3), (3, 16), (16,))]
    start, options = [p.detach().clone() for p in ours], {"lr": 0.01, "weight_decay": 0.1}
    theirs = [p.clone().requires_grad_() for p in (start[0].flatten(1), *start[1:])]
    ratio = muon.STEP_SIZE / 0.2  # torch's own step size
    optimisers = (
        muon.Muon([{"params": ours[:2]}, {"params": ours[2:]}], **options),
        torch.optim.Muon(
            theirs[:1], 0.01 * ratio, 0.1 / ratio, muon.MOMENTUM, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(theirs[1:], **options),
    )
    for _ in range(4):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.view_as(second).clone()
        for optimiser in optimisers:
            optimiser.step()
    for got, wanted, before, tolerance in zip(ours, theirs, start, (0.05, 1e-4, 1e-4), strict=True):
        assert relative_error(got - before, wanted.view_as(got) - before) < tolerance  # torch's is in bf16


@pytest.mark.parametrize("size", [(12, 9), (5, 12, 9)])
def test_shading_is_smooth_and_spares_the_background(size):
    torch.manual_seed(0)
    image = torch.ones(4, *size)
    image[..., 0] = 0
    fields = torch.stack([Shading(0.5)(image=image)["image"] - image for _ in range(400)])
    shaded = fields[fields.flatten(1).any(1)]
    assert len(shaded) / len(fields) == pytest.approx(SHADING_PROBABILITY, abs=0.08)
    assert not fields[..., 0].any()
    assert shaded[..., 1:].diff(2).abs().max() < 1e-5
    assert shaded.flatten(2)[..., -1].std() == pytest.approx(0.5 * (1 + SHADING_OFFSET**2) ** 0.5, rel=0.1)


def test_shading_reaches_the_training_batches_only(workspace, monkeypatch):
    shorten("Diffusion", "augmentation=none", "shading=1000", "epochs=1", "iterations_per_epoch=1")
    monkeypatch.setattr("nnunet_ext.training.augmentation.pipeline.SHADING_PROBABILITY", 1)
    training, validation = (
        next(loader)["data"].abs().max() for loader in trained("Diffusion").get_dataloaders()
    )
    assert validation < 50 < training
