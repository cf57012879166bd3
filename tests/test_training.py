"""What both trainers share, run in this process."""

import itertools
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch.utils._python_dispatch import TorchDispatchMode

from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.checkpoint_paths import FINAL
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json
from nnunet_ext.networks import layers, norms
from nnunet_ext.networks.hybrid_swin import attention
from nnunet_ext.settings.hybrid_swin import HybridSwinSettings
from nnunet_ext.training.budget import Budget

from helpers import SHORT, TINY, checkpoint, cli, load, preprocessed, shorten, trained, trainer_for

both = pytest.mark.parametrize("method", TINY)


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def interrupt_in_second_epoch(trainer):
    def interrupt():
        if trainer.current_epoch == 1:
            raise KeyboardInterrupt

    trainer.on_validation_epoch_start = lambda start=trainer.on_validation_epoch_start: interrupt() or start()
    with pytest.raises(KeyboardInterrupt):
        trainer.run_training()


@given(steps=st.integers(1, 300), warmup=st.floats(0, 0.9))
def test_the_rate_rises_then_falls_and_is_never_zero(steps, warmup):
    settings = HybridSwinSettings(epochs=1, iterations_per_epoch=steps, warmup=warmup, learning_rate=1)
    rates = [Budget(settings, None, step).rate() for step in range(steps)]
    peak = int(np.argmax(rates))
    assert rates[: peak + 1] == sorted(rates[: peak + 1])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert 0 < min(rates) <= max(rates) <= 1
    assert abs(peak - warmup * steps) <= 1


def test_a_budget_in_minutes_ends_the_run_and_drives_the_rate(workspace, monkeypatch):
    shorten("HybridSwin", "epochs=1000", "iterations_per_epoch=4", "minutes=1")
    trainer = trainer_for("HybridSwin")
    monkeypatch.setattr(
        time, "monotonic", lambda: 10.0 * trainer.budget.steps if trainer.was_initialized else 0
    )
    trainer.run_training()
    assert (trainer.budget.steps, trainer.current_epoch) == (6, 2)
    assert trainer.optimizer.param_groups[0]["lr"] < trainer.initial_lr / 4


def test_compiling_costs_none_of_the_budget_and_leaves_no_trace(workspace, monkeypatch):
    shorten("HybridSwin", "epochs=1", "iterations_per_epoch=3", "minutes=1")
    trainer, clock = trainer_for("HybridSwin"), [0]
    loss = trainer.training_loss
    trainer.training_loss = lambda *batch: clock.append(600) or loss(*batch)
    monkeypatch.setattr(time, "monotonic", lambda: clock[-1])
    trainer.run_training()
    assert trainer.budget.steps == 3
    assert {int(n) for name, n in trainer.network.named_buffers() if name.endswith("tracked")} == {3}


@both
def test_a_resumed_run_ends_as_the_whole_one_and_keeps_its_own_settings(workspace, method):
    shorten(method, "augmentation=mirror")
    whole = checkpoint(trained(method))
    interrupt_in_second_epoch(trainer_for(method))
    shorten(method, "learning_rate=0.5", "widths=" + ",".join(["16"] * (5 if method == "HybridSwin" else 4)))
    resumed = checkpoint(trained(method, resume=True))
    assert same(whole["network_weights"], resumed["network_weights"])
    assert whole["logging"]["lrs"] == resumed["logging"]["lrs"]


def test_the_checkpoint_holds_the_average_which_starts_from_pretrained_weights(workspace):
    shorten("HybridSwin")
    first = trained("HybridSwin")
    saved, name = checkpoint(first), "decoder.blocks.0.0.conv.weight"
    assert not torch.equal(
        saved["network_weights"][name], saved["optimizer_state"]["nnunet_ext"]["trained_weights"][name]
    )

    cli("configure", 1, "-p", "HybridSwinPlans", "--from", "3d_small", "--name", "tuned", "--set", "seed=5")
    tuned = trainer_for("HybridSwin", configuration="tuned")
    maybe_load_checkpoint(tuned, False, False, f"{first.output_folder}/{FINAL}")
    steps, step = [], tuned.train_step
    tuned.train_step = lambda batch: (step(batch), steps.append(tuned.network.state_dict()[name].clone()))[0]
    tuned.run_training()
    average = saved["network_weights"][name]
    assert torch.allclose(steps[0], average, atol=2 * tuned.initial_lr)
    for index, weights in enumerate(steps):
        average = weights.lerp(average, index / (index + 9))
    assert torch.allclose(checkpoint(tuned)["network_weights"][name], average, atol=1e-6)


def test_starting_again_keeps_the_earlier_run(workspace):
    shorten("HybridSwin")
    first = trained("HybridSwin")
    before = Path(first.output_folder, FINAL).read_bytes()
    shorten("HybridSwin", "window=2")
    trained("HybridSwin")
    (earlier,) = Path(first.output_folder_base).glob("earlier_runs/*")
    assert (earlier / "fold_0" / FINAL).read_bytes() == before
    windows = [
        load(f / "plans.json")["configurations"]["3d_small"]["nnunet_ext"]["window"]
        for f in (earlier, earlier.parents[1])
    ]
    assert windows == [4, 2]


def test_folds_of_one_model_must_share_their_settings(workspace):
    shorten("HybridSwin")
    model = Path(trained("HybridSwin", fold="all").output_folder_base)
    assert cli("configure", "--model", model, "--set", "tile_step=1") == 0
    assert trained("HybridSwin", fold=4).settings.tile_step == 1
    before = (model / "plans.json").read_bytes()
    shorten("HybridSwin", "mscam=false")
    with pytest.raises(UserError, match="other values of mscam"):
        trained("HybridSwin", fold=1)
    assert cli("configure", "--model", model, "--set", "window=2") == 1
    assert (model / "plans.json").read_bytes() == before


def test_a_fold_that_is_being_trained_is_refused(workspace):
    shorten("HybridSwin")
    (running := trainer_for("HybridSwin")).results.lock()
    with pytest.raises(UserError, match="another job"):
        trained("HybridSwin")
    running.results.unlock()


def test_augmentation_leaves_the_cached_cases_alone(workspace):
    shorten("HybridSwin", "patch_size=8,8,8")  # small enough to be cut out with no padding, and so no copy
    loader, _ = (trainer := trained("HybridSwin")).get_dataloaders()
    for _ in range(50):
        next(loader)
    cached, fresh = loader.crops._data, trainer.get_tr_and_val_datasets()[0]
    assert len(cached.cases) == 4
    for case in cached.cases:
        assert np.array_equal(cached.load_case(case)[0][:], fresh.load_case(case)[0][:])


def poisoned(trainer, bad):
    count, step = itertools.count(), trainer.train_step
    trainer.train_step = lambda batch: step(
        batch | {"data": batch["data"] * (np.nan if next(count) in bad else 1)}
    )
    return trainer


def test_a_passing_nan_is_skipped(workspace):
    shorten("HybridSwin")
    (trainer := poisoned(trainer_for("HybridSwin"), {2})).run_training()
    assert all(tensor.isfinite().all() for tensor in checkpoint(trainer)["network_weights"].values())


def test_lasting_nan_stops_the_run_and_keeps_the_last_good_checkpoint(workspace):
    shorten("HybridSwin", "epochs=20")
    trainer = poisoned(trainer_for("HybridSwin"), range(2, 99))
    with pytest.raises(UserError, match="NaN"):
        trainer.run_training()
    assert checkpoint(trainer, "latest")["current_epoch"] == 1
    assert not Path(trainer.output_folder, FINAL).exists()


def test_a_failed_save_leaves_the_old_checkpoint(workspace, monkeypatch):
    shorten("HybridSwin")
    trainer = trained("HybridSwin")
    before = {path: path.read_bytes() for path in Path(trainer.output_folder).glob("checkpoint_*")}

    def fail(_, file):
        file.write(b"half") if hasattr(file, "write") else Path(file).write_bytes(b"half")
        raise OSError

    monkeypatch.setattr(nnUNetTrainer, "save_checkpoint", fail)
    with pytest.raises(OSError):
        trainer.save_checkpoint(f"{trainer.output_folder}/{FINAL}")
    assert {path: path.read_bytes() for path in Path(trainer.output_folder).glob("checkpoint_*")} == before


@both
@pytest.mark.parametrize(("configuration", "label_based"), [("2d", True), ("3d_fullres", False)])
def test_trains_on_stock_plans_in_bf16(workspace, method, configuration, label_based):
    if label_based:
        description = load(preprocessed("dataset.json")) | SCHEMES["brats2023"].describe(label_based=True)
        write_json(preprocessed("dataset.json"), description)
    widths = [setting for setting in TINY[method][1] if "patch" not in setting]
    patch = "patch_size=16,16" + ",8" * (configuration != "2d")
    assert (
        cli("configure", 1, "--from", configuration, "--set", *SHORT, *widths, patch, "precision=bf16") == 0
    )
    trainer = trained(method, configuration=configuration, plans="nnUNetPlans")
    assert np.isfinite(trainer.logger.get_value("train_losses", None)).all()
    stored = load(Path(trainer.output_folder_base, "plans.json"))["configurations"][configuration][
        "nnunet_ext"
    ]
    assert set(stored) == set(trainer.settings_class.model_fields)
    assert (stored["learning_rate"], type(trainer.optimizer)) == (1e-4, torch.optim.AdamW)


def test_another_methods_configuration_is_refused(workspace):
    with pytest.raises(UserError, match="is for diffusion"):
        trainer_for("HybridSwin", configuration="2d_small", plans="DiffusionPlans")


class ReadbackDetector(TorchDispatchMode):
    """Raises on each operator whose result the host would have to wait for."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        is_integer_index = operator is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype != torch.bool for index in args[1]
        )
        assert is_integer_index or not tags, f"{operator} reads a value back"
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("method", "optimizer"), [("HybridSwin", "muon"), ("Diffusion", "adamw")])
def test_step_reads_no_value_back(workspace, monkeypatch, method, optimizer):
    shorten(method, "augmentation=nnunet", "batch_size=8", f"optimizer={optimizer}")
    (trainer := trainer_for(method)).on_train_start()
    trainer.warm_up()
    trainer.network.train()
    for module in (layers, norms):  # the CPU kernels work on NumPy views
        monkeypatch.setattr(module, "runs_in_numba", lambda _: False)
    monkeypatch.setattr(attention, "supports_numba", lambda _: False)
    for name in ("numpy", "cpu", "tolist"):
        monkeypatch.setattr(torch.Tensor, name, None)
    with ReadbackDetector():
        losses = [trainer.train_step(next(trainer.dataloader_train))["loss"] for _ in range(3)]
    assert torch.stack(losses).isfinite().all()
    with pytest.raises(AssertionError, match="reads a value back"), ReadbackDetector():
        float(losses[0])


def test_recycling_updates_batch_norm_once(workspace):
    shorten("Diffusion")
    (trainer := trainer_for("Diffusion")).initialize()
    norm, means = trainer.network.classes.down[0].blocks[0].first.norm, []
    trainer.network.classes.down[0].blocks[0].first.conv.register_forward_hook(
        lambda _, __, output: means.append(output.detach().mean((0, 2, 3)))
    )
    trainer.network.train().training_pass(torch.randn(2, 4, 16, 16))
    assert len(means) == 2
    torch.testing.assert_close(norm.running_mean, norm.momentum * means[1])
