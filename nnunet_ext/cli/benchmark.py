"""Train, predict and score several models on equal terms, and report which is better at what cost."""

import math
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

from nnunet_ext.brats.editions import TRACK_NAMES
from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.cli.compare import named_path
from nnunet_ext.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("dataset", help="the dataset's number or name")
    parser.add_argument(
        "--models",
        nargs="+",
        action="extend",
        required=True,
        metavar="NAME[=FOLDER]",
        help="hybrid-swin, hybrid-swin-ABLATION, diffusion, diffusion-no-refinement, nnunet, resenc-m, "
        "resenc-l, swinunetr, the controls nnunet-our-recipe and diffusion-plain, or a trained model",
    )
    parser.add_argument("-o", dest="folder", type=Path, required=True, help="where to write the report")
    parser.add_argument("--folds", nargs="+", type=_fold, default=[], metavar="FOLD", help="(default: each)")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--epochs", type=_positive(int), metavar="N", help="(default on a GPU: 1000)")
    budget.add_argument("--minutes", type=_positive(float), metavar="N", help="(default on a CPU: 15)")
    parser.add_argument(
        "--seeds", type=_positive(int), default=1, metavar="N", help="train each model N times"
    )
    parser.add_argument("--test", type=Path, metavar="SOURCE", help="score on these outside cases")
    parser.add_argument("--scheme", choices=SCHEMES, help="of the test set's masks (default: inferred)")
    parser.add_argument(
        "--track", choices=TRACK_NAMES, help="how lesions are counted (default: by case name)"
    )
    parser.add_argument(
        "--no-skull-check", action="store_true", help="skip the skull and content checks of --test"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(default: cuda if there is a GPU)")
    parser.add_argument(
        "--slurm", type=shlex.split, metavar="'SBATCH OPTIONS'", help="submit the jobs to Slurm"
    )
    parser.add_argument(
        "--slurm-report",
        type=shlex.split,
        metavar="'SBATCH OPTIONS'",
        help="further options for the report's job, which takes no GPU",
    )
    parser.add_argument("--max-jobs", type=_positive(int), metavar="N", help="run at most N jobs at a time")
    parser.add_argument("--dry-run", action="store_true", help="prepare the data and list the jobs only")


def attach_sbatch_options(argv: Sequence[str]) -> list[str]:
    """argparse would take the second word of `--slurm --gpus=1` for an option of ours."""
    words = list(argv)
    for option in ("--slurm", "--slurm-report"):
        if option in words[:-1]:
            index = words.index(option)
            words[index : index + 2] = [f"{option}={words[index + 1]}"]
    return words


def _fold(text: str) -> int | str:
    if not (text == "all" or text.isdecimal()):
        raise ArgumentTypeError(f"{text!r} is neither a fold's number nor 'all'")
    return text if text == "all" else int(text)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ArgumentTypeError(f"{text} must be above 0")
        return kind(text)

    return number


def run(args: Namespace) -> None:
    from nnunet_ext.benchmark.jobs import Device
    from nnunet_ext.benchmark.local import count_gpus
    from nnunet_ext.benchmark.running import run_benchmark
    from nnunet_ext.benchmark.sbatch_options import asks_for_gpu, check_options
    from nnunet_ext.benchmark.study import DEFAULT_EPOCHS, DEFAULT_MINUTES, Terms

    if args.scheme and not args.test:
        raise UserError("--scheme describes the masks of --test. A dataset's own are in its dataset.json.")
    if args.slurm_report and args.slurm is None:
        raise UserError("--slurm-report needs --slurm.")
    check_options(args.slurm or ())
    requests_gpu = args.slurm is not None and asks_for_gpu(args.slurm)
    device: Device = args.device or ("cuda" if requests_gpu or count_gpus() else "cpu")
    if device == "cuda" and args.slurm is None and not count_gpus():
        raise UserError("torch finds no CUDA device. See `nnunet-ext doctor`.")
    if not (args.epochs or args.minutes):
        args.epochs, args.minutes = (DEFAULT_EPOCHS, None) if device == "cuda" else (None, DEFAULT_MINUTES)
    terms = Terms(
        dataset=args.dataset,
        folds=sorted(set(args.folds), key=str),
        epochs=args.epochs,
        minutes=args.minutes,
        seeds=args.seeds,
        device=device,
        test=args.test and args.test.absolute(),
        scheme=args.scheme,
        track=args.track,
        skull_check=not args.no_skull_check,
    )
    run_benchmark(
        _models(args.models),
        terms,
        args.folder,
        command=_command(args, device),
        sbatch_options=args.slurm,
        report_options=args.slurm_report or (),
        max_jobs=args.max_jobs,
        dry_run=args.dry_run,
    )


def _models(texts: list[str]) -> dict[str, Path | None]:
    models: dict[str, Path | None] = {}
    for text in texts:
        name, folder = named_path(text) if "=" in text[1:] else (text, None)
        if name in models:
            raise UserError(f"two models are named {name!r}.")
        models[name] = folder and folder.resolve()
    return models


def _command(args: Namespace, device: str) -> str:
    """With the defaults that depend on the machine written out."""
    words = ["nnunet-ext", "benchmark", args.dataset, "--models", *args.models, "--device", device]
    words += ["--folds", *args.folds] if args.folds else []
    for option in ("epochs", "minutes", "seeds", "test", "scheme", "track"):
        words += [f"--{option}={value}"] if (value := getattr(args, option)) is not None else []
    words += [] if args.slurm is None else ["--slurm", shlex.join(args.slurm)]
    words += ["--slurm-report", shlex.join(args.slurm_report)] if args.slurm_report else []
    words += [f"--max-jobs={args.max_jobs}"] if args.max_jobs else []
    words += ["--no-skull-check"] * args.no_skull_check
    return shlex.join(map(str, [*words, "-o", args.folder]))
