import os
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Before nnU-Net is imported: its default of eight workers takes longer to start than these tests to run.
os.environ["nnUNet_def_n_proc"] = "1"  # noqa: SIM112
os.environ.setdefault("OMP_NUM_THREADS", "1")  # two workers run the tests side by side
os.environ.setdefault("NUMBA_NUM_THREADS", "1")
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def point_nnunet_at(folder, monkeypatch):
    for variable in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(variable, str(folder / variable))


@pytest.fixture
def empty_workspace(tmp_path, monkeypatch):
    point_nnunet_at(tmp_path, monkeypatch)
    return tmp_path


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """Dataset 1: five phantoms of two editions, one of them healthy, preprocessed and planned."""
    from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments

    from nnunet_ext.brats.phantoms import write_phantom

    from helpers import cli, stock

    folder = tmp_path_factory.mktemp("prepared")
    for seed in range(5):
        edition = ("brats2021", "brats2023")[seed % 2]
        write_phantom(folder / "download", seed, edition, (36, 38, 30), tumour=seed != 3)
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_nnunet_at(folder, monkeypatch)
        assert cli("import", folder / "download", "-d", 1) == 0
        stock("nnUNetv2_plan_and_preprocess -d 1 --verify_dataset_integrity -c 2d 3d_fullres -np 1 -npfp 1")
        for planner in ("HybridSwinPlanner", "DiffusionPlanner"):
            plan_experiments([1], planner)
    return folder


@pytest.fixture
def workspace(prepared, empty_workspace):
    """A copy of `prepared` that a test may change."""
    shutil.copytree(prepared, empty_workspace, dirs_exist_ok=True)
    return empty_workspace


@pytest.fixture
def real_data():
    if not os.environ.get("NNUNET_EXT_TEST_DATA"):
        pytest.skip("NNUNET_EXT_TEST_DATA is not set")
    return Path(os.environ["NNUNET_EXT_TEST_DATA"])
