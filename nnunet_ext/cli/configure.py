"""Change the settings of a configuration, or how a trained model predicts."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

import yaml

from nnunet_ext import paths
from nnunet_ext.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("dataset", nargs="?", help="the dataset's number or name")
    target.add_argument("--model", type=Path, metavar="FOLDER", help="a trained model, in place of a dataset")
    parser.add_argument("-p", dest="plans", default="nnUNetPlans", help="the plans (default: %(default)s)")
    parser.add_argument("--from", dest="source", metavar="CONFIGURATION", help="the configuration to change")
    parser.add_argument("--name", help="write a new configuration of this name (default: change in place)")
    example = "such as minutes=15, mscam=false or patch_size=[64,64,64]; see docs/settings.md"
    parser.add_argument("--set", required=True, help=example, **ASSIGNMENTS)


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    # YAML reads JSON, and also [WT,TC,ET], which is what a shell leaves of ["WT","TC","ET"].
    try:
        return key, yaml.safe_load(f"[{value}]" if "," in value and not value.startswith("[") else value)
    except yaml.YAMLError as error:
        raise ArgumentTypeError(f"cannot read the value of {text!r}") from error


ASSIGNMENTS: dict[str, Any] = {
    "dest": "changes",
    "nargs": "+",
    "action": "extend",
    "type": _assignment,
    "metavar": "KEY=VALUE",
}


def run(args: Namespace) -> None:
    from nnunet_ext.settings.editing import configure_model, configure_plans

    changes = dict(args.changes)
    if args.model:
        if args.source or args.name:
            raise UserError("--from and --name go with a dataset, not with --model.")
        configure_model(args.model, changes)
        where = str(args.model)
    else:
        if not args.source:
            raise UserError("name the configuration to change with --from, such as --from 3d_fullres.")
        plans_file = paths.preprocessed_dataset(args.dataset) / f"{args.plans}.json"
        configure_plans(plans_file, args.source, changes, args.name)
        where = f"{args.name or args.source} in {plans_file}"
    print(f"Set {', '.join(changes)} for {where}")
