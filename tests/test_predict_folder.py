"""`nnunet-ext predict` over many cases: failures, second runs, and models that cannot be used."""

import os
import shutil
import sys

import pytest
import torch
from filelock import FileLock

from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.inference.batch import predict_cases
from nnunet_ext.inference.predictor import Predictor

from helpers import cli, load
from stock_models import stock_model

A, B, C = NAMES = [f"BraTS-GLI-9000{seed}-000" for seed in range(3)]


@pytest.fixture
def folders(prepared, tmp_path, monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.delenv(variable, raising=False)
    for seed in range(3):
        write_phantom(tmp_path / "in", seed, shape=(24, 26, 20))
    return tmp_path / "in", tmp_path / "out", stock_model(prepared, tmp_path / "model", folds=(0, 1))


def masks(folder):
    return sorted(path.name.removesuffix(".nii.gz") for path in folder.glob("*.nii.gz"))


def test_a_bad_case_fails_alone_and_loses_its_old_mask(folders, capsys):
    source, out, model = folders
    assert cli("predict", "-i", source, "-o", out, "-m", model, "--probabilities") == 0
    assert cli("evaluate", source, out, "-o", out.with_name("scores.csv")) == 0
    assert "Not scored" not in capsys.readouterr().out
    (source / B / f"{B}-t2w.nii.gz").write_bytes(b"")
    shutil.rmtree(out / "previews")
    (source / "odd.nii").touch()
    assert cli("predict", "-i", source, "-o", out, "-m", model) == 1
    printed = capsys.readouterr()
    assert f"{B}: cannot read" in printed.err
    assert printed.out.count("Left out") == printed.out.count("odd.nii") == 1
    assert masks(out) == list(load(out / "record.json")["cases"]) == [A, C]
    assert len((out / "volumes.csv").read_text().splitlines()) == 3
    assert not list(out.glob(f"probabilities/{B}*"))


def test_a_second_run_keeps_only_what_it_would_make_again(folders):
    source, out, model = folders

    def predicted(*, only=None, probabilities=False, **options):
        predictor = Predictor(model, **{"folds": [0], "preset": "fast"} | options)
        return predict_cases(predictor, source, out, only=only, probabilities=probabilities).predicted

    assert predicted(only=[A]) == [A]
    assert predicted() == [B, C]
    assert predicted() == []

    scan = source / A / f"{A}-t1c.nii.gz"
    before = scan.stat()
    shutil.copy(source / B / f"{B}-t1c.nii.gz", scan)
    os.utime(scan, ns=(before.st_atime_ns, before.st_mtime_ns))
    (out / f"{C}.nii.gz").write_bytes(b"edited by hand")
    assert predicted() == [A, C]
    assert [path.read_bytes() for path in out.glob(f"earlier_runs/*/{C}.nii.gz")] == [b"edited by hand"]
    assert predicted(only=[B], probabilities=True) == [B]

    for change in (
        {"folds": [1]},
        {"scheme": "msd"},
        {"settings": {"tile_step": 0.9}},
        {"min_et_mm3": 5},
        {},
    ):
        assert predicted(only=[A], **change) == masks(out) == [A]
    shutil.copy(model / "fold_1" / "checkpoint_final.pth", model / "fold_0")
    assert predicted(only=[A]) == [A]
    (out / "record.json").unlink()
    assert predicted(only=[A], folds=[1]) == [A]


def test_an_interrupted_run_resumes(folders, monkeypatch):
    source, out, model = folders
    predictor = Predictor(model, folds=[0])
    stages = iter([predictor.infer])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(predictor, "infer", lambda *arguments: next(stages, interrupt)(*arguments))
        predict_cases(predictor, source, out)
    (out / f".partial-0-{B}.nii.gz").touch()
    done = predict_cases(predictor, source, out)
    assert (done.kept, done.predicted, masks(out)) == ([A], [B, C], NAMES)


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_refusals_name_their_cause_and_change_nothing(folders, capsys):
    source, out, model = folders

    def refusal(*options, output=out):
        assert cli("predict", "-i", source, "-o", output, "-m", model, *options) == 1
        return capsys.readouterr().err

    assert "no fold_3/checkpoint_final.pth" in refusal("-f", 3)
    assert "is no model" in refusal("-m", model / "fold_0")
    assert "no case nobody" in refusal("--cases", "nobody")
    assert "nearest is 'tile_step'" in refusal("--set", "tilestep=1")
    assert "bad setting: tile_step=2" in refusal("--set", "tile_step=2")
    assert "no device cuda:99" in refusal("--device", "cuda:99")
    assert "give either -i" in refusal("--t1", "x.nii")
    assert "did not write" in refusal(output=source / A)
    assert not out.exists()

    (out / ".receipts").mkdir(parents=True)
    with FileLock(out / ".receipts" / ".lock"):
        assert "another job" in refusal()

    plans = (model / "plans.json").read_text()
    for name in ("os.mkdir", "torch.nn.Absent", "this.s"):
        (model / "plans.json").write_text(plans.replace("torch.nn.LeakyReLU", name))
        assert f"{name}, which is no layer" in refusal()
    assert "this" not in sys.modules
    (model / "plans.json").write_text(plans.replace("PlainConvUNet", "AbsentUNet"))
    assert "AbsentUNet, which is no layer or network" in refusal()

    checkpoint = model / "fold_0" / "checkpoint_final.pth"
    torch.save(torch.load(checkpoint, weights_only=False) | {"x": _Trap(out / "ran")}, checkpoint)
    assert "could run code" in refusal()
    assert not (out / "ran").exists()
    checkpoint.write_bytes(checkpoint.read_bytes()[:2000])
    assert "is damaged" in refusal()


def test_cases_are_shared_among_devices(folders):
    source, out, model = folders
    predict_cases(predictor := Predictor(model, device="cpu"), source, out)
    predictor.devices = [torch.device("cpu", index) for index in range(2)]
    (source / B / f"{B}-t2w.nii.gz").write_bytes(b"")
    outcome = predict_cases(predictor, source, shared := out.with_name("shared"))
    assert (outcome.predicted, list(outcome.failed)) == ([A, C], [B])
    assert {case["device"] for case in load(shared / "record.json")["cases"].values()} == {"cpu:0", "cpu:1"}
    assert all(
        (shared / f"{name}.nii.gz").read_bytes() == (out / f"{name}.nii.gz").read_bytes() for name in (A, C)
    )
