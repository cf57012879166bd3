"""The baselines are not weakened, and the controls differ from their methods in nothing else."""

import pytest
import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments
from nnunetv2.run.run_training import get_trainer_from_args

from nnunet_ext.benchmark.catalogue import MODELS
from nnunet_ext.files import write_json
from nnunet_ext.settings.plans import METHODS, SECTION, resolved_settings

from helpers import CPU, cli, load, preprocessed, shorten


def configured(name, small=True):
    return MODELS[name].configure(lambda plans: load(preprocessed(f"{plans}.json")), small)[2]


def trainer_of(name, trainer=None):
    write_json(
        preprocessed("Test.json"),
        load(preprocessed("nnUNetPlans.json"))
        | {"plans_name": "Test", "configurations": {"c": configured(name)}},
    )
    made = get_trainer_from_args("1", "c", 0, trainer or MODELS[name].trainer, "Test", False, CPU)
    made.initialize()
    return made


def test_every_model_has_valid_settings_at_both_sizes(workspace):
    for size in "ML":
        plan_experiments([1], f"nnUNetPlannerResEnc{size}")
    dataset = load(preprocessed("dataset.json"))
    for small in (True, False):
        made = {name: configured(name, small) for name in MODELS}
        for each in made.values():
            resolved_settings(each, METHODS[each[SECTION]["method"]], dataset)
        assert all(n % 32 == 0 for n in made["swinunetr"]["patch_size"])
        assert made["resenc-m"]["architecture"]["network_class_name"].endswith("ResidualEncoderUNet")
        assert len({str(each) for name, each in made.items() if name.startswith("hybrid-swin")}) == 9


def test_settings_reach_the_controls_and_never_a_baseline(workspace):
    planned = load(preprocessed("nnUNetPlans.json"))["configurations"]["3d_fullres"]
    assert (
        cli("configure", 1, "--from", "3d_fullres", "--set", "learning_rate=1e-6", "augmentation=none") == 0
    )
    for method in ("HybridSwin", "Diffusion"):
        shorten(method, "learning_rate=0.007", "augmentation=mirror")

    assert configured("nnunet", small=False) == planned | {SECTION: {"method": "stock"}}
    assert configured("nnunet")[SECTION] == {"method": "stock"}
    assert "InstanceNorm" in configured("nnunet")["architecture"]["arch_kwargs"]["norm_op"]
    assert "BatchNorm" in configured("nnunet-our-recipe")["architecture"]["arch_kwargs"]["norm_op"]
    for name in ("nnunet-our-recipe", "swinunetr", "diffusion-plain", "hybrid-swin-no-tdsm"):
        section = configured(name)[SECTION]
        assert (section["learning_rate"], section["augmentation"]) == (0.007, "mirror")
    assert configured("diffusion-plain")[SECTION]["widths"] == [4, 4, 8, 8]


def test_the_baseline_takes_the_steps_that_nnunet_takes(workspace):
    shorten("HybridSwin")
    ours, stock = trainer_of("nnunet"), trainer_of("nnunet", "nnUNetTrainer")
    ours.dtype = torch.float32
    stock.network.load_state_dict(ours.network.state_dict())
    before = [parameter.detach().clone() for parameter in stock.network.parameters()]
    batches = ours.get_dataloaders()[0]
    for step in range(3):
        batch = next(batches)
        ours.budget.steps = 250 * 300 * step
        stock.lr_scheduler.step(300 * step)
        assert ours.train_step(batch)["loss"] == pytest.approx(stock.train_step(batch)["loss"], abs=1e-4)
    ours.average.switch(training=False)

    def moved(trainer):
        return torch.cat(
            [(p - b).flatten() for p, b in zip(trainer.network.parameters(), before, strict=True)]
        )

    assert (moved(ours) - moved(stock)).norm() < 0.01 * moved(stock).norm()
    for trainer in (ours, stock):
        trainer.described = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    assert str(ours.described) == str(stock.described)
    assert ours.inference_allowed_mirroring_axes == stock.inference_allowed_mirroring_axes
    assert ours.oversample_foreground_percent == stock.oversample_foreground_percent


@pytest.mark.parametrize("name", ["nnunet-our-recipe", "swinunetr", "diffusion-plain"])
def test_a_control_keeps_its_trained_weights_through_validation(workspace, name):
    for method in ("HybridSwin", "Diffusion"):
        shorten(method)
    trainer = trainer_of(name)
    trainer.set_deep_supervision_enabled(True)
    batch = next(trainer.get_dataloaders()[0])

    def weights():
        return torch.cat([parameter.detach().flatten() for parameter in trainer.network.parameters()])

    for _ in range(2):
        trainer.train_step(batch)
    trained = weights()
    trainer.on_validation_epoch_start()
    assert trainer.validation_step(batch)["tp_hard"].shape == (3,)
    assert not torch.equal(weights(), trained)
    trainer.average.switch(training=True)
    assert torch.equal(weights(), trained)
