"""Import, train and predict in a few minutes, on phantoms or on your own cases."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnunet_ext.brats.schemes import SCHEMES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="SOURCE", help="BraTS cases (default: phantoms)")
    parser.add_argument("--scheme", choices=SCHEMES, help="as for import")
    parser.add_argument("-o", dest="folder", type=Path, help="a new folder (default: nnunet-ext-demo)")


def run(args: Namespace) -> None:
    from nnunet_ext.demo import run_demo

    names = itertools.chain(["nnunet-ext-demo"], (f"nnunet-ext-demo-{n}" for n in itertools.count(2)))
    folder = args.folder or next(Path(name) for name in names if not Path(name).exists())
    print(f"Working in {folder}", flush=True)
    outcome = run_demo(folder, args.data, args.scheme)
    print(f"\nDice on {len(outcome.cases)} unseen {'cases' if args.data else 'phantoms'}")
    for method, regions in outcome.dice.items():
        scores = regions | {"mean": sum(regions.values()) / len(regions)}
        print(f"  {method:<13}" + "  ".join(f"{region} {score:.3f}" for region, score in scores.items()))
    print(f"Overlay: {outcome.overlay}")
