"""Turn a BraTS download into an nnU-Net dataset."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from nnunet_ext.brats.schemes import MASK_SCHEMES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        type=Path,
        metavar="SOURCE",
        help="a folder of cases, at any depth, or a zip or tar archive",
    )
    parser.add_argument("-d", dest="number", type=int, required=True, help="the new dataset's number")
    parser.add_argument("--name", default="BraTS", help="the new dataset's name (default: %(default)s)")
    parser.add_argument(
        "--scheme", choices=MASK_SCHEMES, help="what the masks' values mean (default: inferred)"
    )
    parser.add_argument("--label-based", action="store_true", help="exclusive classes, not WT, TC and ET")
    parser.add_argument("--skip-bad", action="store_true", help="import the good cases and list the rest")
    parser.add_argument(
        "--no-content-check", action="store_true", help="accept scans that you have checked by eye"
    )
    add_patients_argument(parser)


def add_patients_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--patients",
        type=Path,
        metavar="patients.csv",
        help="a table with the columns case and patient (default: inferred)",
    )


def run(args: Namespace) -> None:
    from nnunet_ext.brats.importing import import_dataset
    from nnunet_ext.brats.patients import describe_patients
    from nnunet_ext.brats.splits import FOLDS

    done = import_dataset(
        args.sources,
        args.number,
        name=args.name,
        scheme=MASK_SCHEMES.get(args.scheme),
        label_based=args.label_based,
        skip_bad=args.skip_bad,
        patient_table=args.patients,
        content_check=not args.no_content_check,
    )
    for path in done.strays:
        print(f"Left out {path}: no case has it as a sequence or as its mask.")
    for path in done.predictions:
        print(f"Left out {path}: it is a model's prediction, not a label.")
    for case, training_case in done.unlabelled_visits.items():
        print(
            f"Left out {case}: it has no mask, and is no test case since {training_case} is of its patient."
        )
    for case, kept in done.duplicates.items():
        print(f"Left out {case}: it has the same scans as {kept}.")
    for line in done.skipped:
        print(f"Left out {line}")
    for case, path in done.odd_masks.items():
        print(f"Took {path} as the mask of {case}.")
    for line in describe_patients(done.patient_ids):
        print(line)
    if done.fold_count < FOLDS:
        folds = ", ".join([*map(str, range(done.fold_count)), "all"])
        print(f"The dataset has {done.fold_count} folds, not {FOLDS}. Train only these: {folds}.")
    if done.held_out:
        print(f"Test cases, so kept in imagesTs and labelsTs: {', '.join(done.held_out)}")
    if done.unlabelled:
        print(f"Without a mask, so put in imagesTs: {', '.join(done.unlabelled)}")
    schemes = ", ".join(f"{count} {scheme}" for scheme, count in done.schemes.items())
    print(f"Imported {len(done.labelled)} training cases ({schemes}) to {done.folder}")
    print(f"Next: nnUNetv2_plan_and_preprocess -d {args.number} --verify_dataset_integrity")
