import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.inference.tiles import Tiling
from nnunet_ext.inference.volume import predict_volume
from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.diffusion import DiffusionSegmenter, fusion
from nnunet_ext.networks.diffusion.schedule import add_noise, noise_levels, posterior_sample, sampling_path
from nnunet_ext.settings.diffusion import DiffusionArchitecture
from nnunet_ext.training.losses import WeightedLoss

from helpers import randomised, relative_error, shorten, trained
from plain_diffusion import plain_loop

REGIONS, CLASSES = ("WT", "TC", "ET"), ("background", "necrosis", "oedema", "ET")


def small(dims, outputs=REGIONS, steps_down=2, **changes):
    torch.manual_seed(0)
    design = {
        "widths": (4, 8, 8, 8),
        "blocks": 1,
        "et_samples": 2,
        "steps": 3,
        "et_channels": (1, 2),
    } | changes
    geometry = Geometry.isotropic(dims, steps_down)
    return randomised(
        DiffusionSegmenter(4, geometry, DiffusionArchitecture(outputs=outputs, **design))
    ).eval()


def label_manager(outputs, **extra):
    description = SCHEMES["brats2023"].describe(label_based=outputs == CLASSES)
    return LabelManager(description["labels"] | extra, description.get("regions_class_order"))


def test_five_levels_of_the_linear_schedule():
    levels = noise_levels(5)
    assert [level.timestep for level in levels] == [0, 250, 500, 749, 999]
    assert [level.alpha_bar for level in levels] == pytest.approx(
        [0.9999, 0.52, 0.078, 0.0033, 0.00004], rel=0.02
    )
    assert [[level.timestep for level in sampling_path(levels, n)] for n in (1, 2)] == [[999], [999, 0]]


@pytest.mark.parametrize("step", range(4))
def test_the_posterior_is_bayes_rule_and_keeps_the_marginal(step):
    then, now = noise_levels(5)[step : step + 2]
    x_0, x_t = torch.tensor(0.7, dtype=torch.float64), torch.tensor(-0.4, dtype=torch.float64)
    alpha = now.alpha_bar / then.alpha_bar
    precision = alpha / (1 - alpha) + 1 / (1 - then.alpha_bar)
    mean = (alpha**0.5 * x_t / (1 - alpha) + then.alpha_bar**0.5 * x_0 / (1 - then.alpha_bar)) / precision
    assert posterior_sample(x_0, x_t, now, then, 1.5) == pytest.approx(float(mean + 1.5 / precision**0.5))

    torch.manual_seed(0)
    noisy = add_noise(x_0, torch.tensor(now.alpha_bar), torch.randn(200_000))
    drawn = posterior_sample(x_0, noisy, now, then, torch.randn(200_000))
    assert drawn.mean() == pytest.approx(then.alpha_bar**0.5 * 0.7, abs=0.01)
    assert drawn.var() == pytest.approx(1 - then.alpha_bar, rel=0.02)


@pytest.mark.parametrize("outputs", [REGIONS, CLASSES])
def test_the_loss_is_equation_8(outputs):
    rng = np.random.default_rng(0)
    labels, logits = (
        rng.choice(4, (1, 1, 9, 9), p=[0.6, 0.1, 0.2, 0.1]),
        rng.normal(size=(1, len(outputs), 9, 9)),
    )

    def cross_entropy(truth, p):
        weights = truth.mean((1, 2), keepdims=True) ** -0.5
        return -(weights * truth * np.log(p)).sum() / (weights * truth).sum()

    if outputs == CLASSES:
        truth, p, target = labels[0] == np.arange(4)[:, None, None], np.exp(logits[0]), labels
        p /= p.sum(0)
        wanted = cross_entropy(truth, p)
    else:
        truth = np.concatenate([np.isin(labels[0], SCHEMES["brats2023"].region(r)) for r in REGIONS])
        p, target = 1 / (1 + np.exp(-logits[0])), truth[None]
        wanted = np.mean(
            [cross_entropy(np.stack([t, ~t]), np.stack([q, 1 - q])) for t, q in zip(truth, p, strict=True)]
        )
    pi = truth.sum((1, 2), keepdims=True) ** -2.0
    wanted += 1 - 2 * (pi * truth * p).sum() / (pi * (truth + p)).sum()
    loss = WeightedLoss(label_manager(outputs), balance=0.5, batch_dice=False)
    assert loss(torch.tensor(logits), torch.tensor(target)) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("outputs", [REGIONS, CLASSES])
@pytest.mark.parametrize("batch_dice", [True, False])
def test_absent_classes_give_finite_gradients_and_ignored_voxels_none(outputs, batch_dice):
    logits = torch.randn(2, len(outputs), 6, 6, requires_grad=True)
    target = torch.zeros(2, 4 if outputs == REGIONS else 1, 6, 6, dtype=torch.int16)
    target[:, -1, 0] = 1 if outputs == REGIONS else 4
    WeightedLoss(label_manager(outputs, ignore=4), balance=0.25, batch_dice=batch_dice)(
        logits, target
    ).backward()
    assert logits.grad.isfinite().all()
    assert not logits.grad[:, :, 0].any()
    assert (logits.grad[:, -1, 1:] > 0).all()


@given(
    seed=st.integers(0, 999), weight=st.sampled_from([0.5, 1]), outputs=st.sampled_from([REGIONS, CLASSES])
)
def test_fusion_follows_its_rule(seed, weight, outputs):
    torch.manual_seed(seed)
    logits, et_mean = 4 * torch.randn(len(outputs), 500), torch.rand(500).round(decimals=1)
    labels = label_manager(outputs)
    unrefined, fused = (fusion.fuse(logits, outputs, mean, weight) for mean in (None, et_mean))
    before, after = (labels.convert_logits_to_segmentation(x) for x in (logits, fused))
    enhancing = labels.apply_inference_nonlin(logits)[-1].lerp(et_mean, weight)
    wanted = torch.where((before > 0) & (enhancing > 0.5), 3, torch.where(before == 3, 1, before))
    assert torch.equal(after[enhancing != 0.5], wanted[enhancing != 0.5])
    assert torch.equal(labels.convert_logits_to_segmentation(unrefined), before)
    assert fused.abs().max() <= fusion.BOUND
    if outputs == REGIONS:
        assert (fused[2] <= fused[1]).all() and (fused[1] <= fused[0]).all()


@pytest.mark.parametrize(
    ("patch", "outputs"), [((12, 16), REGIONS), ((12, 16), CLASSES), ((8, 12, 12), REGIONS)]
)
def test_the_predictor_equals_the_plain_loop(patch, outputs):
    network, tiling = small(len(patch), outputs, screening=0, context=None), Tiling(patch, 0.7, (1,))
    volume = torch.randn(4, 5, 18, 14)
    fast = predict_volume(network, volume, tiling, network.out_channels, precision="fp32")
    assert fusion.whole_tumour(fast, outputs).any()
    assert relative_error(fast, plain_loop(network.double(), volume.double(), tiling)) < 1e-4


def test_windows_that_cover_the_receptive_field_change_nothing():
    network, tiling = small(2, steps_down=1, steps=2, screening=0, context=40), Tiling((160, 144), 1, (0,))
    volume = torch.zeros(4, 3, 160, 144)
    volume[:, 1, 51:60, 83:90] = torch.randn(4, 9, 7)
    seen = []
    network.classes.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    fast = predict_volume(network, volume, tiling, network.out_channels, precision="fp32")
    assert set(seen) == {(2, 3, 90, 88)}  # two mirrors of one window; the empty slices are skipped
    head = volume.any(0)
    assert torch.allclose(fast[:, head], plain_loop(network, volume, tiling)[:, head], atol=1e-4)
    assert (fast[:, ~head] == -fusion.BOUND).all()


def test_images_are_encoded_once_and_et_is_sampled_only_on_tumour():
    network, tiling, volume = (
        small(2, et_samples=5, screening=0),
        Tiling((16, 16), 1, ()),
        torch.randn(4, 3, 16, 16),
    )
    encoded = []
    for denoiser in (network.classes, network.et):
        denoiser.image_entry.register_forward_pre_hook(lambda _, inputs: encoded.append(inputs[0].shape[:2]))
    for bias, wanted in ((50, [(3, 4), (3, 2)]), (-50, [(3, 4)])):
        encoded.clear()
        network.classes.seg_layers[0].bias.data.fill_(bias)
        predict_volume(network, volume, tiling, network.out_channels)
        assert encoded == wanted


def test_forward_samples_the_same_logits_whatever_else_is_drawn_or_batched():
    network, images = small(2), torch.randn(3, 4, 16, 16)
    with torch.no_grad():
        together = network(images)
        torch.manual_seed(99)
        assert torch.allclose(network(images[1:2]), together[1:2], atol=1e-4)
        assert not torch.allclose(small(2, noise_seed=1)(images), together, atol=1e-4)


@pytest.mark.parametrize("recycling", [True, False])
def test_recycling_hides_the_mask_and_training_compiles_to_one_graph(recycling):
    network = torch.compile(small(2, recycling=recycling).train(), fullgraph=True, backend="eager")
    image, results = torch.randn(4, 4, 8, 8), []
    for mask in (torch.zeros(4, 3, 8, 8), torch.ones(4, 3, 8, 8)):
        torch.manual_seed(0)
        results.append(torch.cat(network(image, mask), 1))
    assert torch.equal(*results) == recycling
    results[0].square().mean().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_a_validation_label_changes_no_logit(workspace):
    shorten("Diffusion", "recycling=false")
    trainer = trained("Diffusion")
    batch, logits = next(trainer.dataloader_val), []
    trainer.network.register_forward_hook(lambda _, inputs, output: logits.append(output))
    with torch.no_grad():
        losses = [
            trainer.validation_step(batch | {"target": t})["loss"]
            for t in (batch["target"], ~batch["target"])
        ]
    assert torch.equal(*logits)
    assert losses[0] != losses[1]
