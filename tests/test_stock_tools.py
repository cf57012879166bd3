"""nnU-Net's other commands on our models, models of earlier formats, and releases that move a seam."""

import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import blosc2
import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name

from nnunet_ext import doctor
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json
from nnunet_ext.plugin import seams
from nnunet_ext.plugin.versions import IS_2_9

from helpers import CPU, SHORT, TINY, cli, load, shorten, stock, voxels
from in_process import command, fold_of, run_state, train

needs_2_9 = pytest.mark.skipif(not IS_2_9, reason="needs nnU-Net 2.9")
both = pytest.mark.parametrize("method", TINY)


def predict(workspace, method, model, options=""):
    """One case, by the stock command. Returns the output folder."""
    images, out = workspace / "one", workspace / f"{method} out"
    images.mkdir(exist_ok=True)
    for channel, image in enumerate(sorted(workspace.glob("nnUNet_raw/*/imagesTr/*"))[:4]):
        shutil.copy(image, images / f"case_{channel:04d}.nii.gz")
    shutil.rmtree(out, ignore_errors=True)
    command(
        f"nnUNetv2_predict -i {images} -o '{out}' -d 1 -f 0 -tr {method}Trainer {model} -device cpu "
        f"-npp 0 -nps 0 --save_probabilities {options}"
    )
    return out


def probabilities(folder):
    return np.load(folder / "case.npz")["probabilities"]


def test_models_are_ranked_exported_installed_and_ensembled(workspace):
    before, short = {}, [*SHORT, "epochs=1", "patch_size=32,32", "mirror_axes=[]"]
    for method in TINY:
        sizes = [setting for setting in TINY[method][1] if "widths" in setting or "head" in setting]
        assert cli("configure", 1, "--from", "2d", "--set", *short, *sizes) == 0
        command(f"nnUNetv2_train 1 2d 0 -tr {method}Trainer -device cpu --npz")
        before[method] = probabilities(predict(workspace, method, "-c 2d"))

    command("nnUNetv2_find_best_configuration 1 -c 2d -tr HybridSwinTrainer DiffusionTrainer -f 0")
    (information,) = workspace.glob("nnUNet_results/*/inference_information.json")
    scores = load(information)["all_results"]
    assert sorted(name.partition("_")[0] for name in scores) == [
        "DiffusionTrainer",
        "HybridSwinTrainer",
        "ensemble",
    ]
    assert np.isfinite(list(scores.values())).all()

    for method in TINY:
        command(f"nnUNetv2_export_model_to_zip -d 1 -c 2d -tr {method}Trainer -f 0 -o {workspace / method}")
    for folder in ("nnUNet_results", "nnUNet_preprocessed"):
        shutil.rmtree(workspace / folder)
    outputs = []
    for method in TINY:
        command(f"nnUNetv2_install_pretrained_model_from_zip {workspace / method}")
        outputs.append(predict(workspace, method, "-c 2d"))
        assert np.array_equal(probabilities(outputs[-1]), before[method])

    command(f"nnUNetv2_ensemble -i '{outputs[0]}' '{outputs[1]}' -o {workspace / 'both'} --save_npz")
    mean = np.mean(list(before.values()), axis=0)
    assert np.allclose(probabilities(workspace / "both"), mean)
    assert np.count_nonzero(voxels(workspace / "both" / "case.nii.gz")) == (mean > 0.5).any(0).sum() > 0


@needs_2_9
@both
def test_streaming_and_hub_give_masks_of_nnunetv2_predict(workspace, method, monkeypatch):
    from nnunetv2.hub import client

    shorten(method, "tile_step=0.9", "epochs=1", "iterations_per_epoch=8")
    model = train(method).parent
    arguments = f"-c {TINY[method][0]} -p {method}Plans -tr {method}Trainer"
    expected = predict(workspace, method, arguments)
    options = f"-i {workspace / 'one'} -device cpu -npp 1 -nps 1 --save_probabilities"
    command(f"nnUNetv2_predict_streaming {options} -o {workspace / 'streaming'} -d 1 -f 0 {arguments}")

    # The hub predicts only registered models, so a registry of this one stands in for it.
    record = mock.MagicMock()
    record["variants"]["local"].__getitem__.side_effect = {
        "configuration": TINY[method][0],
        "mirroring_axes": [0],
    }.get
    dataset = load(model / "dataset.json")
    monkeypatch.setattr(client, "load_index", lambda _: {"datasets": {record["dataset"]: dataset}})
    monkeypatch.setattr(client, "resolve", lambda *_: (record, "local"))
    monkeypatch.setattr(client, "check_trainer", lambda *_: None)
    monkeypatch.setattr(client, "download", lambda *_: str(model))
    for name in ("describe", "citation_text"):
        monkeypatch.setattr(client.HubModel, name, lambda *_, **__: "")
    monkeypatch.setattr(client.HubModel, "provenance", lambda _: {})
    command(f"nnUNetv2_hub predict local {options} -o {workspace / 'hub'} -f 0 --tta")

    for directory in (workspace / "streaming", workspace / "hub"):
        assert np.array_equal(voxels(directory / "case.nii.gz"), voxels(expected / "case.nii.gz"))
        stored = blosc2.open(directory / "case.b2nd", mode="r")[:] / np.iinfo(np.uint16).max
        assert np.abs(stored - probabilities(expected)).max() < 1e-4 < stored.std()


def test_unet_trainer_predicts_with_stored_tile_step(workspace):
    assert cli("configure", 1, "--from", "2d", "--set", *SHORT, "epochs=1", "patch_size=16,16") == 0
    with mock.patch.object(nnUNetTrainer, "perform_actual_validation"):
        command("nnUNetv2_train 1 2d 0 -tr UNetRecipeTrainer -device cpu")
    overlapping = probabilities(predict(workspace, "UNetRecipe", "-c 2d", "--disable_tta"))
    expected = probabilities(predict(workspace, "UNetRecipe", "-c 2d", "--disable_tta -step_size 1"))
    assert (
        cli("configure", "--model", next(workspace.glob("nnUNet_results/*/UNet*")), "--set", "tile_step=1")
        == 0
    )
    assert np.array_equal(probabilities(predict(workspace, "UNetRecipe", "-c 2d", "--disable_tta")), expected)
    assert not np.array_equal(overlapping, expected)


def extract_format_1_models(workspace):
    with tarfile.open(Path(__file__).with_name("data") / "format1.tar.xz") as models:
        models.extractall(workspace / "nnUNet_results" / "Dataset001_BraTS", filter="data")


@needs_2_9
@both
def test_converted_format_1_model_predicts_alike_and_stays_finished(workspace, method):
    extract_format_1_models(workspace)
    fold, arguments = fold_of(method), f"-c {TINY[method][0]} -p {method}Plans"
    (fold / "checkpoint_latest.pth").rename(fold / "checkpoint_final.pth")  # only finished runs are converted
    expected = probabilities(predict(workspace, method, arguments))
    command(f"nnUNetv2_convert_checkpoints_to_safetensors -i {fold.parent}")
    (converted,) = fold.glob("checkpoint_*")
    content = converted.read_bytes()
    train(method, "--c")
    assert (converted.suffix, converted.read_bytes()) == (".safetensors", content)
    assert np.array_equal(probabilities(predict(workspace, method, arguments)), expected)
    assert cli("predict", "-i", workspace / "one", "-o", workspace / "ours", "-m", fold.parent) == 0


@both
def test_a_model_of_format_1_predicts_and_resumes_and_a_later_format_is_refused(workspace, method):
    """These models of format 1 were stored after one of two epochs, with their logits. Never renew them."""
    extract_format_1_models(workspace)
    fold, name = fold_of(method), TINY[method][0]
    expected = torch.from_numpy(np.load(fold.parent / "logits.npy")).float()
    image = torch.arange(4 * expected[0, 0].numel()).float().sin().view(1, 4, *expected.shape[2:])
    predictor = nnUNetPredictor(device=CPU)
    predictor.initialize_from_trained_model_folder(str(fold.parent), [0], "checkpoint_latest.pth")
    with torch.no_grad():
        torch.testing.assert_close(predictor.network.eval()(image), expected, rtol=2e-3, atol=2e-3)

    assert run_state(train(method, "--c"), "final")["steps"] == 4
    assert not (fold.parent / "earlier_runs").exists()
    assert probabilities(predict(workspace, method, f"-c {name} -p {method}Plans")).std() > 0

    plans = load(fold.parent / "plans.json")
    plans["configurations"][name]["nnunet_ext"]["format"] = 2
    write_json(fold.parent / "plans.json", plans)
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        predict(workspace, method, f"-c {name} -p {method}Plans")


def test_a_moved_seam_is_named_by_our_trainers_and_by_doctor(empty_workspace, monkeypatch, capsys):
    assert not seams.moved()
    monkeypatch.delattr(nnUNetPredictor, "predict_sliding_window_return_logits")
    monkeypatch.setattr(nnUNetTrainer, "perform_actual_validation", lambda self, npz: None)
    seams.require.cache_clear()
    with pytest.raises(UserError, match=r"(?s)pip install.*takes no save_probabilities.*predict_sliding"):
        command("nnUNetv2_train 1 2d 0 -tr DiffusionTrainer")
    assert recursive_find_trainer_class_by_name("nnUNetTrainer") is nnUNetTrainer

    for check in ("_discovery", "_self_test"):  # which would ask another process
        monkeypatch.setattr(doctor, check, tuple)
    assert cli("doctor") == 1
    assert capsys.readouterr().out.count("FIX seam in nnU-Net") == 2


def test_the_hook_breaks_no_program_when_its_own_seams_have_moved(tmp_path):
    for module in ("__init__", "utilities/find_class_by_name", "run/run_training"):
        (path := tmp_path / "nnunetv2" / f"{module}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("print(end='.')")
    code = "import nnunetv2.utilities.find_class_by_name, nnunetv2.run.run_training"
    done = stock(f"{sys.executable} -c '{code}'", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("...", "")
