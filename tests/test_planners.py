import math

import pytest
from nnunet_ext.planners import DiffusionPlanner, HybridSwinPlanner
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiment_dataset

from nnunet_ext.errors import UserError
from nnunet_ext.files import write_json
from nnunet_ext.settings.hybrid_swin import ABLATIONS
from nnunet_ext.settings.plans import METHODS, inherited, resolved_settings

from helpers import load, preprocessed


def test_every_configuration_is_valid_and_uses_the_stock_data(workspace):
    ablations = {f"{size}_{name}" for size in ("3d_fullres", "3d_small") for name in ABLATIONS}
    for file, method, names in (
        ("HybridSwinPlans.json", "hybrid-swin", {"3d_paper", "3d_small", *ablations}),
        ("DiffusionPlans.json", "diffusion", {"2d_paper", "2d_small"}),
    ):
        plans = load(preprocessed(file))
        assert set(plans["configurations"]) == {"2d", "3d_fullres", *names}
        for name in plans["configurations"]:
            configuration = inherited(plans, name)
            resolved_settings(configuration, METHODS[method], load(preprocessed("dataset.json")))
            assert (
                configuration["data_identifier"] == f"nnUNetPlans_{'2d' if name[0] == '2' else '3d_fullres'}"
            )


def test_the_paper_configurations_keep_their_patches(workspace):
    swin = inherited(load(preprocessed("HybridSwinPlans.json")), "3d_paper")
    diffusion = inherited(load(preprocessed("DiffusionPlans.json")), "2d_paper")
    assert (swin["patch_size"], swin["nnunet_ext"]["iterations_per_epoch"]) == ([128] * 3, 2)
    assert (diffusion["patch_size"], diffusion["batch_size"]) == ([224] * 2, 12)


def test_another_spacing_gets_data_of_its_own(workspace):
    plans, _ = plan_experiment_dataset(1, HybridSwinPlanner, overwrite_target_spacing=(4, 4, 4))
    assert plans["configurations"]["3d_fullres"]["data_identifier"] == "HybridSwinPlans_3d_fullres"


@pytest.mark.parametrize("kind", [HybridSwinPlanner, DiffusionPlanner])
def test_patch_and_batch_fit_the_memory_target(workspace, kind):
    fingerprint = load(preprocessed("dataset_fingerprint.json"))
    write_json(
        preprocessed("dataset_fingerprint.json"), fingerprint | {"shapes_after_crop": [[140, 170, 136]] * 5}
    )
    voxels = []
    for gigabytes in (6, 24):
        planner = kind(1, gigabytes)
        plan = planner.plan_experiment()["configurations"]["3d_fullres"]
        voxels.append(plan["batch_size"] * math.prod(plan["patch_size"]))
        fixed, per_voxel = planner._cost(plan["architecture"]["arch_kwargs"])
        assert 0.6 * gigabytes < (fixed + per_voxel * voxels[-1]) / 2**30 <= gigabytes
    assert voxels[1] > 3 * voxels[0]


def test_a_target_that_nothing_fits_is_refused(workspace):
    with pytest.raises(UserError, match="gpu_memory_target"):
        HybridSwinPlanner(1, 0.5).plan_experiment()


def test_planning_keeps_a_split_of_the_users_own(workspace):
    splits = {
        "nnUNet_raw": [{"train": ["a"], "val": ["b"]}],
        "nnUNet_preprocessed": [{"train": ["b"], "val": ["a"]}],
    }
    for folder, split in splits.items():
        write_json(workspace / folder / "Dataset001_BraTS" / "splits_final.json", split)
    HybridSwinPlanner(1)
    assert load(preprocessed("splits_final.json")) == splits["nnUNet_preprocessed"]
