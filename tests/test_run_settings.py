"""What decides a run's settings: subclasses, raised budgets and stored models. Also its W&B directory."""

from pathlib import Path
from unittest import mock

import pytest
from nnunetv2.run import run_training
from nnunetv2.training.logging import nnunet_logger

from nnunet_ext import checkpoint_files, trainers
from nnunet_ext.checkpoint_paths import FINAL
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json
from nnunet_ext.settings import plans as plans_module
from nnunet_ext.settings.diffusion import DiffusionSettings

from helpers import (
    CPU,
    checkpoint,
    cli,
    get_checkpoint_path,
    load,
    preprocessed,
    trained,
    trainer_for,
    write_checkpoint,
)
from in_process import Killed, after, die, fold_of, run_state, saved, train
from test_held_out import configure_tiny_model, skip_memory_estimate


@pytest.fixture(autouse=True)
def tiny_model(workspace):
    configure_tiny_model()
    with skip_memory_estimate():
        yield


def use_subclass(monkeypatch, **attributes):
    """Makes `-tr DiffusionTrainer` find a subclass that sets `attributes` in its `__init__`."""

    class DiffusionTrainer(trainers.DiffusionTrainer):
        def __init__(self, plans, configuration, fold, dataset_json, device=CPU):
            super().__init__(plans, configuration, fold, dataset_json, device)
            for name, value in attributes.items():
                setattr(self, name, value)

    monkeypatch.setattr(run_training, "recursive_find_trainer_class_by_name", lambda _: DiffusionTrainer)
    return DiffusionTrainer


def read_stored_settings(model_directory=None):
    plans = load((model_directory or fold_of("Diffusion").parent) / "plans.json")
    return plans["configurations"]["2d_small"]["nnunet_ext"]


def test_subclass_attributes_apply_to_every_fold_and_are_stored(monkeypatch):
    use_subclass(
        monkeypatch,
        num_epochs=3,
        num_iterations_per_epoch=1,
        initial_lr=0.02,
        weight_decay=0.3,
        oversample_foreground_percent=1.0,
    )
    configure_tiny_model("warmup=0")
    for fold in (0, 1):
        trainer = trained("Diffusion", fold=fold)
        assert trainer.budget.steps == 3
        assert checkpoint(trainer)["logging"]["lrs"][0] == pytest.approx(0.02, rel=1e-2)
        assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.3
        assert trainer.oversample_foreground_percent == 1.0
    expected = {"epochs": 3, "learning_rate": 0.02, "weight_decay": 0.3, "foreground_fraction": 1.0}
    assert expected.items() <= read_stored_settings().items()

    use_subclass(monkeypatch, num_epochs=3, initial_lr=0.5)
    with pytest.raises(UserError, match=r"other values of .*learning_rate"):
        trained("Diffusion", fold=2)
    assert trainer_for("Diffusion", resume=True).initial_lr == 0.02


def test_subclass_edit_of_configuration_applies():
    trainer = trainer_for("Diffusion")
    trainer.configuration_manager.configuration["batch_size"] = 3
    trainer.initial_lr = 0.02
    trainer.initialize()
    assert trainer.batch_size == trainer.plans_manager.plans["configurations"]["2d_small"]["batch_size"] == 3


def test_invalid_subclass_attribute_is_named(monkeypatch):
    use_subclass(monkeypatch, num_epochs=0)
    with pytest.raises(UserError, match="epochs=0"):
        trained("Diffusion")


def test_subclass_mirror_axes_are_stored_for_prediction(monkeypatch):
    class DiffusionTrainer(trainers.DiffusionTrainer):
        def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self):
            result = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
            self.inference_allowed_mirroring_axes = None
            return result

    monkeypatch.setattr(run_training, "recursive_find_trainer_class_by_name", lambda _: DiffusionTrainer)
    trainer = trained("Diffusion")
    assert read_stored_settings()["mirror_axes"] == []
    assert trainer.configuration_manager.configuration["nnunet_ext"]["mirror_axes"] == []


def test_checkpoint_mirror_axes_replace_stored_ones_unless_configured():
    fold_directory = train("Diffusion")
    edited = saved(fold_directory) | {"inference_allowed_mirroring_axes": (0,)}
    write_checkpoint(edited, fold_directory / FINAL)
    train("Diffusion", "--val")
    assert read_stored_settings()["mirror_axes"] == [0]
    assert cli("configure", "--model", fold_directory.parent, "--set", "mirror_axes=0,1") == 0
    train("Diffusion", "--val")
    assert read_stored_settings()["mirror_axes"] == [0, 1]


def test_continuing_with_more_epochs_extends_finished_run():
    fold_directory = train("Diffusion")
    train("Diffusion", fold=1)
    expected = (fold_directory / FINAL).read_bytes()
    configure_tiny_model("epochs=3", "learning_rate=0.5")
    train("Diffusion", "--val")
    assert read_stored_settings()["epochs"] == 1

    with after("train_step", 5, die), pytest.raises(Killed):
        train("Diffusion", "--c")
    assert not (fold_directory / FINAL).exists()
    assert not (fold_directory / "validation").exists()
    assert run_state(fold_directory)["steps"] == 4
    assert run_state(train("Diffusion", "--c"), "final")["steps"] == 6
    assert read_stored_settings()["epochs"] == 3
    assert read_stored_settings()["learning_rate"] < 0.5
    (backup,) = fold_directory.parent.glob("earlier_runs/*")
    assert (backup / "fold_0" / FINAL).read_bytes() == expected
    assert read_stored_settings(backup)["epochs"] == 1
    train("Diffusion", "--val", fold=1)
    assert run_state(train("Diffusion", "--c", fold=1), "final")["steps"] == 6


def test_default_epochs_extend_run_only_if_subclass_states_them(monkeypatch):
    train("Diffusion")
    plans = load(preprocessed("DiffusionPlans.json"))
    del plans["configurations"]["2d_small"]["nnunet_ext"]["epochs"]
    write_json(preprocessed("DiffusionPlans.json"), plans)
    assert trainer_for("Diffusion", resume=True).num_epochs == 1
    use_subclass(monkeypatch, num_epochs=DiffusionSettings().epochs)
    assert trainer_for("Diffusion", resume=True).num_epochs == DiffusionSettings().epochs


def test_extension_that_adds_no_step_is_refused():
    configure_tiny_model("minutes=1e-6")
    train("Diffusion")
    configure_tiny_model("minutes=1e-6", "epochs=5")
    with pytest.raises(UserError, match=r"epochs=5 adds no step.*Raise minutes too"):
        train("Diffusion", "--c")
    configure_tiny_model("minutes=null", "epochs=2")
    assert run_state(train("Diffusion", "--c"), "final")["steps"] == 4


def test_model_that_predates_local_batch_norm_stays_synchronised():
    fold_directory = train("Diffusion")
    assert read_stored_settings()["local_batch_norm_samples"] == 8
    stored_plans, final = load(fold_directory.parent / "plans.json"), saved(fold_directory)
    for plans in (stored_plans, final["init_args"]["plans"]):
        del plans["configurations"]["2d_small"]["nnunet_ext"]["local_batch_norm_samples"]
    write_json(fold_directory.parent / "plans.json", stored_plans)
    write_checkpoint(final, get_checkpoint_path(fold_directory))
    for fold in (1, 2):
        assert trained("Diffusion", fold=fold).settings.local_batch_norm_samples is None
    assert trainer_for("Diffusion", resume=True).settings.local_batch_norm_samples is None
    configure_tiny_model("local_batch_norm_samples=8")
    with pytest.raises(UserError, match="other values of local_batch_norm_samples"):
        trained("Diffusion", fold=3)


def test_format_1_opens_after_formats_are_raised(monkeypatch):
    train("Diffusion")
    monkeypatch.setattr(plans_module, "FORMAT", 2)
    monkeypatch.setattr(checkpoint_files, "CHECKPOINT_FORMAT", 3)
    assert trainer_for("Diffusion", resume=True).budget.steps == 2


def test_unknown_configuration_lists_known_ones():
    with pytest.raises(UserError, match=r"no configuration '2d_smal', only .*2d_small"):
        trainer_for("Diffusion", configuration="2d_smal")


def test_each_run_keeps_its_wandb_directory(monkeypatch):
    runs = []

    def init(*, dir, id, **_):
        path = Path(dir, "wandb/latest-run", f"run-{id or len(runs)}.wandb")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        runs.append(mock.MagicMock(step=0))
        return runs[-1]

    monkeypatch.setenv("nnUNet_wandb_enabled", "1")
    monkeypatch.setattr(nnunet_logger, "wandb", mock.Mock(init=init))
    train("Diffusion")
    fold_directory = train("Diffusion")
    train("Diffusion", "--val")
    trainer_for("Diffusion")  # as a second job, which is refused later
    assert [path.name for path in fold_directory.rglob("*.wandb")] == ["run-1.wandb"]
    assert [path.name for path in fold_directory.parent.glob("earlier_runs/**/*.wandb")] == ["run-0.wandb"]
    assert len(runs) == 3
    assert runs[1].log.called
    assert {"plans", "hparas"} <= runs[1].config.update.call_args.args[0].keys()
