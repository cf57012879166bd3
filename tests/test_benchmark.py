"""`nnunet-ext benchmark`, with its jobs in this process unless a test is about processes."""

import csv
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import nibabel as nib
import pytest

from nnunet_ext.benchmark import local, report, running
from nnunet_ext.benchmark.jobs import NOTES, Pace
from nnunet_ext.benchmark.study import Study
from nnunet_ext.benchmark.worker import work
from nnunet_ext.brats.phantoms import write_phantom
from nnunet_ext.errors import UserError
from nnunet_ext.evaluation.folders import evaluate
from nnunet_ext.evaluation.report import page
from nnunet_ext.evaluation.report.page import _save as save_plot
from nnunet_ext.evaluation.tables import read_scores
from nnunet_ext.files import write_json
from nnunet_ext.plugin.versions import find_case_properties
from nnunet_ext.training.held_out import HeldOutTrainer

from helpers import cli, get_checkpoint_path, load, preprocessed, shorten
from in_process import run_state, train
from test_held_out import remove_case_records

SHAPE = (36, 38, 30)
CASES = [
    "BraTS2021_90000",
    "BraTS-GLI-90001-000",
    "BraTS2021_90002",
    "BraTS-GLI-90003-000",
    "BraTS2021_90004",
]


@pytest.fixture
def ran(workspace, monkeypatch):
    """The titles of the jobs that have run. Plots, which take most of a report's time, are not drawn."""
    titles = []

    def run_here(jobs, slots):
        for job in jobs:
            titles.append(job.title)
            job.save()
            try:
                with mock.patch.dict(os.environ):
                    work(job)
            except UserError as error:
                job.log.write_text(str(error))

    monkeypatch.setattr(running, "run_locally", run_here)
    monkeypatch.setattr(page, "_save", lambda figure, stem: "")
    monkeypatch.setattr(page, "worst_cases", lambda comparison: [])
    monkeypatch.chdir(workspace)
    for method in ("HybridSwin", "Diffusion"):
        shorten(method, "mirror_axes=[]", "tile_step=1")
    split([CASES[0]], CASES[1:3])
    return titles


def split(*held_out):
    folds = [{"train": [case for case in CASES if case not in val], "val": val} for val in held_out]
    write_json(preprocessed("splits_final.json"), folds)


def benchmark(*models, options="--folds 0", budget="--minutes 0.001"):
    return cli("benchmark", 1, "--models", *models, *f"{options} {budget} --device cpu -o out".split())


def raw(name=""):
    return Path(os.environ["nnUNet_raw"], "Dataset001_BraTS", name)  # noqa: SIM112


def study():
    return Study.model_validate(load("out/study.json"))


def costs():
    return {row["model"]: row for row in csv.DictReader(Path("out/costs.csv").read_text().splitlines())}


def html():
    return Path("out/report.html").read_text()


def test_scores_every_model_on_the_held_out_cases(ran, monkeypatch):
    monkeypatch.setattr(page, "_save", lambda figure, stem: "cost" in stem.name and save_plot(figure, stem))
    models = ["hybrid-swin", "diffusion", "diffusion-no-refinement", "nnunet"]
    assert benchmark(*models, options="--folds 1") == 0
    assert [title for title in ran if title.startswith("train")] == [
        f"train {name}, fold 1" for name in ("hybrid-swin", "diffusion", "nnunet")
    ]
    entries, table = {entry.name: entry for entry in study().entries}, costs()
    assert list(table) == [*models, "ensemble"]
    for name, entry in entries.items():
        scores, masks = (
            read_scores(Path(f"out/models/{name}/scores.csv")),
            entry.predictions[0][0].folder / "masks",
        )
        assert scores.cases == set(CASES[1:3])
        for case in evaluate(raw("labelsTr"), masks, only_predicted=True).cases:
            assert scores.numbers["dice"][case.name, "WT"] == pytest.approx(case.regions["WT"].dice)
            assert (scores.path.parent / scores.rows[case.name, "WT"]["prediction_file"]).samefile(
                case.files[1]
            )
        assert float(table[name]["seconds_a_case"]) > 0
    for name in models:
        (log,) = entries[name].trainings[0][0].checkpoints[0].parent.glob("training_log*")
        assert f"{int(table[name]['parameters']):,} parameters" in log.read_text()
    for column in ("parameters", "training_minutes"):
        both = sum(float(table[name][column]) for name in models[:2])
        assert float(table["ensemble"][column]) == pytest.approx(both)
    for name, refine in (("diffusion", "true"), ("diffusion-no-refinement", "false")):
        assert (
            f'"refine": {refine}'
            in (entries[name].predictions[0][0].folder / "masks/record.json").read_text()
        )
    assert "scaled down" in html()
    assert "-tr StockBudgetTrainer" in html()

    for plot, shown in (("accuracy", True), ("curves", False)):  # its training is diffusion's
        drawn = Path(f"out/figures/cost_{plot}.svg").read_text()
        assert ("diffusion" in drawn, "diffusion-no-refinement" in drawn) == (True, shown)


def test_the_other_baselines_and_the_control_train_and_predict_too(ran):
    models = ["nnunet-our-recipe", "swinunetr", "resenc-m"]
    assert benchmark(*models) == 0
    assert list(costs()) == models


def test_a_change_redoes_just_the_jobs_that_it_bears_on(ran):
    def jobs_after(*settings):
        if settings:
            assert cli("configure", 1, "-p", "HybridSwinPlans", "--from", "3d_small", "--set", *settings) == 0
        ran.clear()
        assert benchmark("hybrid-swin", "nnunet") == 0
        return [title.removesuffix(", fold 0") for title in ran]

    assert len(jobs_after()) == 4
    assert jobs_after() == []
    assert jobs_after("tile_step=0.9") == ["predict hybrid-swin"]
    assert jobs_after("learning_rate=0.002") == ["train hybrid-swin", "predict hybrid-swin"]
    shutil.rmtree(study().entries[1].trainings[0][0].model)
    assert jobs_after() == ["train nnunet", "predict nnunet"]


def test_other_terms_or_data_never_find_old_results(ran, capsys):
    def model(**terms):
        assert benchmark("diffusion-plain", **{"options": "--folds 0 --dry-run"} | terms) == 0
        return {path.name for path in preprocessed().glob("Benchmark_*")}

    assert len(model()) == len(model()) == 1
    assert len(model(budget="--minutes 0.002")) == 2
    split([CASES[4]])
    assert len(model()) == 3
    scan = nib.load(path := raw(f"imagesTr/{CASES[0]}_0000.nii.gz"))
    nib.save(nib.Nifti1Image(scan.get_fdata() * 2, scan.affine), path)
    assert benchmark("diffusion-plain") == 1
    assert f"{CASES[0]} has changed since it was preprocessed" in capsys.readouterr().err
    find_case_properties(preprocessed("nnUNetPlans_2d"), CASES[0]).touch()  # as preprocessing would
    assert len(model()) == 4
    assert ran == []

    model(budget="--epochs 100000")
    assert re.search(r"train diffusion-plain, fold 0: [\d,.]+ h\n", capsys.readouterr().out)
    shutil.copy(raw(f"labelsTr/{CASES[2]}.nii.gz"), raw(f"labelsTr/{CASES[0]}.nii.gz"))
    assert benchmark("diffusion-plain") == 1
    assert "has changed since it was preprocessed" in capsys.readouterr().err


def test_a_failed_job_stops_no_other_and_stays_in_the_report(ran, capsys):
    from nnunet_ext.trainers import StockBudgetTrainer

    def fail_on_fold_1(trainer):
        if trainer.fold == 1:
            raise UserError("<b>no memory</b>")
        super(StockBudgetTrainer, trainer).on_train_start()

    with mock.patch.object(StockBudgetTrainer, "on_train_start", fail_on_fold_1):
        assert benchmark("nnunet", "diffusion-plain", options="") == 1
    assert "train nnunet, fold 1" in capsys.readouterr().err
    assert "&lt;b&gt;no memory" in html()
    assert "Not compared, because a job has not finished: nnunet." in html()
    assert list(costs()) == ["diffusion-plain"]
    assert read_scores(Path("out/models/diffusion-plain/scores.csv")).cases == set(CASES[:3])

    ran.clear()
    assert benchmark("nnunet", "diffusion-plain", options="") == 0
    assert ran == ["train nnunet, fold 1", "predict nnunet, fold 1"]
    assert "Failed jobs" not in html()


def test_seeds_on_a_test_set(ran, workspace):
    names = {write_phantom(workspace / "test", seed, "brats2021", SHAPE).name for seed in (10, 11)}
    assert benchmark("diffusion-plain", options="--folds all --test test --seeds 2") == 0
    runs = [
        read_scores(Path("out/models/diffusion-plain", name)) for name in ("scores.csv", "scores-seed1.csv")
    ]
    assert runs[0].cases == runs[1].cases == names
    assert runs[0].numbers["dice"] != runs[1].numbers["dice"]
    assert "Spread between runs" in html()

    # Minutes on other hardware, or on a busy machine, are not the same minutes.
    other = study()
    other.entries.append(
        other.entries[0].model_copy(update={"name": "b", "trainings": other.entries[0].trainings[1:]})
    )
    job = other.entries[0].trainings[0][0]
    job.finish(job.result | {"usage": [job.result["usage"][0] | {"hardware": "H100", "waited_seconds": 1e3}]})
    report.report(other)
    assert re.search("not equal: the jobs ran on .*H100", html())
    assert "not equal: the machine was busy" in html()

    for seconds, warned in ((63, False), (80, True)):
        for (job,), taken in zip(study().entries[0].trainings, (60, seconds), strict=True):
            job.finish(job.result | {"steps": 100, "seconds": taken})
        report.report(study())
        assert ("speed changed" in html(), "75.0 to 100.0" in html()) == (warned, warned)


def test_a_model_of_the_users_own_must_show_its_split(ran, capsys):
    fold = train("HybridSwin")
    (fold / "split.json").unlink()  # as a stock trainer leaves it
    model = f"=1+1 <i>={fold.parent}"
    for held_out, cause in (([], "shows which cases it held out"), ([CASES[4]], "on another split")):
        for case in held_out:
            (fold / f"validation/{case}.nii.gz").touch()
        assert benchmark(model) == 1
        assert cause in capsys.readouterr().err
    (fold / f"validation/{CASES[4]}.nii.gz").rename(fold / f"validation/{CASES[0]}.nii.gz")
    assert benchmark(model, options="--folds 1") == 1
    assert "has no checkpoint_final." in capsys.readouterr().err
    assert ran == []

    before = sorted(fold.parent.rglob("*"))
    assert benchmark(model) == 0
    assert sorted(fold.parent.rglob("*")) == before
    assert costs()["'=1+1 <i>"]["steps"] == "4"
    assert "budget of their own: =1+1 &lt;i&gt;." in html()

    write_json(
        fold.parent / "plans.json", load(fold.parent / "plans.json") | {"dataset_name": "Dataset002_B"}
    )
    assert benchmark(model) == 1
    assert "was trained on Dataset002_B" in capsys.readouterr().err


def test_model_fine_tuned_from_another_fold_is_refused(ran, capsys):
    source = get_checkpoint_path(train("Diffusion"))
    with mock.patch.object(HeldOutTrainer, "check_pretrained_cases"):  # as nnunet-ext 0.1.0 allowed it
        fold = train("Diffusion", f"-pretrained_weights {source}", fold=1)
    remove_case_records(fold)
    for case in CASES[1:3]:
        (fold / f"validation/{case}.nii.gz").touch()
    assert benchmark(f"tuned={fold.parent}", options="--folds 1") == 1
    assert "its pretrained weights were trained on these patients" in capsys.readouterr().err


def test_report_names_unequal_mirror_axes(ran):
    model = train("HybridSwin").parent
    shorten("Diffusion", "mirror_axes=[0,1]", "tile_step=1")
    assert benchmark(f"mine={model}", "diffusion-plain") == 0
    assert "mirror unequal axes" in html()
    assert "mine none; diffusion-plain all." in html()
    assert cli("configure", "--model", model, "--set", "mirror_axes=[0,1,2]") == 0
    assert benchmark(f"mine={model}", "diffusion-plain") == 0
    assert "mirror unequal axes" not in html()


def copy_case(source, name):
    for path in raw("imagesTr").glob(f"{source}_*"):
        shutil.copy(path, path.with_name(path.name.replace(source, name)))
    shutil.copy(raw(f"labelsTr/{source}.nii.gz"), raw(f"labelsTr/{name}.nii.gz"))


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ([{"train": CASES, "val": CASES[:1]}], f"{CASES[0]} is also a training case"),
        ([{"train": CASES, "val": ["twin"]}], f"twin has the same scans as the training case {CASES[0]}"),
        ([{"train": CASES[1:2], "val": ["BraTS-GLI-90001-001"]}], "is of the same patient"),
        ([{"train": CASES[2:], "val": CASES[1:2]}] * 2, "is scored in another fold too"),
        ([{"train": CASES, "val": ["nobody"]}], "names 'nobody'"),
        ([{"train": CASES[1:2], "val": CASES[2:3]}], "no fold in"),
        ({"train": CASES}, "must list the folds"),
    ],
)
def test_refuses_splits_that_leak(ran, capsys, splits, cause):
    copy_case(CASES[0], "twin")
    copy_case(CASES[2], "BraTS-GLI-90001-001")
    write_json(preprocessed("splits_final.json"), splits)
    assert benchmark("nnunet", options="") == 1
    assert cause in capsys.readouterr().err


def test_refuses_a_test_set_that_holds_training_cases(ran, workspace, capsys):
    write_phantom(workspace / "test", 0, "brats2023", SHAPE)  # renamed, relabelled and turned
    write_phantom(workspace / "test", 2, "brats2021", (30, 30, 30))
    write_phantom(workspace / "test", 10, "brats2021", SHAPE)
    assert benchmark("nnunet", options="--test test") == 1
    assert capsys.readouterr().err.splitlines()[1:] == [
        f"  BraTS-GLI-90000-000 has the same scans as the training case {CASES[0]}.",
        f"  {CASES[2]} is also a training case.",
    ]
    next((workspace / "test").glob("*90010/*seg*")).unlink()
    assert benchmark("nnunet", options="--test test") == 1
    assert "BraTS2021_90010: no mask" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        ("nnunet", "--folds all", "leaves none to score"),
        ("nnunet", "--folds all 0 --test x", "either fold all or"),
        ("nnunet", "--folds 7", "there is no fold 7"),
        ("nnunet nnunet", "", "two models are named"),
        ("hybrid-swin diffusion Ensemble=.", "", "too like another"),
        ("hybrid_swin", "", "The nearest is 'hybrid-swin'"),
        ("mine=nowhere", "", "has no plans.json"),
    ],
)
def test_refuses_a_bad_request(ran, capsys, models, options, cause):
    assert benchmark(*models.split(), options=options) == 1
    assert cause in capsys.readouterr().err
    assert ran == []


def test_refuses_a_folder_of_the_users_and_plans_of_other_data(ran, capsys):
    Path("out").mkdir()
    Path("out/summary.csv").write_text("mine")
    assert benchmark("nnunet") == 1
    assert "holds no earlier benchmark" in capsys.readouterr().err
    Path("out/summary.csv").unlink()

    plans = load(preprocessed("HybridSwinPlans.json"))
    plans["configurations"]["3d_fullres"]["spacing"] = [1, 1, 1]
    write_json(preprocessed("HybridSwinPlans.json"), plans)
    assert benchmark("hybrid-swin") == 1
    assert "has another spacing" in capsys.readouterr().err


def test_a_stopped_benchmark_goes_on_from_its_last_step(ran):
    command = ["nnunet-ext", "benchmark", "1", "--models", "diffusion-plain", "--folds", "0", "--epochs", "1"]
    assert cli(*command[1:], "--device", "cpu", "--dry-run", "-o", "out") == 0
    results = Path(os.environ["nnUNet_results"])  # noqa: SIM112
    with subprocess.Popen([*command, "--device", "cpu", "-o", "out"]) as process:
        while not any("Epoch 0" in log.read_text() for log in results.glob("*/*/fold_0/training_log*")):
            assert process.poll() is None
            time.sleep(0.02)
        process.terminate()
    assert process.returncode == 130
    (fold,) = results.glob("*/*/fold_0")
    stopped_at = run_state(fold)["steps"]
    assert 0 < stopped_at < 250

    from nnunet_ext.trainers import PlainDenoiserTrainer

    steps = mock.patch.object(
        PlainDenoiserTrainer, "train_step", autospec=True, side_effect=PlainDenoiserTrainer.train_step
    )
    with steps as taken:
        assert cli(*command[1:], "--device", "cpu", "-o", "out") == 0
    assert taken.call_count == 250 - stopped_at
    assert len(load(fold / NOTES)["usage"]) == 2


def test_each_gpu_gets_one_job_at_a_time(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(local, "count_gpus", lambda: 2)
    script = f"""
import os, sys, time
busy = os.path.join({str(tmp_path)!r}, os.environ["CUDA_VISIBLE_DEVICES"])
os.mkdir(busy)
time.sleep(0.2)
os.rmdir(busy)
print(busy[-1])
sys.exit(sys.argv[1] == "job0")
"""
    monkeypatch.setattr(
        Pace, "command", property(lambda job: [sys.executable, "-S", "-c", script, job.title])
    )
    run = dict.fromkeys(("dataset", "trainer", "plans", "configuration"), "")
    jobs = [
        Pace(title=f"job{n}", folder=tmp_path / f"job{n}", device="cuda", run=run, fold=0) for n in range(4)
    ]
    local.run_locally(jobs, local.slots_of("cuda"))
    logs = [job.log.read_text() for job in jobs]
    assert logs[:2] == ["4\nExit status 1.\n", "6\n"]
    assert set(logs[2:]) <= {"4\n", "6\n"}
    assert capsys.readouterr().out.count("Failed") == 1
