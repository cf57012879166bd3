"""Segment scans with any nnU-Net model, or an ensemble of several."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from nnunet_ext.brats.schemes import SCHEMES
from nnunet_ext.brats.sequences import SEQUENCES
from nnunet_ext.cli.configure import ASSIGNMENTS
from nnunet_ext.errors import UserError, refuse_if_any


def add_arguments(parser: ArgumentParser) -> None:
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add = parser.add_argument_group("scans").add_argument
    add("-i", dest="sources", type=Path, metavar="SOURCE", help="folders or archives of cases", **many)
    add("--cases", metavar="NAME", help="only these cases", **many)
    for sequence in SEQUENCES:
        add(f"--{sequence.lower()}", type=Path, metavar="FILE", help=f"one case's {sequence}, in place of -i")
    add("--name", help="of that one case (default: from its first file)")
    add("--no-skull-check", action="store_true", help="for scans prepared exactly as the training data")
    add("--no-content-check", action="store_true", help="for scans whose refusal you have seen to be wrong")

    add = parser.add_argument_group("models").add_argument
    add(
        "-m",
        dest="models",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="several make an ensemble",
        **many,
    )
    add("-f", dest="folds", metavar="FOLD", help="(default: every finished fold)", **many)
    add("--checkpoint", default="checkpoint_final.pth", help="(default: %(default)s)")
    add("--refine", type=Path, metavar="FOLDER", help="a diffusion model whose ET refinement to apply")
    add("--preset", choices=["exact", "fast"], default="exact", help="(default: %(default)s)")
    add(
        "--set",
        help="prediction settings for this run, such as tile_step=0.75 or refine=false",
        **ASSIGNMENTS,
    )
    add("--device", help="cpu, cuda, cuda:N or mps (default: cuda if there is one, else cpu)")

    add = parser.add_argument_group("results").add_argument
    add("-o", dest="output", type=Path, required=True, metavar="FOLDER", help="a second run into it resumes")
    add("--scheme", choices=SCHEMES, help="of the masks' values (default: the model's own)")
    add("--probabilities", action="store_true", help="also write a map for each region or class")
    add("--uncertainty", action="store_true", help="also write entropy, disagreement and ET variance maps")
    add("--min-component", type=float, default=0, metavar="MM3", help="remove smaller tumour components")
    add("--min-et", type=float, default=0, metavar="MM3", help="relabel less ET than this as necrosis")


def run(args: Namespace) -> None:
    files = {sequence: path for sequence in SEQUENCES if (path := getattr(args, sequence.lower()))}
    if bool(files) == bool(args.sources) or (files and args.cases) or (args.sources and args.name):
        raise UserError(
            "give either -i, with --cases if you like, or --t1, --t1ce, --t2 and --flair, with --name."
        )

    from nnunet_ext.inference.batch import predict_cases
    from nnunet_ext.inference.predictor import Predictor, case_of_files

    predictor = Predictor(
        args.models,
        folds=args.folds,
        checkpoint=args.checkpoint,
        preset=args.preset,
        refine=args.refine,
        settings=dict(args.changes or ()),
        scheme=args.scheme,
        min_component_mm3=args.min_component,
        min_et_mm3=args.min_et,
        uncertainty=args.uncertainty,
        skull_check=not args.no_skull_check,
        content_check=not args.no_content_check,
        device=args.device,
        show_progress=True,
    )
    say = partial(print, flush=True)
    for model in predictor.models:
        say(f"{model.folder.name}, fold {' '.join(model.files)}, on {predictor.device}")
    sources = args.sources or case_of_files(files, args.name)
    done = predict_cases(
        predictor, sources, args.output, only=args.cases, probabilities=args.probabilities, report=say
    )
    if done.set_aside:
        say(f"Earlier results that this run could not keep are now in {done.set_aside}")
    scheme = predictor.labels.scheme
    values = f", with the {scheme.name} values" if scheme else ""
    say(f"Masks in {args.output}{values}: {len(done.predicted) + len(done.kept)}")
    for directory in done.edition_directories:
        say(f"Copies with the {directory.name} values, which their case names call for, are in {directory}")
    refuse_if_any([f"{case}: {cause}" for case, cause in done.failed.items()], "these cases failed.")
