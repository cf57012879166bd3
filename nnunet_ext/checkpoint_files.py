"""Reads a checkpoint, in either of nnU-Net's file formats, without running any code that it names."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from isal import isal_zlib
from numpy._core import multiarray

from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.plugin import versions
from nnunet_ext.settings.common import check_format
from nnunet_ext.settings.plans import SECTION

CHECKPOINT_FORMAT = 1  # of the run state
# nnU-Net logs NumPy numbers into its checkpoints. NumPy 1 kept their makers in `numpy.core`.
_NUMBERS: list[Any] = [
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]},
    *(
        (getattr(multiarray, name), f"numpy.{core}.multiarray.{name}")
        for name in ("scalar", "_reconstruct")
        for core in ("core", "_core")
    ),
]


def read_checkpoint(path: Path, advice: str) -> Json:
    """`advice` ends the error message for a file that cannot be read."""
    try:
        path.open("rb").close()  # the readers do not all report the errno
        is_safetensors = path.suffix == ".safetensors"
        checkpoint = versions.read_safetensors_checkpoint(path) if is_safetensors else _read_pth(path, advice)
        if not isinstance(checkpoint, dict) or "network_weights" not in checkpoint:
            raise ValueError("it has no network_weights")
        run_state = get_run_state(checkpoint)
        check_format(run_state.get("format", 1), CHECKPOINT_FORMAT, path)
        # The hub's packages keep the run state, but may hold the weights in fp16.
        is_repackaged = any(x.dtype == torch.float16 for x in checkpoint["network_weights"].values())
        if is_safetensors and "checksum" in run_state and not is_repackaged:
            actual = compute_checksum(checkpoint["network_weights"], checkpoint["optimizer_state"])
            if actual != run_state["checksum"]:
                raise ValueError("the checksum is wrong")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. {advice}") from error
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, RuntimeError, ValueError) as error:
        raise UserError(f"{path} is damaged, or is no checkpoint of nnU-Net. {advice}") from error
    return checkpoint


def get_run_state(checkpoint: Json) -> Json:
    """Empty for a stock trainer's checkpoint, and for one that nnU-Net stripped of its optimizer state."""
    return (checkpoint.get("optimizer_state") or {}).get(SECTION, {})


def resolve_mirror_axes(stored_axes: Sequence[int] | None, checkpoint: Json) -> tuple[int, ...]:
    """The checkpoint's own axes, unless `configure --model` has since changed `stored_axes` in the plans.

    `stored_axes` is None for a stock trainer's model.
    """
    axes = checkpoint.get("inference_allowed_mirroring_axes", stored_axes)
    if stored_axes is not None:
        init_args = checkpoint["init_args"]
        section = init_args["plans"]["configurations"][init_args["configuration"]][SECTION]
        axes = axes if list(stored_axes) == list(section["mirror_axes"]) else stored_axes
    return tuple(map(int, axes or ()))


def compute_checksum(network_weights: Json, optimizer_state: Json) -> int:
    """A CRC-32 of the weights and the optimizer's moments. Unlike a zip, a safetensors file has none."""
    # The keys of `trained_weights` name each tensor once; nnU-Net's state dicts repeat them.
    trained_weights = optimizer_state[SECTION]["trained_weights"]
    tensors = [network_weights[name] for name in trained_weights if name in network_weights]
    tensors += trained_weights.values()
    tensors += [value for state in optimizer_state["state"].values() for value in state.values()]
    checksum = 0
    for tensor in filter(torch.is_tensor, tensors):
        checksum = isal_zlib.crc32(tensor.flatten().cpu().view(torch.uint8).numpy().data, checksum)
    return checksum


def _read_pth(path: Path, advice: str) -> object:
    """Tensors stay on disk until they are used."""
    with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
        if archive.testzip():
            raise ValueError("a checksum is wrong")
    with torch.serialization.safe_globals(_NUMBERS):
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise UserError(f"{path} holds {', '.join(unsafe)}. Loading that could run code. {advice}")
        return torch.load(path, "cpu", weights_only=True, mmap=True)
