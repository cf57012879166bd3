"""Micro-batches and activation checkpointing change a step's memory, and nothing else."""

import pytest
import torch

from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.hybrid_swin import HybridSwin
from nnunet_ext.networks.recomputing import Recomputable
from nnunet_ext.settings.hybrid_swin import HybridSwinArchitecture
from nnunet_ext.training import memory

from helpers import checkpoint, relative_error, shorten, trained


@pytest.mark.parametrize(
    ("method", "settings", "micro_batch"),
    [
        ("HybridSwin", ["norm=instance", "batch_dice=false"], 1),
        ("HybridSwin", ["norm=instance", "batch_dice=true"], 2),
        ("HybridSwin", ["norm=batch", "batch_dice=false"], 2),
        ("Diffusion", [], 2),
    ],
)
def test_a_step_with_little_memory_equals_one_with_plenty(
    workspace, monkeypatch, method, settings, micro_batch
):
    shorten(method, "epochs=1", "iterations_per_epoch=1", "precision=fp32", *settings)
    runs = []
    for free in (1e12, 0):
        monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
        trainer = trained(method)
        stored = checkpoint(trainer)
        gradients = [state["exp_avg"] for state in stored["optimizer_state"]["state"].values()]
        statistics = [t for name, t in stored["network_weights"].items() if "running" in name]
        runs.append(
            [
                torch.cat([torch.ones(1) * 1e-6, *(t.flatten() for t in part)])
                for part in (gradients, statistics)
            ]
        )
        assert {m.recomputes for m in trainer.network.modules() if isinstance(m, Recomputable)} == {not free}
    assert trainer.micro_batch == micro_batch
    assert all(relative_error(little, plenty) < 1e-4 for plenty, little in zip(*runs, strict=True))


def test_the_papers_patch_is_fitted_to_each_card():
    with torch.device("meta"):
        network = HybridSwin(
            4, 3, Geometry.isotropic(3, 4), HybridSwinArchitecture(channel_groups=((0, 1), (2, 3)))
        )
    fits = [
        memory.fit(network, torch.bfloat16, (128,) * 3, 2, gb * 1e9, divisible=True) for gb in (24, 10, 5.5)
    ]
    assert fits == [(2, False), (1, False), (1, True)]
