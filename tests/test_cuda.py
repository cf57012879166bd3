"""What needs a GPU. benchmarks/gpu.py runs these."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nnunet_ext import hardware
from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.networks.base import Geometry
from nnunet_ext.networks.recomputing import set_recomputing

from helpers import SHORT, TINY, cli, shorten, stock, trained, trainer_for, voxels
from stock_models import stock_model
from test_fast_paths import assert_attention_agrees
from test_hybrid_swin import errors_against_reference, small

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("size", "window", "shift", "channels"),
    [((16, 9, 15), 7, 3, 32), ((14, 7, 4), 7, 0, 32), ((9, 20), 4, 2, 8)],
)
def test_attention_kernels_equal_masked_attention(size, window, shift, channels):
    assert_attention_agrees(size, window, shift, CUDA, channels)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_kernels_equal_float64(dtype, tolerance):
    from kernel_checks import Checker  # imports Triton

    checker = Checker(CUDA, dtype, tolerance)
    checker.check_attention((2, 32, 16, 20), 3, 16)
    checker.check_attention((2, 9, 20), 0, 8)
    for channels, outputs, dilation in ((8, 24, 1), (24, 24, 2), (32, 32, 5)):
        checker.check_convolution((2, 12, 13, 70), channels, outputs, dilation)
    for channels, slope in ((24, 0.0), (320, 0.01), (48, 1.0)):
        checker.check_norm((2, 15, 16, 17), channels, slope)


@pytest.mark.parametrize(
    ("method", "setting"), [("HybridSwin", "optimizer=muon"), ("Diffusion", "precision=fp16")]
)
def test_step_does_not_wait_for_device(workspace, monkeypatch, method, setting):
    monkeypatch.setenv("nnUNet_compile", "false")
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    shorten(method, "augmentation=nnunet", "epochs=100", setting)
    (trainer := trainer_for(method, device=CUDA)).on_train_start()
    trainer.network.train()
    try:
        for step in range(60):
            torch.cuda.set_sync_debug_mode(
                "error" if step >= 30 else "default"
            )  # first uses check the kernels
            trainer.train_step(next(trainer.dataloader_train))
    finally:
        torch.cuda.set_sync_debug_mode("default")
        trainer.on_train_end()
    assert trainer.skipped_steps < 16


@pytest.mark.parametrize(
    ("precision", "compiled", "recomputing"),
    [("bf16", False, False), ("fp16", False, True), ("bf16", True, False)],
)
def test_mixed_precision_stays_close_to_the_reference(precision, compiled, recomputing):
    network = small(Geometry.isotropic(3, 2), widths=(8, 16, 16, 16, 16), head_size=16).to(CUDA)
    set_recomputing(network, recomputing)
    run = torch.compile(network, fullgraph=True) if compiled else network
    run = hardware.autocast(hardware.compute_dtype(precision, CUDA), CUDA)(run)
    logits, gradients = errors_against_reference(network, lambda image: run(image.to(CUDA)), (16, 16, 16))
    assert logits < 0.03
    assert gradients < 0.2


@pytest.mark.parametrize("method", TINY)
def test_saved_compiled_and_loaded_plain_through_the_stock_commands(workspace, method, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    shorten(method, "epochs=1", "learning_rate=0.01", *["depths=1,1,1"] * (method == "HybridSwin"))
    options = f"-tr {method}Trainer -p {method}Plans"
    assert "Using torch.compile" in stock(f"nnUNetv2_train 1 {TINY[method][0]} 0 {options}").stdout
    model = next(workspace.glob(f"nnUNet_results/*/{method}Trainer*"))
    (validated,) = model.glob("fold_0/validation/*.nii.gz")
    name, scans = validated.name.removesuffix(".nii.gz"), workspace / "nnUNet_raw/Dataset001_BraTS/imagesTr"
    assert cli("predict", "-i", scans, "--cases", name, "-o", workspace / "out", "-m", model) == 0
    assert (voxels(workspace / "out" / validated.name) != voxels(validated)).mean() < 1e-3
    assert (
        cli("predict", "-i", scans, "--cases", name, "-o", workspace / "cpu", "-m", model, "--device", "cpu")
        == 0
    )


@pytest.mark.parametrize("options", [{"folds": (0, 1)}, {"resenc": True}, {"configuration": "2d"}])
def test_stock_models_give_the_cpus_probabilities(prepared, tmp_path, options):
    model, case = stock_model(prepared, tmp_path / "model", **options), write_phantom(tmp_path, 9)
    wanted = Predictor(model, device="cpu", settings={"precision": "fp32"}).predict(case).probabilities["TC"]
    exact, fast = (
        Predictor(model, preset=preset).predict(case).probabilities["TC"] for preset in ("exact", "fast")
    )
    assert np.abs(exact - wanted).max() < 0.01 < wanted.std()
    on_cpu = Predictor(model, device="cpu", preset="fast", settings={"precision": "fp32"})
    assert np.abs(fast - on_cpu.predict(case).probabilities["TC"]).mean() < 0.1 * wanted.std()


@pytest.mark.parametrize(("gigabytes", "fit"), [(11, (1, False)), (6, (1, True))])
def test_the_papers_patch_trains_on_a_small_card(workspace, monkeypatch, gigabytes, fit):
    """A 12 GB card leaves 11 beside CUDA's context."""
    monkeypatch.setenv("nnUNet_compile", "false")
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    assert (
        cli(
            "configure",
            1,
            "-p",
            "HybridSwinPlans",
            "--from",
            "3d_paper",
            "--set",
            *SHORT,
            "augmentation=none",
        )
        == 0
    )
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gigabytes * 1e9 / torch.cuda.mem_get_info()[1]))
    try:
        trainer = trained("HybridSwin", configuration="3d_paper", device=CUDA)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (trainer.configuration_manager.patch_size, trainer.budget.steps) == ([128] * 3, 4)
    assert (trainer.micro_batch, trainer.network.mscams[0].recomputes) == fit


def test_benchmark_trains_and_scores_a_method_and_a_baseline(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_compile", "false")
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    options = "--models hybrid-swin nnunet --folds 0 --minutes 0.02"
    assert cli("benchmark", 1, *options.split(), "-o", workspace / "out") == 0
    costs = csv.DictReader((workspace / "out/costs.csv").read_text().splitlines())
    assert [row["model"] for row in costs if float(row["training_peak_gb"]) > 0] == ["hybrid-swin", "nnunet"]
    assert torch.cuda.get_device_name() in (workspace / "out/report.html").read_text()


def test_a_compiled_rank_trains_and_validates_under_nccl(workspace, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    shorten("Diffusion", "epochs=1")
    dist.init_process_group("nccl", f"file://{workspace}/rendezvous", rank=0, world_size=1)
    try:
        trainer = trained("Diffusion", device=CUDA)
        trainer.perform_actual_validation()
    finally:
        dist.destroy_process_group()
    assert isinstance(trainer.network, torch.nn.parallel.DistributedDataParallel)
    assert (trainer.budget.steps, trainer.bad_steps) == (2, 0)
    assert (Path(trainer.output_folder) / "validation" / "summary.json").is_file()
