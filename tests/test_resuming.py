"""Whatever ends a run of nnUNetv2_train, nothing is lost and the cause is named."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from nnunet_ext.trainers import DiffusionTrainer
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_ext import files
from nnunet_ext.checkpoint_paths import FINAL, LATEST
from nnunet_ext.errors import UserError
from nnunet_ext.plugin.versions import CHECKPOINT_SUFFIX, IS_2_9
from nnunet_ext.plugin.workers import Workers
from nnunet_ext.training import loop

from helpers import TINY, load, preprocessed, shorten, trainer_for, write_checkpoint
from in_process import Killed, after, die, fold_of, run_state, saved, train

both = pytest.mark.parametrize("method", TINY)


def stopped(method, options, hook, steps, number, send=signal.raise_signal):
    with after(hook, steps, partial(send, number)), pytest.raises(SystemExit) as stop:
        train(method, options)
    assert stop.value.code == 128 + number
    assert signal.getsignal(number) == signal.SIG_DFL
    assert not (fold_of(method) / "validation").exists()
    return fold_of(method)


@pytest.fixture
def fold(workspace):
    """Of a diffusion run that was stopped in its second epoch."""
    shorten("Diffusion", "augmentation=none")
    return stopped("Diffusion", "", "train_step", 3, signal.SIGTERM)


@both
def test_signals_save_and_stop_at_once_and_the_run_ends_as_an_uninterrupted_one(workspace, method):
    shorten(method, "iterations_per_epoch=3", "validation_iterations=2", "augmentation=nnunet")
    whole = saved(train(method))
    for options, hook, steps, number in [
        ("", "train_step", 1, signal.SIGTERM),
        ("--c", "validation_step", 3, signal.SIGUSR1),
        ("--c", "on_epoch_end", 3, signal.SIGTERM),
        ("--c", "train_step", 6, signal.SIGUSR1),
    ]:
        assert run_state(stopped(method, options, hook, steps, number))["steps"] == steps
    stopped(method, "--c", "on_train_end", 6, signal.SIGTERM)
    resumed = saved(fold := train(method, "--c"))
    assert (fold / "validation").is_dir()
    for each in (whole, resumed):
        del each["logging"]["epoch_start_timestamps"], each["logging"]["epoch_end_timestamps"]
        each["trained"] = each["optimizer_state"]["nnunet_ext"]["trained_weights"]
    for key in ("network_weights", "trained", "logging", "current_epoch", "_best_ema"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0, equal_nan=True)


def test_a_long_epoch_is_saved_on_the_way_and_its_minutes_stay_used(workspace):
    shorten("Diffusion", "iterations_per_epoch=1000", "minutes=28", "augmentation=none")
    ticks = iter(range(0, 10**6, 120))  # the loop reads the clock once a step
    with mock.patch.object(loop, "time", mock.Mock(monotonic=lambda: next(ticks))):
        with after("train_step", 11, die), pytest.raises(Killed):
            train("Diffusion")
        state = run_state(fold_of("Diffusion"))
        assert 11 * 120 - 600 <= state["seconds"] == 120 * state["steps"]
        assert run_state(train("Diffusion", "--c"), "final")["steps"] == 14


def test_the_latest_checkpoint_knows_the_best_epoch(workspace):
    shorten("Diffusion")
    with after("train_step", 3, die), pytest.raises(Killed):
        train("Diffusion")
    assert saved(fold_of("Diffusion"), "latest")["_best_ema"] is not None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_to_process_group_leaves_checkpoint_that_continues(workspace, number):
    shorten("Diffusion", "epochs=1000")
    arguments = "nnUNetv2_train 1 2d_small 0 -tr DiffusionTrainer -p DiffusionPlans -device cpu"
    environment = os.environ | {"nnUNet_n_proc_DA": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        arguments.split(), env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert any("Epoch 1" in line for line in process.stdout)
        assert len(psutil.Process(process.pid).children()) >= 2
        os.killpg(process.pid, number)
        assert "--c continues" in process.stdout.read()
    assert process.returncode == 128 + number
    stopped_steps = run_state(fold_of("Diffusion"))["steps"]
    assert stopped_steps >= 2
    continued = stopped("Diffusion", "--c", "train_step", stopped_steps + 1, number)
    assert run_state(continued)["steps"] == stopped_steps + 1
    assert not (continued.parent / "earlier_runs").exists()


def test_continuing_finished_run_keeps_its_weights(workspace):
    shorten("Diffusion")
    expected = saved(train("Diffusion"))["network_weights"]
    with after("train_step", 1, die), after("train_step", 5, die):
        fold = train("Diffusion", "--c")
        if IS_2_9:  # as nnU-Net's converter stores a final checkpoint
            stripped = {key: value for key, value in saved(fold).items() if key != "optimizer_state"}
            write_checkpoint(stripped, fold / FINAL)
            train("Diffusion", "--c")
            shorten("Diffusion", "epochs=3")
            with pytest.raises(UserError, match="cannot extend to epochs=3"):
                train("Diffusion", "--c")
    torch.testing.assert_close(saved(fold)["network_weights"], expected, rtol=0, atol=0)
    assert not (fold.parent / "earlier_runs").exists()


def test_loaded_moments_with_other_strides_give_same_update(workspace):
    shorten("Diffusion", "augmentation=none", "optimizer=adamw")
    expected = saved(train("Diffusion"))["network_weights"]
    fold = stopped("Diffusion", "", "train_step", 3, signal.SIGTERM)
    checkpoint = saved(fold, "latest")
    for state in checkpoint["optimizer_state"]["state"].values():
        state |= {key: moment.contiguous() for key, moment in state.items()}
    write_checkpoint(checkpoint, fold / LATEST)
    torch.testing.assert_close(saved(train("Diffusion", "--c"))["network_weights"], expected, rtol=0, atol=0)


def test_workers_end_with_a_killed_trainer():
    def trainer():
        workers = Workers(mock.MagicMock(**{"__next__.return_value": {}}), None, num_processes=2)
        next(workers)
        os.kill(os.getpid(), signal.SIGKILL)

    ended, held = multiprocessing.Pipe(duplex=False)  # reads as closed once all its heirs are gone
    (process := multiprocessing.get_context("fork").Process(target=trainer)).start()
    held.close()
    assert ended.poll(30)
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("lacking", ["batch", "second queue"])
def test_too_little_shared_memory_is_named(workspace, monkeypatch, lacking):
    """Only a trainer with transforms of its own passes its batches through /dev/shm."""

    def get_stock_transforms(*args, **kwargs):
        return nnUNetTrainer.get_validation_transforms(*args, **kwargs)

    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    monkeypatch.setattr(DiffusionTrainer, "get_validation_transforms", staticmethod(get_stock_transforms))
    shorten("Diffusion")
    if lacking == "batch":
        full = mock.Mock(side_effect=RuntimeError("unable to allocate shared memory(shm)"))
        monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", full)
    else:
        queues = [
            multiprocessing.get_context("fork").Queue(1),
            OSError(errno.ENOSPC, "No space left on device"),
        ]
        monkeypatch.setattr(multiprocessing.get_context("fork"), "Queue", mock.Mock(side_effect=queues))
    with pytest.raises(UserError, match=r"too little shared memory.*nnUNet_n_proc_DA=0"):
        train("Diffusion")
    assert not multiprocessing.active_children()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("ending", [".json", CHECKPOINT_SUFFIX])
def test_a_full_disk_is_named_and_costs_no_file(fold, ending):
    def on_full_disk(path, name=files.hidden_sibling):
        draft = name(path)
        if path.suffix == ending:
            # nnU-Net 2.9 writes to a temporary file of its own.
            Path(f"{draft}{'.tmp' * (ending == '.safetensors')}").symlink_to("/dev/full")
        return draft

    before = {path: path.read_bytes() for path in [*fold.glob("checkpoint_*"), *fold.parent.glob("*.json")]}
    with mock.patch.object(files, "hidden_sibling", on_full_disk), pytest.raises(UserError) as error:
        train("Diffusion", "--c")
    assert "the disk is full" in str(error.value)
    assert {path: path.read_bytes() for path in before} == before
    assert {path.suffix for path in fold.parent.rglob(".partial-*")} <= {".tmp"}  # our link to /dev/full


def test_what_a_kill_leaves_behind_does_not_block_the_run(fold, monkeypatch):
    drafts = [files.hidden_sibling(path) for path in (fold / LATEST, fold.parent / "a.json")]
    for path in (*drafts, fold.parent / "plans.json"):
        path.write_text('{"half')
    preprocessed("splits_final.json").unlink()
    shorten("Diffusion", "learning_rate=0.5")
    monkeypatch.setattr(json, "dump", lambda *_, **__: die())  # how nnU-Net writes a file in place
    assert run_state(train("Diffusion", "--c"), "final")["steps"] == 4
    assert load(fold.parent / "plans.json")["configurations"]["2d_small"]["nnunet_ext"]["learning_rate"] < 0.5
    assert len(load(preprocessed("splits_final.json"))) == 5
    assert not any(draft.exists() for draft in drafts)


def test_a_damaged_foreign_or_later_checkpoint_is_refused_and_kept(fold):
    def edited(change):
        change(checkpoint := saved(fold, "best"))
        write_checkpoint(checkpoint, latest)

    def other_widths(checkpoint):
        checkpoint["init_args"]["plans"]["configurations"]["2d_small"]["nnunet_ext"]["widths"] = [8] * 4

    latest = fold / LATEST
    whole, weight = (
        latest.read_bytes(),
        max(saved(fold, "latest")["network_weights"].values(), key=torch.numel),
    )
    number = weight.flatten()[0].numpy().tobytes()
    for spoil, message in [
        (lambda: latest.write_bytes(b""), "is damaged"),
        (lambda: latest.write_bytes(whole[:-99]), "is damaged"),
        (lambda: latest.write_bytes(whole.replace(number, bytes(4))), "is damaged"),
        (lambda: torch.save([weight], latest), "no checkpoint of nnU-Net"),
        (lambda: edited(lambda c: c.update(trainer_name="nnUNetTrainer")), "another run: nnUNetTrainer"),
        (lambda: edited(lambda c: c["init_args"].update(fold=1)), "another run: .* fold 1"),
        (lambda: edited(other_widths), "other values of widths"),
        (lambda: edited(lambda c: c["init_args"]["dataset_json"]["labels"].popitem()), "other labels"),
        (lambda: edited(lambda c: c["optimizer_state"]["nnunet_ext"].update(format=2)), "format 2.*Upgrade"),
    ]:
        spoil()
        with pytest.raises(UserError, match=f"{LATEST}.*{message}"):
            train("Diffusion", "--c")
    shutil.move(latest, fold.parent)
    assert run_state(train("Diffusion", "--c"), "final")["steps"] == 4
    assert not (fold.parent / "earlier_runs").exists()


def test_a_fold_with_other_settings_is_refused_while_the_first_has_no_checkpoint_yet(workspace):
    def start_the_others():
        plans = (fold_of("Diffusion").parent / "plans.json").read_bytes()
        for start in (early.run_training, partial(train, "Diffusion", fold=2)):
            with pytest.raises(UserError, match=r"fold_0 .* other values of seed"):
                start()
        assert (fold_of("Diffusion").parent / "plans.json").read_bytes() == plans
        die()

    shorten("Diffusion", "seed=1")
    (early := trainer_for("Diffusion", fold=1)).initialize()
    shorten("Diffusion", "seed=0")
    first = trainer_for("Diffusion")
    shorten("Diffusion", "seed=1")
    with after("train_step", 1, start_the_others), pytest.raises(Killed):
        first.run_training()
    assert (train("Diffusion", fold=1) / FINAL).exists()  # fold 0 has left nothing to fit


def test_a_fold_is_not_taken_from_its_final_validation(workspace, monkeypatch):
    def start_again(**_):
        with pytest.raises(UserError, match="another job"):
            train("Diffusion")
        die()

    shorten("Diffusion", "epochs=1")
    monkeypatch.setattr("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.nnUNetPredictor", start_again)
    with pytest.raises(Killed):
        train("Diffusion", validate=True)
    assert (fold_of("Diffusion") / FINAL).exists()
