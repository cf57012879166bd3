"""A study that nnunet-ext 0.1.0 wrote, on phantoms. Never regenerate its archive.

The archive has no checkpoints or figures, and its preprocessed files hold zeros at their original sizes.
"""

import os
import tarfile
from pathlib import Path

import pytest
from pydantic import create_model

from nnunet_ext.benchmark import report
from nnunet_ext.benchmark.planning import Planner
from nnunet_ext.benchmark.study import read_study
from nnunet_ext.benchmark.training_key import select_hashed_settings
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.report import page
from nnunet_ext.evaluation.tables import read_scores
from nnunet_ext.files import write_json
from nnunet_ext.settings.plans import METHODS

from helpers import cli, load

ORIGINAL_ROOT = "/tmp/format1"
MODELS = ("hybrid-swin", "diffusion", "nnunet")


@pytest.fixture
def study(empty_workspace):
    with tarfile.open(Path(__file__).with_name("data") / "format1-study.tar.xz") as archive:
        archive.extractall(empty_workspace, filter="data")
    path = empty_workspace / "study/study.json"
    path.write_text(path.read_text().replace(ORIGINAL_ROOT, str(empty_workspace)))
    study = read_study(path)
    for entry in study.entries[: len(MODELS)]:  # a result is valid only beside its checkpoint
        ((job,),) = entry.trainings
        size, modified_ns = map(int, load(job.folder / "result.json")["checkpoints"][0].split())
        (checkpoint_path := job.model / "fold_0/checkpoint_final.pth").touch()
        os.truncate(checkpoint_path, size)
        os.utime(checkpoint_path, ns=(modified_ns, modified_ns))
    return study


def plan_model_directories(study):
    entries = Planner(study.terms, study.folder / "work").entries(dict.fromkeys(MODELS))
    return [entry.trainings[0][0].model for entry in entries]


def test_report_is_rewritten_with_same_costs_and_scores(study, monkeypatch):
    def read_results():
        paths = sorted(study.folder.glob("models/*/scores.csv"))
        costs = (study.folder / "costs.csv").read_text(encoding="utf-8-sig")
        return costs, [read_scores(path).numbers["dice"] for path in paths]

    monkeypatch.setattr(page, "_save", lambda figure, stem: "")
    monkeypatch.setattr(page, "worst_cases", lambda comparison: [])
    expected = read_results()
    assert len(expected[1]) == 4
    report.remove_report(study.folder)
    report.report(study)
    assert read_results() == expected


def test_trainings_are_reused_until_a_later_setting_is_changed(study, monkeypatch):
    for method, kind in METHODS.items():
        monkeypatch.setitem(METHODS, method, create_model("Later", __base__=kind, later_setting=(int, 0)))
    expected = [entry.trainings[0][0].model for entry in study.entries]
    assert plan_model_directories(study) == expected

    setting = "local_batch_norm_samples=2"
    assert cli("configure", 1, "-p", "DiffusionPlans", "--from", "2d_small", "--set", setting) == 0
    assert [path in expected for path in plan_model_directories(study)] == [True, False, True, True]


@pytest.mark.parametrize(
    ("method", "expected_count"), [("unet", 18), ("swinunetr", 20), ("plain-denoiser", 19)]
)
def test_controls_hash_as_many_settings_as_in_format_1(method, expected_count):
    assert len(select_hashed_settings(METHODS[method]())) == expected_count


def test_later_format_is_refused(study):
    path = study.folder / "study.json"
    write_json(path, load(path) | {"format": 2})
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        read_study(path)
