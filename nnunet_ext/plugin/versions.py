"""All differences between nnU-Net 2.8 and 2.9. Importing this module loads neither torch nor nnU-Net."""

import os
import pydoc
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.version import Version

from nnunet_ext.errors import UserError
from nnunet_ext.files import Json

NNUNET_VERSION = metadata.version("nnunetv2")
IS_2_9 = Version(NNUNET_VERSION).release >= (2, 9)

CHECKPOINT_SUFFIX = ".safetensors" if IS_2_9 else ".pth"
# The installed version's suffix comes first, since nnU-Net prefers it where both files exist.
CHECKPOINT_SUFFIXES = tuple(dict.fromkeys([CHECKPOINT_SUFFIX, ".pth", ".safetensors"]))
# Of a preprocessed case. 2.9 also reads the data that 2.8 preprocessed.
_PROPERTIES_SUFFIXES = ("_properties.json", ".pkl") if IS_2_9 else (".pkl",)

_STREAMING = "inference.predict_streaming:nnUNetPredictorStreaming."
_STREAMING_SEAMS = {
    _STREAMING + "_predict_and_export_streaming": "data properties probability_writer",
    _STREAMING + "_prepare_standalone_inference": "",
    _STREAMING + "_ensure_weights": "",
    _STREAMING + "_revert_geometry": "",
    _STREAMING + "warm_up": "",
}
VERSION_SEAMS = (
    _STREAMING_SEAMS
    | {
        "training.nnUNetTrainer.nnUNetTrainer:nnUNetTrainer._install_exit_signal_handler": "",
        "run.run_training:launched_by_external_launcher": "",
        "utilities.ddp:get_ddp_topology": "",
        "utilities.ddp:AllReduceGrad": "",
        "utilities.checkpoints:load_checkpoint_file": "filename",
        "utilities.get_network_from_plans:locate_module_class": "name",
    }
    if IS_2_9
    else {"utilities.ddp_allgather:AllGatherGrad": ""}
)


def find_case_properties(directory: Path, case_name: str) -> Path | None:
    """The properties file of a preprocessed case, if the installed nnU-Net can read one."""
    candidates = (directory / f"{case_name}{suffix}" for suffix in _PROPERTIES_SUFFIXES)
    return next(filter(Path.exists, candidates), None)


def write_checkpoint(save: Callable[[Any], None], path: Path) -> None:
    """Calls nnU-Net's `save_checkpoint`, which is `save`, so that a failed write raises its OSError."""
    if IS_2_9:
        save(str(path))
    else:
        with path.open("wb") as file:  # given a name, torch.save drops the errno
            save(file)


def read_safetensors_checkpoint(path: Path) -> Json:
    if not IS_2_9:
        raise UserError(
            f"{path} was written by nnU-Net 2.9 or later, and {NNUNET_VERSION} is installed. "
            'Run: pip install "nnunetv2>=2.9.2"'
        )
    from nnunetv2.utilities.checkpoints import load_checkpoint_file
    from safetensors import SafetensorError

    try:
        return load_checkpoint_file(str(path))
    except SafetensorError as error:
        raise ValueError(error) from error


def locate_layer_class(name: str) -> type | None:
    """The class that plans name, or None. Raises ValueError if importing or calling it is unsafe."""
    if IS_2_9:
        from nnunetv2.utilities.get_network_from_plans import locate_module_class

        return locate_module_class(name)
    from torch import nn

    package, variable = name.partition(".")[0], "nnUNet_trusted_packages"
    trusted = {"dynamic_network_architectures", *map(str.strip, os.environ.get(variable, "").split(","))}
    if "._" in f".{name}" or not (package in sys.modules or package in trusted):
        raise ValueError(f"Importing it could run code. If you trust {package}, set {variable}={package}.")
    found = pydoc.locate(name)
    if found is None or (isinstance(found, type) and issubclass(found, nn.Module)):
        return found
    raise ValueError("It is not a subclass of torch.nn.Module.")


def sample_bounding_box(
    loader: Any, identifier: str, case: tuple, force_foreground: bool
) -> tuple[list, list]:
    """The lower and upper corner that nnU-Net's data loader draws for a result of `load_case`."""
    shape = case[0].shape[1:]
    if IS_2_9:
        return loader.get_bbox(identifier, shape, force_foreground)
    return loader.get_bbox(shape, force_foreground, case[3]["class_locations"])


def check_torchrun_support() -> None:
    """nnU-Net 2.8 would train the fold once in each process, and takes the global rank for a GPU index."""
    if not IS_2_9 and int(os.environ["WORLD_SIZE"]) > 1:
        raise UserError(
            f"torchrun on GPUs needs nnU-Net 2.9, and {NNUNET_VERSION} is installed. "
            'Run pip install "nnunetv2>=2.9.2", or use -num_gpus on one node.'
        )


def hide_torchrun() -> AbstractContextManager:
    """Makes nnU-Net 2.9 skip its own setup of the ranks, which asserts CUDA."""
    from unittest import mock

    target = "nnunetv2.run.run_training.launched_by_external_launcher"
    return mock.patch(target, lambda: False) if IS_2_9 else nullcontext()


def get_rank_attributes() -> Json:
    """Those that `nnUNetTrainer` has under DDP. In 2.8, `local_rank` is the global rank."""
    if IS_2_9:
        from nnunetv2.utilities.ddp import get_ddp_topology

        return get_ddp_topology()._asdict()
    import torch.distributed as dist

    return {"local_rank": dist.get_rank()}


def sum_over_ranks(tensor: Any) -> Any:
    """Differentiable. The backward pass sums too, which cancels DDP's averaging of the gradients."""
    if IS_2_9:
        from nnunetv2.utilities.ddp import AllReduceGrad

        return AllReduceGrad.apply(tensor)
    from nnunetv2.utilities.ddp_allgather import AllGatherGrad

    return AllGatherGrad.apply(tensor).sum(0)
