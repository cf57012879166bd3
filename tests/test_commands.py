"""The commands that users type, each in a new process."""

import os
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from nnunet_ext import doctor
from nnunet_ext.brats.phantoms import write_phantom

from helpers import TINY, cli, preprocessed, shorten, stock, voxels


def python(code, **kwargs):
    return stock(f'{sys.executable} -c "{code}"', **kwargs).stdout


def test_the_hook_loads_nothing_and_patches_only_the_finder():
    loaded = python("import sys; print(*sys.modules)").split()
    assert {m for m in loaded if m.startswith(("nnunet", "torch", "numpy"))} == {
        "nnunet_ext",
        "nnunet_ext.plugin",
        "nnunet_ext.plugin.discovery",
    }
    stock_trainer = python(
        "import sys; from nnunetv2.utilities.find_objects import *; "
        "print(recursive_find_trainer_class_by_name('nnUNetTrainer').__module__, *sys.modules)"
    ).split()
    assert stock_trainer[0] == "nnunetv2.training.nnUNetTrainer.nnUNetTrainer"
    assert {m for m in stock_trainer if m.startswith("nnunet_ext")} <= set(loaded)


def test_import_does_not_load_torch(empty_workspace):
    folder = write_phantom(empty_workspace, 0, shape=(16, 16, 16))
    run = f"from nnunet_ext.cli.main import main; main(['import', '{folder}', '-d', '1'])"
    assert python(f"import sys; {run}; print('torch' in sys.modules)").endswith("False\n")
    assert (empty_workspace / "nnUNet_raw" / "Dataset001_BraTS").is_dir()


def test_doctor_finds_our_classes_and_gives_the_fix_for_a_missing_variable(
    empty_workspace, monkeypatch, capsys
):
    monkeypatch.delenv("nnUNet_results")
    assert cli("doctor") == 1
    report = capsys.readouterr().out
    assert report.count("found by nnU-Net") == 8
    assert report.count("FIX") == 1
    assert all(state in report for state in ("step on ", "trains, saves and continues", "and ours agree"))
    assert "export nnUNet_results=" in report


@pytest.mark.parametrize(("torch_version", "finding_count"), [("2.15.0", 0), ("2.16.0+cu130", 1)])
def test_doctor_explains_clash_of_torch_and_monai(monkeypatch, torch_version, finding_count):
    monkeypatch.setattr(doctor.metadata, "version", {"torch": torch_version, "monai": "1.6.2"}.get)
    assert ["torch.jit.interface" in finding.state for finding in doctor._monai()] == [True] * finding_count


def test_the_demo_refuses_a_used_folder_and_too_few_cases(tmp_path, capsys):
    write_phantom(tmp_path / "cases", 0, shape=(16, 16, 16))
    assert cli("demo", "-o", tmp_path) == 1
    assert "is not empty" in capsys.readouterr().err
    assert cli("demo", "--data", tmp_path / "cases", "-o", tmp_path / "demo") == 1
    assert "the demo needs 5" in capsys.readouterr().err
    assert not (tmp_path / "demo").exists()


@pytest.mark.parametrize("method", TINY)
def test_a_copied_model_predicts_what_its_validation_did(workspace, method):
    shorten(method, "iterations_per_epoch=15", "epochs=1")
    model = f"-tr {method}Trainer -p {method}Plans -device cpu"
    stock(f"nnUNetv2_train 1 {TINY[method][0]} all {model} --npz")
    copy = shutil.move(next(workspace.glob("nnUNet_results/*/*")), workspace / "else where")
    images = workspace / "nnUNet_raw" / "Dataset001_BraTS" / "imagesTr"
    out, bare = workspace / "out", {k: v for k, v in os.environ.items() if not k.startswith("nnUNet_")}
    options = "-f all -device cpu --save_probabilities -npp 2 -nps 1"
    stock(f"nnUNetv2_predict_from_modelfolder -i {images} -o {out} -m '{copy}' {options}", env=bare)

    masks = list(out.glob("*.nii.gz"))
    assert len(masks) == 5
    for mask in masks:
        validated, case = Path(copy, "fold_all", "validation", mask.name), mask.name.split(".")[0]
        assert np.array_equal(voxels(mask), voxels(validated))
        assert np.array_equal(nib.load(mask).affine, nib.load(images / f"{case}_0000.nii.gz").affine)
        ours, theirs = (np.load(f.with_name(f"{case}.npz"))["probabilities"] for f in (mask, validated))
        assert np.allclose(ours, theirs, rtol=0, atol=1e-6)  # the export rounds by its thread count
        assert ours.std() > 0.01


def test_a_user_subclass_is_found_and_our_errors_have_no_traceback(workspace, monkeypatch):
    (workspace / "mine").mkdir()
    (workspace / "mine" / "my_trainer.py").write_text(
        "from nnunet_ext.trainers import HybridSwinTrainer\nclass MyTrainer(HybridSwinTrainer): pass\n"
    )
    monkeypatch.setenv("nnUNet_extTrainer", str(workspace / "mine"))
    plans = preprocessed("HybridSwinPlans.json")
    plans.write_text(plans.read_text().replace('"minutes"', '"minuts"'))
    done = stock("nnUNetv2_train 1 3d_small 0 -tr MyTrainer -p HybridSwinPlans -device cpu", check=False)
    assert done.returncode == 1
    assert done.stderr.endswith("there is no setting 'minuts'. The nearest is 'minutes'.\n")
    assert "Traceback" not in done.stderr
