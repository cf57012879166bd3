"""A short run on phantoms, long enough to learn them."""

import numpy as np
import torch

from nnunet_ext.brats.phantoms import phantom
from nnunet_ext.brats.schemes import REGIONS, SCHEMES
from nnunet_ext.evaluation.overlap import dice
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.volume import predict_volume

from helpers import shorten, trainer_for

STEPS = 200


def preprocessed_phantom(seed, *, tumour):
    """Normalised scans (4, D, H, W) and the three regions (3, D, H, W)."""
    scans, mask = phantom(seed, (24, 32, 32), tumour=tumour)
    brain = scans[0] > 0
    # Not z-scores: a phantom's variance is mostly its tumour's, so a healthy one's noise would be blown up.
    scans = np.stack([4 * (scan / np.median(scan[brain]) - 1) * brain for scan in scans])
    regions = np.stack([np.isin(mask, SCHEMES["brats2023"].region(region)) for region in REGIONS])
    return torch.tensor(scans).float(), torch.tensor(regions)


def learnt_network(seed=0):
    recipe = [
        "epochs=1",
        f"iterations_per_epoch={STEPS}",
        "learning_rate=0.01",
        f"seed={seed}",
    ]
    shorten("Diffusion", *recipe, "widths=8,8,16,16", "patch_size=32,32", "batch_size=12", "precision=fp32")
    (trainer := trainer_for("Diffusion")).initialize()
    cases = [preprocessed_phantom(number, tumour=number % 3 > 0) for number in range(30)]
    images, targets = (torch.cat(part, dim=1).transpose(0, 1) for part in zip(*cases, strict=True))
    for slices in torch.randint(len(images), (STEPS, 12)):
        trainer.train_step({"data": images[slices], "target": targets[slices]})
    trainer.on_validation_epoch_start()
    return trainer.network


def test_diffusion_finds_an_unseen_tumour_and_leaves_a_healthy_phantom_empty(workspace):
    network, tiling = learnt_network(), Tiling((32, 32), 0.5, (0, 1))
    scans, regions = preprocessed_phantom(99, tumour=True)
    found = predict_volume(network, scans, tiling, 3) > 0
    assert dice(regions[0].numpy(), found[0].numpy()) > 0.9
    assert (found[2] <= found[1]).all() and (found[1] <= found[0]).all() and found[2].any()
    assert predict_volume(network, preprocessed_phantom(99, tumour=False)[0], tiling, 3).max() < 0
