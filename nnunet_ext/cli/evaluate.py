"""Score predictions as the BraTS 2023 scorer does."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import fmean

from nnunet_ext.brats.editions import TRACK_NAMES
from nnunet_ext.brats.schemes import MASK_SCHEMES
from nnunet_ext.cli.importing import add_patients_argument


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("reference", type=Path, help="a mask, a folder of masks, or a BraTS download")
    parser.add_argument("prediction", type=Path, help="a mask, or a folder of masks")
    parser.add_argument("-o", dest="output", type=Path, required=True, metavar="scores.csv")
    parser.add_argument(
        "--scheme", choices=MASK_SCHEMES, help="what the values mean on a side with no dataset.json"
    )
    parser.add_argument(
        "--prediction-scheme", choices=MASK_SCHEMES, help="the predictions' own, if it differs"
    )
    parser.add_argument(
        "--track", choices=TRACK_NAMES, help="how lesions are counted (default: by case name)"
    )
    parser.add_argument("--hd95", choices=["brats", "pooled"], default="brats", help="(default: %(default)s)")
    parser.add_argument(
        "--tolerance", type=float, default=1.0, metavar="MM", help="of surface Dice (default: 1)"
    )
    parser.add_argument(
        "--only-predicted", action="store_true", help="leave out references with no prediction"
    )
    add_patients_argument(parser)


def run(args: Namespace) -> None:
    from nnunet_ext.evaluation.folders import evaluate
    from nnunet_ext.evaluation.tables import METRICS, check_output_path, write_scores

    check_output_path(args.output)
    done = evaluate(
        args.reference,
        args.prediction,
        scheme=args.scheme,
        prediction_scheme=args.prediction_scheme,
        track=args.track,
        hd95_definition=args.hd95,
        nsd_tolerance_mm=args.tolerance,
        only_predicted=args.only_predicted,
        patients=args.patients,
    )
    write_scores(done, args.output)
    for side, names in (("reference", done.without_reference), ("prediction", done.without_prediction)):
        if names:
            print(f"Not scored, for lack of a {side}: {', '.join(names)}")
    regions = list(done.cases[0].regions)
    heading = f"Mean of {len(done.cases)} cases" if len(done.cases) > 1 else "One case"
    print(f"{heading:<24}" + "".join(f"{name:>9}" for name in (*regions, "mean")))
    for metric, title in METRICS.items():
        means = [fmean(getattr(case.regions[region], metric) for case in done.cases) for region in regions]
        print(
            f"{title:<24}" + "".join(f"{m:9.{2 if 'hd95' in metric else 4}f}" for m in (*means, fmean(means)))
        )
    print(f"HD95 definition: {args.hd95}. Track: {done.definitions.track}. Wrote {args.output}")
