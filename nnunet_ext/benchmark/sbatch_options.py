"""Interprets the sbatch options of `--slurm`, as the manual of sbatch defines them."""

import os
import re
from argparse import ArgumentError, ArgumentParser
from collections.abc import Collection, Sequence

from nnunet_ext.errors import UserError

_SHORT_FORMS = {"--gpus": "-G", "--cpus-per-task": "-c", "--array": "-a"}
# Each takes [type:]count,... With --ntasks, --ntasks-per-gpu alone allocates GPUs.
_GPU_COUNTS = ("--gpus", "--gpus-per-node", "--gpus-per-socket", "--gpus-per-task", "--ntasks-per-gpu")
_RESOURCE_LISTS = ("--gres", "--tres-per-task")  # [gres/]name[:type][(:|=)count],...
# sbatch rejects or ignores these in a job without a GPU.
_GPU_DEPENDENT = (
    "--cpus-per-gpu",
    "--mem-per-gpu",
    "--gpu-bind",
    "--gpu-freq",
    "--gres-flags",
    "--tres-bind",
)
_GPU_OPTIONS = (*_GPU_COUNTS, *_RESOURCE_LISTS, *_GPU_DEPENDENT)
_GPU_RESOURCE = re.compile(r"(?:gres[/:])?(?:gpu|shard|mps)(?:[:=]|$)")
_ZERO_COUNT = re.compile(r"(?:^|[:=])0+$")


def asks_for_gpu(options: Sequence[str]) -> bool:
    values = _parse_options(options, _GPU_OPTIONS)[0]

    def list_items(names: Sequence[str]) -> list[str]:
        lists = (values.get(name, os.environ.get(_get_variable(name), "")) for name in names)
        return [item for text in lists for item in text.split(",") if item]

    requests = [*list_items(_GPU_COUNTS), *filter(_GPU_RESOURCE.match, list_items(_RESOURCE_LISTS))]
    return any(not _ZERO_COUNT.search(request) for request in requests)


def asks_for_cpus(options: Sequence[str]) -> bool:
    values = _parse_options(options, ("--cpus-per-task", "--cpus-per-gpu", "--tres-per-task"))[0]
    resources = values.pop("--tres-per-task", "").split(",")
    return bool(values) or any(resource.startswith("cpu") for resource in resources)


def remove_gpu_options(options: Sequence[str]) -> list[str]:
    return _parse_options(options, _GPU_OPTIONS)[1]


def get_environment_without_gpus() -> dict[str, str]:
    variables = set(map(_get_variable, _GPU_OPTIONS))
    return {name: value for name, value in os.environ.items() if name not in variables}


def check_options(options: Sequence[str]) -> None:
    if _parse_options(options, ("--array",))[0]:
        raise UserError(
            "--slurm cannot take --array, which the benchmark sets. Throttle it with --max-jobs N."
        )


def _get_variable(option: str) -> str:
    """The environment variable that sbatch reads if `option` is not given."""
    return "SBATCH_" + option.removeprefix("--").replace("-", "_").upper()


def _parse_options(options: Sequence[str], names: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the last value of each given option in `names`, and all other words in order."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in names:
        parser.add_argument(name, *filter(None, [_SHORT_FORMS.get(name)]), dest=name)
    try:
        values, other_words = parser.parse_known_args(options)
    except ArgumentError as error:
        raise UserError(f"--slurm: {error}.") from error
    return {name: value for name, value in vars(values).items() if value is not None}, other_words
