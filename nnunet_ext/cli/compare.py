"""Compare score tables, and write a report with tables and figures for a paper."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from nnunet_ext.cli.importing import add_patients_argument
from nnunet_ext.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tables", nargs="+", type=named_path, metavar="NAME=scores.csv")
    parser.add_argument("-o", dest="folder", type=Path, required=True, help="where to write the report")
    parser.add_argument("--runs", action="store_true", help="tables that share a name are runs of one model")
    parser.add_argument("--seed", type=int, default=0, help="of the bootstrap (default: %(default)s)")
    add_patients_argument(parser)


def named_path(text: str) -> tuple[str, Path]:
    """A name such as lr=1e-3 may hold "=" too, so the split is the first that leaves an existing path."""
    splits = [(text[:i], Path(text[i + 1 :]).expanduser()) for i in range(1, len(text)) if text[i] == "="]
    if not splits:
        raise ArgumentTypeError(f"{text!r} is not NAME=scores.csv")
    name, path = next((split for split in splits if split[1].exists()), splits[0])
    return " ".join(name.split()), path


def run(args: Namespace) -> None:
    from nnunet_ext.brats.patients import describe_patients
    from nnunet_ext.evaluation.comparison import compare
    from nnunet_ext.evaluation.report import write_report
    from nnunet_ext.evaluation.report.layout import result_lines

    runs: dict[str, list[Path]] = {}
    for name, path in args.tables:
        if name in runs and not args.runs:
            raise UserError(f"two tables are named {name!r}. If they are runs of one model, add --runs.")
        runs.setdefault(name, []).append(path)
    comparison = compare(runs, seed=args.seed, patients=args.patients)
    page = write_report(comparison, args.folder)
    print(*describe_patients(comparison.patient_ids), *result_lines(comparison), f"Report: {page}", sep="\n")
