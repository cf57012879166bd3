"""The stages of `gpu.py`. Each yields its figures as it measures them."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch.profiler import profile

from nnunet_ext import paths
from nnunet_ext.checkpoint_files import get_run_state, read_checkpoint
from nnunet_ext.checkpoint_paths import FINAL
from nnunet_ext.files import Json, read_json, write_json
from nnunet_ext.kernels.cuda.selection import describe_selections
from nnunet_ext.plugin.versions import IS_2_9, NNUNET_VERSION

import train_step
from contenders import ACCELERATED_NNUNET, HYBRID_SWIN, SWINUNETR, Contender
from gpu_data import DATASET, prepare_dataset
from measure import command, machine, seconds
from predict import Race

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
TRAINING_CORES = 8
SMALL_SETTINGS = {
    "HybridSwinTrainer": ("widths=4,8,8,8,8", "head_size=4", "patch_size=16,16,16"),
    "DiffusionTrainer": ("widths=4,4,8,8", "blocks=1"),
    "StockBudgetTrainer": (),
}


def run_stage(arguments: Namespace) -> None:
    name, _, method = arguments.stage.partition("-")
    results: Json = {"machine": machine(DEVICE), "nnunetv2": NNUNET_VERSION}
    print(*results.values(), sep=", nnU-Net ")
    for key, value in globals()[f"run_{name}"](arguments, *filter(None, [method])):
        results[key] = value
        write_json(arguments.output / f"{arguments.stage}.json", results)
        print(f"{key}:", *(value if isinstance(value, list) else [value]), sep="\n  ")


def run_tests(_: Namespace) -> Iterator[tuple[str, object]]:
    options = f"-q --show-capture=no --tb=short -n {6 * ON_GPU} --dist load -p no:cacheprovider"
    tests = Path(__file__).parents[1] / "tests" / "test_cuda.py"
    subprocess.run([sys.executable, "-m", "pytest", *options.split(), tests], check=True)
    yield "tests", "passed" if ON_GPU else "skipped, for lack of a GPU"


def run_step(arguments: Namespace) -> Iterator[tuple[str, object]]:
    """The hybrid Swin's forward and backward pass, against SwinUNETR in the better of its two layouts."""
    patch = (64, 32, 32) if arguments.small else (128, 128, 128)
    races = [
        [Contender(HYBRID_SWIN, patch, batch, ON_GPU)]
        + [
            Contender(SWINUNETR, patch, batch, ON_GPU, layout)
            for layout in (True, False)[: 2 - arguments.small]
        ]
        for batch in (1, 2)[: 2 - arguments.small]
    ]
    timings = train_step.time_all([each for race in races for each in race], DEVICE, 8 if ON_GPU else 1)
    for race in races:
        ours, *peers = (timings[each] for each in race)
        figures = {
            str(each): f"{timings[each].seconds:.4f} s, {timings[each].gigabytes:.2f} GB" for each in race
        }
        figures["speed ratio"] = f"{min(peer.seconds for peer in peers) / ours.seconds:.2f}"
        figures["memory share"] = f"{ours.gigabytes / min(peer.gigabytes for peer in peers):.2f}"
        yield f"batch {race[0].batch}", figures


def run_train(arguments: Namespace) -> Iterator[tuple[str, object]]:
    """Steps a minute of nnU-Net's network through `nnUNetv2_train`, with our trainer and with nnU-Net's."""
    prepare_dataset(arguments.cases, small=arguments.small)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:TRAINING_CORES])
    rates = []
    for trainer in ("TimedRecipeTrainer", "TimedStockTrainer"):
        log = _train_timed(trainer, arguments)
        rates.append(float(re.findall(r"Timed ([\d.]+) steps a minute", log)[-1]))
        yield (
            trainer,
            ", ".join([f"{rates[-1]} steps a minute", *re.findall(r"\d+% waiting for data", log)[-1:]]),
        )
    yield "speed ratio", round(rates[0] / rates[1], 2)


def _train_timed(trainer: str, arguments: Namespace) -> str:
    steps = 2 if arguments.small else 250
    settings = "epochs=2", f"iterations_per_epoch={steps}", "validation_iterations=1", "learning_rate=1e-3"
    _configure("3d_fullres", "timed", *settings, *["batch_size=2", "mirror_axes=[0]"] * arguments.small)
    environment = {
        "nnUNet_extTrainer": str(Path(__file__).with_name("timed_trainers")),
        "TIMED_STEPS": str(steps),
    }
    environment["nnUNet_n_proc_DA"] = "1" if arguments.small else str(TRAINING_CORES)
    options = "-tr", trainer, "-device", DEVICE.type
    return command("nnUNetv2_train", 1, "timed", 0, *options, environment=environment).output


def _configure(source: str, name: str, *settings: str) -> None:
    """Adds a configuration to nnU-Net's default plans, unless an earlier stage has."""
    if name not in read_json(paths.preprocessed_dataset("1") / "nnUNetPlans.json")["configurations"]:
        command("nnunet-ext", "configure", 1, "--from", source, "--name", name, "--set", *settings)


def _get_model_directory(trainer: str, configuration: str, plans: str = "nnUNetPlans") -> Path:
    return paths.root(paths.RESULTS) / DATASET / f"{trainer}__{plans}__{configuration}"


def run_predict(arguments: Namespace) -> Iterator[tuple[str, object]]:
    """Whole processes with a stock model. Its five folds are copies of the `train` stage's short run."""
    cases = prepare_dataset(arguments.cases, small=arguments.small)[: 1 if arguments.small else 20]
    trained = _get_model_directory("TimedRecipeTrainer", "timed")
    if not (trained / "fold_0" / FINAL).exists():
        _train_timed("TimedRecipeTrainer", arguments)
    model, folds = _get_model_directory("nnUNetTrainer", "3d_fullres"), range(2 if arguments.small else 5)
    _write_stock_model(trained, model, folds)
    with tempfile.TemporaryDirectory() as directory:
        race = Race(model, cases, Path(directory), DEVICE, folds)
        ours = race.ours("exact").seconds
        yield "nnunet-ext predict", f"{ours:.1f} s for {len(cases)} cases"
        peers = {"nnUNetv2_predict_streaming": ["--fold_weights_on_device"]} if IS_2_9 else {}
        for program, options in (peers | {"nnUNetv2_predict": []}).items():
            workers = int(program in peers) if arguments.small else 3
            taken = race.stock(*options, workers=workers, program=program).seconds
            agreement = _compute_lowest_dice(race.folder / "exact", race.folder / "stock", cases)
            yield program, f"{taken:.1f} s, {taken / ours:.2f}x ours; the masks' lowest Dice is {agreement}"


def _write_stock_model(trained: Path, model: Path, folds: range) -> None:
    checkpoint = read_checkpoint(trained / "fold_0" / FINAL, "")
    stock = {key: checkpoint[key] for key in ("network_weights", "inference_allowed_mirroring_axes")}
    stock |= {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "3d_fullres"}}
    for fold in folds:
        (model / f"fold_{fold}").mkdir(parents=True, exist_ok=True)
        torch.save(stock, model / f"fold_{fold}" / "checkpoint_final.pth")
    shutil.copy(trained / "dataset.json", model)
    shutil.copy(paths.preprocessed_dataset("1") / "nnUNetPlans.json", model / "plans.json")


def _compute_lowest_dice(ours: Path, theirs: Path, cases: list) -> str:
    """Of the whole tumour within the brain. Unlike nnU-Net, `predict` clears the empty voxels."""
    scores = []
    for case in cases:
        files = case.file("T1"), ours / f"{case}.nii.gz", theirs / f"{case}.nii.gz"
        brain, *masks = (np.asanyarray(nib.load(file).dataobj) != 0 for file in files)
        first, second = (mask & brain for mask in masks)
        if total := first.sum() + second.sum():
            scores.append(2 * (first & second).sum() / total)
    return f"{min(scores):.4f} over {len(scores)} cases with tumour" if scores else "undefined: all are empty"


def run_diffusion(arguments: Namespace) -> Iterator[tuple[str, object]]:
    """The paper's sampling. Untrained weights call everything tumour, which is the slowest case."""
    from nnunetv2.run.run_training import get_trainer_from_args

    from nnunet_ext.inference.predictor import Predictor

    case = prepare_dataset(arguments.cases, small=arguments.small)[0].file("T1").parent
    command("nnUNetv2_plan_experiment", "-d", 1, "-pl", "DiffusionPlanner")
    if arguments.small:
        settings = *SMALL_SETTINGS["DiffusionTrainer"], "patch_size=40,40"
        command(
            "nnunet-ext", "configure", 1, "-p", "DiffusionPlans", "--from", "2d_paper", "--set", *settings
        )
    trainer = get_trainer_from_args(
        "1", "2d_paper", 0, "DiffusionTrainer", "DiffusionPlans", device=torch.device("cpu")
    )
    trainer.initialize()
    torch.nn.init.constant_(trainer.network.classes.seg_layers[0].bias, 10)
    trainer.results.describe(trainer.plans_manager.plans, trainer.dataset_json)
    trainer.save_checkpoint(f"{trainer.output_folder}/{FINAL}")
    model = trainer.output_folder_base
    with tempfile.TemporaryDirectory() as directory:
        yield (
            "whole process",
            f"{command('nnunet-ext', 'predict', '-i', case, '-o', directory, '-m', model).seconds:.1f} s",
        )
    predictor = Predictor(model, device=DEVICE)
    for name in ("first case, from files to mask", "second case"):
        yield name, f"{seconds(lambda: predictor.predict(case).mask):.1f} s"


def run_profile(arguments: Namespace) -> Iterator[tuple[str, object]]:
    patch = (32, 32, 64) if arguments.small else (128, 128, 128)
    torch.backends.cudnn.benchmark = True
    for contender in (Contender(HYBRID_SWIN, patch, 1, ON_GPU), Contender(ACCELERATED_NNUNET, patch, 2)):
        step = contender.step(DEVICE)
        best = min(seconds(step) for _ in range(5 if ON_GPU else 1))
        with profile(activities=[getattr(torch.profiler.ProfilerActivity, DEVICE.type.upper())]) as profiler:
            seconds(step)
        attribute = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
        rows = sorted(
            ((getattr(e, attribute) / 1e3, e.count, e.key) for e in profiler.key_averages()), reverse=True
        )
        yield (
            f"{contender}, batch {contender.batch}",
            [
                f"{1e3 * best:.1f} ms a step, of which {sum(row[0] for row in rows):.1f} ms in kernels",
                *(
                    f"{time:.2f} ms in {count} x {name[:130]}"
                    for time, count, name in rows[: 60 if ON_GPU else 5]
                ),
            ],
        )
    yield "kernels", describe_selections()


def run_learning(arguments: Namespace, method: str) -> Iterator[tuple[str, object]]:
    """Fold 0 for equal minutes through the stock command, with its final validation."""
    prepare_dataset(arguments.cases, small=arguments.small)
    trainer, source = {
        "hybrid-swin": ("HybridSwinTrainer", "3d_fullres"),
        "diffusion": ("DiffusionTrainer", "2d"),
        "nnunet": ("StockBudgetTrainer", "3d_fullres"),
    }[method]
    minutes = 0.002 if arguments.small else arguments.minutes
    settings = [f"minutes={minutes}", f"validation_iterations={1 if arguments.small else 5}"]
    settings += [*SMALL_SETTINGS[trainer], "batch_size=2", "mirror_axes=[]"] * arguments.small
    variants = {"default": [], "muon": ["optimizer=muon", "learning_rate=4e-3", "weight_decay=0.05"]}
    for variant in ["default", "muon"][: 1 if method == "nnunet" else 2]:
        name = f"{method}_{variant}_{minutes * 60:.0f}s".replace("-", "_")
        _configure(source, name, *settings, *variants[variant])
        log = command("nnUNetv2_train", 1, name, 0, "-tr", trainer, "-device", DEVICE.type).output
        fold = _get_model_directory(trainer, name) / "fold_0"
        yield (
            variant,
            {
                "mean Dice": round(
                    read_json(fold / "validation" / "summary.json")["foreground_mean"]["Dice"], 3
                ),
                "steps": get_run_state(read_checkpoint(fold / FINAL, ""))["steps"],
                "last epoch": re.findall(r"[\d.]+ steps a minute.*", log)[-1].strip(),
            },
        )
