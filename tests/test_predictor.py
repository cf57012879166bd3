"""Our volume predictor behind nnU-Net's Python API."""

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_ext.errors import UserError
from nnunet_ext.inference import sweep

from helpers import CPU, TINY, cli, shorten, trained


def predictor_for(folder, folds=(0,), **options):
    predictor = nnUNetPredictor(device=CPU, allow_tqdm=False, **options)
    predictor.initialize_from_trained_model_folder(folder, folds)
    return predictor


def volume(seed=0):
    return torch.randn(4, 12, 29, 37, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("configuration", "patch"), [("3d_fullres", "16,16,16"), ("2d", "16,24")])
def test_equals_the_stock_loop_over_tiles_mirrors_and_folds(workspace, configuration, patch):
    tiny = ["widths=4,8,8,8,8", "head_size=4", f"patch_size={patch}", "mirror_axes=[0,1]", "precision=fp32"]
    short = [
        "epochs=1",
        "iterations_per_epoch=2",
        "validation_iterations=1",
        "batch_size=2",
        "learning_rate=0.01",
    ]
    assert cli("configure", 1, "--from", configuration, "--set", *tiny, *short) == 0
    folders = [
        trained("HybridSwin", fold=f, configuration=configuration, plans="nnUNetPlans").output_folder_base
        for f in (0, 1)
    ]
    predictor = predictor_for(folders[0], (0, 1), tile_step_size=0.8)
    ours = predictor.predict_logits_from_preprocessed_data(volume())
    stock = []
    for weights in predictor.list_of_parameters:
        predictor.network.load_state_dict(weights)
        stock.append(
            nnUNetPredictor.predict_sliding_window_return_logits.__wrapped__(predictor, volume()).float()
        )
    # nnU-Net sums in fp16, which is coarse in the corners, where its weights are tiny.
    assert (ours - sum(stock) / 2).abs().quantile(0.9) < 2e-3 < (stock[0] - stock[1]).abs().median()


@pytest.mark.parametrize("method", TINY)
def test_options_wrappers_and_nan(workspace, method, monkeypatch):
    shorten(method, "tile_step=0.9", "patch_size=16,16" + ",16" * (method == "HybridSwin"), "precision=fp32")
    folder = trained(method).output_folder_base

    def logits(**options):
        return predictor_for(folder, **options).predict_logits_from_preprocessed_data(volume())

    stored = logits()
    assert (stored.shape, stored.dtype) == ((3, 12, 29, 37), torch.float32)
    assert torch.equal(logits(tile_step_size=0.9), stored)
    assert not torch.equal(logits(tile_step_size=0.6), stored)
    unmirrored = logits(use_mirroring=False)
    assert not torch.equal(unmirrored, stored)

    predictor = predictor_for(folder)
    predictor.network = torch.compile(predictor.network, backend="eager")
    assert torch.equal(predictor.predict_sliding_window_return_logits(input_image=volume()), stored)
    with monkeypatch.context() as patch:
        patch.setattr(sweep, "batch_voxels", lambda device: 1)
        assert torch.allclose(logits(), stored, atol=1e-4)

    assert cli("configure", "--model", folder, "--set", "mirror_axes=[]") == 0
    assert torch.equal(logits(), unmirrored)

    next(t for name, t in predictor.list_of_parameters[0].items() if "seg_layers.0" in name).fill_(np.nan)
    with pytest.raises(UserError, match="network gave NaN"):
        predictor.predict_logits_from_preprocessed_data(volume())


def test_sampling_settings_change_without_training_again(workspace):
    shorten("Diffusion")
    folder = trained("Diffusion").output_folder_base
    results = []
    for change in ("steps=2", "steps=5", "et_samples=3", "refine=false"):
        assert cli("configure", "--model", folder, "--set", change) == 0
        predictor = predictor_for(folder)
        predictor.list_of_parameters[0]["classes.seg_layers.0.bias"][0] = 5  # tumour everywhere
        results.append(predictor.predict_logits_from_preprocessed_data(volume()).numpy().tobytes())
    assert len(set(results)) == 4
