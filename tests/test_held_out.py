"""A trainer validates only on patients that its weights were never trained on."""

import shutil
from contextlib import suppress
from unittest import mock

import pytest
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.utilities.crossval_split import generate_crossval_split

from nnunet_ext.checkpoint_paths import FINAL
from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json
from nnunet_ext.training import memory
from nnunet_ext.training.held_out import HeldOutTrainer

from helpers import CPU, get_checkpoint_path, load, preprocessed, shorten, trainer_for, write_checkpoint
from in_process import Killed, after, command, die, fold_of, saved, train

CASES = [
    "BraTS-GLI-90001-000",
    "BraTS-GLI-90003-000",
    "BraTS2021_90000",
    "BraTS2021_90002",
    "BraTS2021_90004",
]


def make_splits(*validation_cases):
    return [{"train": [case for case in CASES if case not in val], "val": val} for val in validation_cases]


def write_splits(splits):
    write_json(preprocessed("splits_final.json"), splits)


def rename_case(case, new_name=None):
    """Removes the case if there is no `new_name`."""
    for path in list(preprocessed().rglob(f"{case}*")):
        path.rename(path.with_name(path.name.replace(case, new_name))) if new_name else path.unlink()


def remove_case_records(fold_directory):
    """Leaves the fold as nnunet-ext 0.1.0 stored it."""
    (fold_directory / "split.json").unlink()
    checkpoint = saved(fold_directory)
    del checkpoint["optimizer_state"]["nnunet_ext"]["seen_cases"]
    write_checkpoint(checkpoint, get_checkpoint_path(fold_directory))


def load_pretrained(path, fold, dataset="1"):
    trainer = get_trainer_from_args(
        dataset, "2d_small", fold, "DiffusionTrainer", "DiffusionPlans", False, CPU
    )
    maybe_load_checkpoint(trainer, False, False, str(path))


def skip_memory_estimate():
    """It takes longer than these runs."""
    return mock.patch.object(memory, "fit", return_value=memory.Fit(micro_batch=2, recomputing=False))


def configure_tiny_model(*settings):
    sampling = "refine=false", "steps=1", "recycling=false", "tile_step=1"
    shorten("Diffusion", "epochs=1", "patch_size=8,8", "augmentation=none", *sampling, *settings)


@pytest.fixture(autouse=True)
def tiny_model(workspace):
    configure_tiny_model("mirror_axes=[]")
    write_splits(make_splits(CASES[:1], CASES[1:2]))
    with skip_memory_estimate():
        yield


def test_run_keeps_its_split_when_folds_are_exchanged():
    with after("on_epoch_end", 2, die), pytest.raises(Killed):
        train("Diffusion", validate=True)
    write_splits(make_splits(CASES[1:2], CASES[:1]))
    assert trainer_for("Diffusion", resume=True).do_split() == (CASES[1:], CASES[:1])
    train("Diffusion", "--c")
    with mock.patch("nnunet_ext.plugin.predictor.predict_volume", lambda _, volume, *__, **___: volume[:3]):
        fold_directory = train("Diffusion", "--val", validate=True)
    assert [path.name for path in fold_directory.glob("validation/*.nii.gz")] == [f"{CASES[0]}.nii.gz"]


def test_final_validation_ignores_splits_changed_during_training():
    trainer = trainer_for("Diffusion")
    with after("train_step", 1, lambda: write_splits(make_splits(CASES[1:2]))):
        trainer.run_training()
    assert trainer.do_split()[1] == CASES[:1]


def test_run_without_recorded_split_is_checked_against_its_files():
    fold_directory = train("Diffusion")
    remove_case_records(fold_directory)
    (fold_directory / f"validation/{CASES[0]}.nii.gz").touch()
    for validation_cases, evidence in [
        (CASES[1:2], "validation/ holds"),
        (CASES[:2], "log counts 4 training"),
    ]:
        write_splits(make_splits(validation_cases))
        with pytest.raises(UserError, match=f"another split.*{evidence}"):
            train("Diffusion", "--val")
    write_splits(make_splits(CASES[:1]))
    train("Diffusion", "--val")


def test_checkpoint_copied_without_its_split_is_checked():
    fold_directory = train("Diffusion")
    (fold_directory / "split.json").unlink()
    write_splits(make_splits(CASES[1:2]))
    with pytest.raises(UserError, match=f"validates on '{CASES[1]}'.*Restore"):
        train("Diffusion", "--val")


def test_restart_moves_masks_of_run_without_checkpoints():
    fold_directory = train("Diffusion", "--disable_checkpointing")
    (fold_directory / "validation/stale.nii.gz").touch()
    train("Diffusion")
    assert [path.parts[-5] for path in fold_directory.parent.rglob("stale.nii.gz")] == ["earlier_runs"]


@pytest.mark.parametrize(
    ("splits", "fold", "message"),
    [
        (make_splits(CASES[:1], CASES[1:2]), 2, "there is no fold 2: .* the folds 0 to 1"),
        (make_splits(CASES[:1], CASES[1:2]), -1, "there is no fold -1"),
        ([{"train": CASES, "val": CASES[:1]}], 0, f"validates on '{CASES[0]}' and trains"),
        ([{"train": CASES[1:], "val": [f"{CASES[0]} "]}], 0, f"names '{CASES[0]} ', which the dataset lacks"),
        ([{"train": CASES[2:], "val": CASES[:1]}], 0, f"no fold .* lists '{CASES[1]}'"),
        ([{"train": CASES, "val": []}], 0, "must list the folds"),
        ([{"train": CASES[1:], "val": CASES[0]}], 0, "must list the folds"),
    ],
)
def test_unusable_split_is_refused(splits, fold, message):
    write_splits(splits)
    with pytest.raises(UserError, match=message):
        trainer_for("Diffusion", fold=fold).do_split()


def test_cases_listed_as_unused_are_left_out():
    write_splits([{"train": CASES[2:], "val": CASES[:1], "unused": CASES[1:2]}])
    assert trainer_for("Diffusion").do_split() == (CASES[2:], CASES[:1])


def test_visits_of_one_patient_stay_in_one_fold(workspace):
    (workspace / "nnUNet_raw/Dataset001_BraTS/patients.csv").unlink()  # it lists the old name
    visits = [CASES[0], "BraTS-GLI-90001-001"]
    rename_case(CASES[1], visits[1])
    write_splits([{"train": [visits[1], *CASES[2:]], "val": visits[:1]}])
    with pytest.raises(UserError, match="trains on the same patients"):
        trainer_for("Diffusion").do_split()
    preprocessed("splits_final.json").unlink()
    trainer_for("Diffusion").do_split()
    assert visits in [split["val"] for split in load(preprocessed("splits_final.json"))]


def test_patient_table_overrides_case_names(workspace):
    table = "case,patient\n" + "".join(
        f"{case},{patient}\n" for case, patient in zip(CASES, "ABCDA", strict=True)
    )
    (workspace / "nnUNet_raw/Dataset001_BraTS/patients.csv").write_text(table)
    with pytest.raises(UserError, match=f"validates on '{CASES[0]}' and trains on the same patients"):
        trainer_for("Diffusion").do_split()
    preprocessed("patients.csv").write_text(table.replace(",A", ",E", 1))
    assert trainer_for("Diffusion").do_split()[1] == CASES[:1]


def test_drawn_split_equals_nnunets_and_has_at_most_one_fold_per_case():
    def draw_splits():
        preprocessed("splits_final.json").unlink()
        trainer_for("Diffusion").do_split()
        return load(preprocessed("splits_final.json"))

    assert draw_splits() == generate_crossval_split(CASES, seed=12345, n_splits=5)
    for case in CASES[3:]:
        rename_case(case)
    assert sorted(case for split in draw_splits() for case in split["val"]) == CASES[:3]
    for case in CASES[1:3]:
        rename_case(case)
    with pytest.raises(UserError, match="Train the fold `all`"):
        draw_splits()


@pytest.mark.parametrize("has_records", [True, False])
def test_fine_tuning_is_refused_on_cases_that_the_weights_have_seen(workspace, has_records):
    fold_directory = train("Diffusion")
    if not has_records:
        remove_case_records(fold_directory)
    path = shutil.copy(fold_directory / FINAL, workspace)
    shutil.copytree(preprocessed(), preprocessed().with_name("Dataset006_Copy"))
    for dataset in ("1", "6"):
        with pytest.raises(UserError, match=f"fold 1 validates on '{CASES[1]}', and the weights"):
            load_pretrained(path, 1, dataset)
        for fold in (0, "all"):
            load_pretrained(path, fold, dataset)

    # Another dataset's case of the same name has another mask.
    masks = preprocessed().with_name("Dataset006_Copy") / "gt_segmentations"
    shutil.copy(masks / f"{CASES[2]}.nii.gz", masks / f"{CASES[1]}.nii.gz")
    load_pretrained(path, 1, "6")


def test_seen_cases_pass_through_fine_tuning():
    first = train("Diffusion") / FINAL
    write_splits([{"train": CASES[2:], "val": CASES[:1]}, {"train": CASES[2:], "val": CASES[1:2]}])
    second = train("Diffusion", f"-pretrained_weights {first}") / FINAL
    with pytest.raises(UserError, match=f"validates on '{CASES[1]}'"):
        load_pretrained(second, 1)


def test_validation_is_refused_for_earlier_run_fine_tuned_across_folds():
    source = train("Diffusion") / FINAL
    with mock.patch.object(HeldOutTrainer, "check_pretrained_cases"):
        remove_case_records(train("Diffusion", f"-pretrained_weights {source}", fold=1))
    with pytest.raises(UserError, match=f"validates on '{CASES[1]}'"):
        train("Diffusion", "--val", fold=1)


def test_copied_dataset_trains_on_its_own_directories():
    original = train("Diffusion")
    expected = (original / FINAL).read_bytes()
    for directory in (preprocessed(), original.parents[1]):
        shutil.copytree(directory, directory.with_name("Dataset006_Copy"))
    shutil.rmtree(preprocessed())
    for options in ("--c", ""):
        with after("on_train_end", 2, die), suppress(Killed):
            command(
                f"nnUNetv2_train 6 2d_small 0 -tr DiffusionTrainer -p DiffusionPlans -device cpu {options}"
            )
    copy = original.parents[1].with_name("Dataset006_Copy") / original.parent.name
    assert load(copy / "plans.json")["dataset_name"] == "Dataset006_Copy"
    assert (copy / "earlier_runs").is_dir()
    assert (fold_of("Diffusion") / FINAL).read_bytes() == expected
    assert not (original.parent / "earlier_runs").exists()
