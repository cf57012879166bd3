"""The batched transforms against batchgeneratorsv2's, given the same draws."""

import multiprocessing
import os
import signal
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from acvl_utils.cropping_and_padding.bounding_boxes import crop_and_pad_nd
from batchgeneratorsv2.transforms.intensity.brightness import MultiplicativeBrightnessTransform
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial import spatial
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from hypothesis import given
from hypothesis import strategies as st
from nnunet_ext.trainers import HybridSwinTrainer
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext.training.augmentation import crops, transforms
from nnunet_ext.training.augmentation.crops import CropLoader, SpatialRanges
from nnunet_ext.training.augmentation.loader import AugmentingLoader
from nnunet_ext.training.augmentation.pipeline import Pipeline
from nnunet_ext.training.augmentation.workers import CropWorkers

from helpers import CPU, shorten, trainer_for

LABELS = SimpleNamespace(all_labels=[0, 1, 2, 3], has_ignore_label=False, annotated_classes_key=(0, 1, 2, 3))
sizes = st.lists(st.integers(5, 24), min_size=2, max_size=3)


@given(size=sizes, seed=st.integers(0, 999))
def test_intensity_transforms_equal_batchgenerators(size, seed):
    random = np.random.default_rng(seed)
    image, everywhere = (
        torch.from_numpy(random.standard_normal((3, *size), np.float32)),
        torch.ones(3, dtype=bool),
    )
    factors, sigmas = random.uniform(0.7, 1.5, 3), random.uniform(0.5, 1, (3, len(size)))
    scales = random.uniform(0.5, 1, (3, len(size))).astype(np.float32).astype(float)
    by_channel = {"multipliers": torch.tensor(factors).float(), "gamma": torch.tensor(factors).float()}
    by_channel |= {"apply_to_channel": torch.arange(3), "retain_stats": everywhere}
    gamma = GammaTransform(1, 0, False, 1, 1)
    for ours, parameters, stock, draws in [
        (transforms.scale_brightness, factors, MultiplicativeBrightnessTransform(1, False), {}),
        (transforms.scale_contrast, factors, ContrastTransform(1, True, False), {}),
        (transforms.apply_gamma, factors, gamma, {"invert_image": ~everywhere}),
        (transforms.apply_inverted_gamma, factors, gamma, {"invert_image": everywhere}),
        (
            transforms.blur,
            sigmas,
            GaussianBlurTransform(),
            {"apply_to_channel": everywhere, "sigmas": sigmas},
        ),
        (
            transforms.reduce_resolution,
            scales,
            SimulateLowResolutionTransform(1, False, True, None),
            {"scales": scales},
        ),
    ]:
        expected = stock._apply_to_image(image.clone(), **by_channel | draws)
        torch.testing.assert_close(ours(image.clone(), parameters), expected, atol=1e-4, rtol=0)


def test_noise_has_deviation_of_each_row():
    noisy = transforms.add_noise(torch.ones(2, 200, 200), np.array([0.02, 0.1]))
    torch.testing.assert_close((noisy - 1).std((1, 2)), torch.tensor([0.02, 0.1]), rtol=0.03, atol=0)


def test_probabilities_and_ranges_are_nnunets():
    names = (
        "add_noise blur scale_brightness scale_contrast reduce_resolution apply_inverted_gamma apply_gamma"
    )
    spies = {name: mock.Mock(side_effect=lambda rows, _: rows) for name in names.split()}
    np.random.seed(0)
    with mock.patch.multiple(transforms, **spies):
        Pipeline((1, 1), None, None)._change_intensities(torch.zeros(20_000, 2, 1, 1))
    first, *stock = nnUNetTrainer.get_training_transforms((8, 8), (-1, 1), None, (), False).transforms
    random_transforms = [each for each in stock if isinstance(each, RandomTransform)]
    for spy, expected in zip(spies.values(), random_transforms, strict=True):
        drawn, inner = spy.call_args.args[1], expected.transform
        assert len(drawn) / 40_000 == pytest.approx(
            expected.apply_probability * inner.p_per_channel, rel=0.06
        )
        keys = "noise_variance", "blur_sigma", "multiplier_range", "contrast_range", "scale", "gamma"
        (limits,) = (getattr(inner, key) for key in keys if hasattr(inner, key))
        assert (drawn.min(), drawn.max()) == pytest.approx(
            getattr(limits, "contrast_range", limits), abs=0.005
        )
        if hasattr(limits, "contrast_range"):
            assert (drawn < 1).mean() == pytest.approx(0.5, abs=0.04)
    assert (first.p_rotation, first.p_scaling) == (crops.ROTATION_PROBABILITY, crops.SCALING_PROBABILITY)
    assert first.scaling == crops.SCALING_RANGE


def make_case(shape):
    random = np.random.default_rng(0)
    label_map = (
        random.integers(-1, 5, (1, *np.floor_divide(shape, 4) + 1)).repeat(4, 1).repeat(4, 2).repeat(4, 3)
    )
    return random.standard_normal((2, *shape), np.float32), label_map[:, *map(slice, shape)].astype(np.int8)


def make_loader(case, loaded_size, patch_size, ranges, batch_size=1):
    dataset = SimpleNamespace(identifiers=["a"], load_case=lambda _: (*case, None, {"class_locations": {}}))
    return CropLoader(dataset, batch_size, loaded_size, patch_size, LABELS, spatial=ranges)


@given(
    kind=st.sampled_from(["3d", "dummy 2d", "2d"]),
    lower=st.tuples(*[st.integers(-9, 5)] * 3),
    is_warped=st.lists(st.booleans(), min_size=1, max_size=3),
    regions=st.sampled_from([None, [(1, 2, 3), (2, 3), 3]]),
    seed=st.integers(0, 999),
)
def test_patches_and_targets_equal_nnunets(kind, lower, is_warped, regions, seed):
    """With the mask for normalisation, deep supervision, and 4 as the ignore label."""
    patch, loaded = {"3d": ((8, 12, 8), (13, 17, 14)), "dummy 2d": ((4, 12, 8), (4, 17, 14))}.get(
        kind, ((12, 8), (17, 14))
    )
    case, scales, dims = make_case((14, 19, 13)), [[1] * len(patch), [0.5] * len(patch)], 2 + (kind == "3d")
    lower = np.array(lower) if kind != "2d" else np.array([3, *lower[1:]])
    upper, ranges = lower + (1, *loaded)[-3:], SpatialRanges((-0.5, 0.5), kind != "3d")
    np.random.seed(seed)
    matrices = [
        next(m for m in iter(lambda: [ranges.draw_matrix()], 0) if m[0] is not None)[0] if w else None
        for w in is_warped
    ]
    loader = make_loader(
        case, loaded, patch, mock.Mock(**{"draw_matrix.side_effect": matrices}), len(matrices)
    )
    pipeline = Pipeline(patch, scales, regions and [*regions, 4], masked_channels=[1])
    with mock.patch.object(crops, "sample_bounding_box", lambda *_: (lower, upper)):
        batch = next(AugmentingLoader(loader, pipeline, CPU))

    stock = nnUNetTrainer.get_training_transforms(
        patch, (0, 0), scales, (), kind == "dummy 2d", [False, True], regions=regions, ignore_label=4
    )
    stock.transforms = [each for each in stock.transforms if not isinstance(each, RandomTransform)]
    (warp,) = (each for each in stock.transforms if isinstance(each, spatial.SpatialTransform))
    box = np.stack([lower, upper], axis=1).tolist()
    for index, matrix in enumerate(matrices):
        image, label_map = (
            torch.tensor(crop_and_pad_nd(array, box, fill)).view(-1, *loaded)
            for array, fill in zip(case, (0, -1), strict=True)
        )
        warp.p_rotation, warp.p_scaling = float(matrix is not None), 0
        with mock.patch.object(
            spatial, f"create_affine_matrix_{dims}d", lambda *_, m=matrix: m[-dims:, -dims:]
        ):
            expected = stock(image=image, segmentation=label_map.short())
        agrees = (batch["data"][index] - expected["image"]).abs() < 1e-4
        assert agrees[0].all()
        assert agrees[1].float().mean() > 0.99  # nnU-Net rounds the labels' weights to fp16
        for actual, target in zip(batch["target"], expected["segmentation"], strict=True):
            assert (actual.dtype, actual.shape[1:]) == (target.dtype, target.shape)
            assert (actual[index] != target).any(0).sum() <= 2


def test_mirroring_keeps_image_and_target_together():
    label_map = np.arange(64, dtype=np.int8).reshape(1, 4, 4, 4)
    loader = make_loader((label_map.astype(np.float32), label_map), (4, 4, 4), (4, 4, 4), None, 64)
    np.random.seed(0)
    batch = next(AugmentingLoader(loader, Pipeline((4, 4, 4), None, None, mirror_axes=(0, 2)), CPU))
    assert torch.equal(batch["data"], batch["target"].float())
    assert set(batch["target"][:, 0, 0, 0, 0].tolist()) == {0, 3, 48, 51}


def start_workers(worker_count, entropy):
    loader = make_loader(
        make_case((14, 19, 13)), (13, 17, 14), (8, 12, 8), SpatialRanges((-0.5, 0.5), False), 3
    )
    return CropWorkers(loader, worker_count, entropy, pin_memory=False)


def test_batches_depend_on_seed_and_not_on_worker_count():
    sums = []
    for worker_count, seed in ((1, 0), (3, 0), (1, 1)):
        workers = start_workers(worker_count, [seed])
        batches = [next(workers) for _ in range(7)]
        workers.close()
        sums.append(
            [float(batch[key][0].sum()) for batch in batches for key in ("plain", "warped") if key in batch]
        )
    assert sums[0] == sums[1] != sums[2]
    assert len(set(sums[0])) == len(sums[0])


def test_worker_error_and_worker_death_reach_trainer():
    with mock.patch.object(crops, "_read_boxes", side_effect=OSError("unreadable case")):
        failing = start_workers(1, [0])
    killed = start_workers(1, [0])
    killed._workers[0].process.kill()
    for workers, message in ((failing, "unreadable case"), (killed, "was killed")):
        with pytest.raises(RuntimeError, match=message):
            [next(workers) for _ in range(2)]
        workers.close()


def test_crop_workers_end_with_killed_trainer():
    def run_trainer():
        next(start_workers(2, [0]))
        os.kill(os.getpid(), signal.SIGKILL)

    reader, writer = multiprocessing.Pipe(duplex=False)  # reads as closed once no process holds the writer
    (process := multiprocessing.get_context("fork").Process(target=run_trainer)).start()
    writer.close()
    assert reader.poll(30)
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_subclass_with_own_transforms_gets_them(workspace, monkeypatch):
    def get_training_transforms(trainer, *args, **kwargs):
        inherited = super(HybridSwinTrainer, trainer).get_training_transforms(*args, **kwargs)
        return lambda **sample: (result := inherited(**sample)) | {"image": result["image"] * 0 + 7}

    shorten("HybridSwin", "augmentation=nnunet")
    monkeypatch.setattr(HybridSwinTrainer, "get_training_transforms", get_training_transforms)
    (trainer := trainer_for("HybridSwin")).initialize()
    assert (next(trainer.get_dataloaders()[0])["data"] == 7).all()
