"""Two gloo ranks on the CPU run our real loop, started by nnU-Net's own launcher."""

import os
import signal
from copy import deepcopy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from nnunetv2.run import run_training
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.checkpoint_paths import FINAL
from nnunet_ext.errors import UserError
from nnunet_ext.plugin import ddp
from nnunet_ext.plugin.ranks import supervising
from nnunet_ext.plugin.versions import IS_2_9
from nnunet_ext.training import memory
from nnunet_ext.training.losses import WeightedLoss

from helpers import TINY, cli, randomised, relative_error, shorten, trainer_for
from in_process import after, fold_of, run_state
from test_held_out import skip_memory_estimate


def run_rank(method, **options):
    with mock.patch.object(memory, "free_bytes", lambda device: 1e12 * dist.get_rank()):
        trainer = trainer_for(method, **options)
        if dist.get_rank() == 1:
            trainer.train_step = partial(without_tumour, trainer.train_step)
        trainer.run_training()
    return trainer


def check_gradients_equal_one_process(configuration):
    """The ranks get two samples and one, and the last has no tumour."""
    trainer = trainer_for("PlainDenoiser", configuration=configuration, plans="nnUNetPlans")
    trainer.initialize()
    assert isinstance(trainer.network, DistributedDataParallel)
    plans = trainer.plans_manager, trainer.configuration_manager
    single = trainer.build_network_architecture(*plans, 4, 3)
    single.load_state_dict(deepcopy(randomised(trainer.network.module).state_dict()))
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(3, 4, 16, 16, generator=generator)
    target = torch.rand(3, 3, 16, 16, generator=generator) < torch.tensor([0.4, 0.1, 0]).view(3, 1, 1, 1)
    batch_dice = trainer.configuration_manager.batch_dice
    single_loss = WeightedLoss(trainer.label_manager, balance=0.25, batch_dice=batch_dice)
    (expected := single_loss(single(image), target)).backward()
    (loss := trainer.training_loss(*(x.split(2)[dist.get_rank()] for x in (image, target)))).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for get_tensors in (lambda n: (p.grad for p in n.parameters()), lambda n: n.buffers()):
        tensors = (torch.cat([t.flatten() for t in get_tensors(n)]) for n in (trainer.network, single))
        assert relative_error(*tensors) < 1e-3


def check_rank_setup():
    """Asserts which configurations synchronise batch norm, and that both ranks get a refusal."""
    for configuration, expected in [("2d", True), ("local", False)]:
        trainer = trainer_for("PlainDenoiser", configuration=configuration, plans="nnUNetPlans")
        trainer.initialize()
        assert any(isinstance(m, torch.nn.SyncBatchNorm) for m in trainer.network.modules()) == expected
    with pytest.raises(UserError, match="batch_size=1 leaves some of the 2 ranks"):
        trainer_for("PlainDenoiser", configuration="single", plans="nnUNetPlans").initialize()
    with pytest.raises(UserError, match="there is no fold 7"):
        trainer_for("Diffusion", fold=7).do_split()


def rank_main(folder, rank, *_):
    def on_second_rank(action):
        return action if rank == 1 else lambda: None

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    with skip_memory_estimate():
        for configuration in ("2d", "sample_dice"):
            check_gradients_equal_one_process(configuration)
        check_rank_setup()
    for method in TINY:
        with (
            after("train_step", 1, on_second_rank(partial(signal.raise_signal, signal.SIGUSR1))),
            pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)),
        ):
            run_rank(method)
        assert run_state(fold_of(method))["steps"] == 1
        trainer = run_rank(method, resume=True)
        assert trainer.micro_batch == (1 if method == "HybridSwin" else 2)
        weights = torch.cat([p.detach().flatten() for p in trainer.network.parameters()])
        torch.save((trainer.budget.steps, weights), f"{folder}/{method}{rank}.pt")
    with after("train_step", 1, on_second_rank(partial(os.kill, os.getppid(), signal.SIGTERM))):
        run_rank("Diffusion", configuration="long")


def without_tumour(step, batch):
    target = batch["target"]
    empty = [torch.zeros_like(t) for t in target] if isinstance(target, list) else torch.zeros_like(target)
    return step(batch | {"target": empty})


def test_ranks_keep_equal_weights_and_stop_together_on_their_budget_or_a_signal(workspace, monkeypatch):
    for method in TINY:
        shorten(method, "epochs=1000", "iterations_per_epoch=5", "minutes=0.02", "batch_size=4")
    separable = "norm=instance", "batch_dice=false"  # so that the ranks take micro-batches
    cli("configure", 1, "-p", "HybridSwinPlans", "--from", "3d_small", "--set", *separable)
    cli("configure", 1, "-p", "DiffusionPlans", "--from", "2d_small", "--name", "long", "--set", "minutes=1")
    tiny = (
        "widths=4,4,8,8",
        "blocks=1",
        "patch_size=16,16",
        "batch_size=3",
        "batch_dice=true",
        "method=plain-denoiser",
    )
    assert cli("configure", 1, "--from", "2d", "--set", *tiny) == 0
    for name, setting in [
        ("sample_dice", "batch_dice=false"),
        ("local", "batch_size=16"),
        ("single", "batch_size=1"),
    ]:
        assert cli("configure", 1, "--from", "2d", "--name", name, "--set", setting) == 0
    monkeypatch.setattr(
        run_training, "run_intranode_ddp" if IS_2_9 else "run_ddp", partial(rank_main, workspace)
    )
    for variable in ("MASTER_ADDR", "MASTER_PORT"):  # nnU-Net would set them for good
        monkeypatch.setenv(variable, "unused")
    previous = signal.signal(signal.SIGTERM, lambda *_: pytest.fail("the launcher did not take the signal"))
    try:
        with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            run_training.run_training("1", "long", 0, "DiffusionTrainer", "DiffusionPlans", num_gpus=2)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert run_state(fold_of("Diffusion", 0, "long"))["steps"] >= 1
    assert not (fold_of("Diffusion", 0, "long") / FINAL).exists()
    for method in TINY:
        (steps, weights), (other_steps, other_weights) = (
            torch.load(workspace / f"{method}{r}.pt") for r in (0, 1)
        )
        assert 0 < steps == other_steps < 5000
        assert torch.equal(weights, other_weights)


def test_a_ranks_error_arrives_without_its_traceback():
    def fail(rank):
        raise UserError("the disk is full")

    with pytest.raises(UserError, match=r"^the disk is full$"), supervising():
        torch.multiprocessing.start_processes(fail, start_method="fork")


def test_the_launcher_takes_signals_for_a_users_subclass_but_not_for_a_stock_trainer(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from nnunet_ext.trainers import DiffusionTrainer\nclass MyTrainer(DiffusionTrainer): pass\n"
    )
    for variable in ("MASTER_ADDR", "MASTER_PORT", "nnUNet_extTrainer"):
        monkeypatch.setenv(variable, str(tmp_path))
    handlers = []

    def spawn(*_, **__):
        handlers.append(signal.getsignal(signal.SIGTERM))
        return mock.Mock()

    monkeypatch.setattr(run_training.mp, "spawn", spawn)
    for name in ("MyTrainer", "nnUNetTrainer"):
        run_training.run_training("1", "2d", 0, name, num_gpus=2)
    assert [handler == signal.SIG_DFL for handler in handlers] == [False, True]


@pytest.mark.parametrize("is_local", [False, True])
def test_batch_norm_is_converted_on_cuda_unless_local(is_local):
    with ddp.configure_wrapping(torch.device("cuda"), local_batch_norm=is_local):
        layer = torch.nn.SyncBatchNorm.convert_sync_batchnorm(torch.nn.BatchNorm2d(2))
    assert isinstance(layer, torch.nn.SyncBatchNorm) != is_local


@pytest.mark.skipif(IS_2_9, reason="nnU-Net 2.9 supports torchrun")
def test_torchrun_on_gpus_needs_nnunet_2_9(monkeypatch):
    for variable, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(UserError, match=r"needs nnU-Net 2\.9"):
        run_training.run_training("1", "2d", 0, "DiffusionTrainer")
