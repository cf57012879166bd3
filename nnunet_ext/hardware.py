"""Choices made for the machine. None of them is part of a model's identity."""

import ctypes
import platform

import torch

from nnunet_ext.errors import UserError
from nnunet_ext.parallel import usable_cores
from nnunet_ext.settings.common import Precision

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4  # from glibc's malloc.h
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def prepare_cpu() -> None:
    """Sets up this process for running a network on the CPU."""
    # nnU-Net starts a thread for each core of the machine, even if a cluster gave the job only a few.
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc hands large blocks back, and faulting their pages in again can cost more than the arithmetic."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
        _GLIBC.mallopt(_M_MXFAST, 0)  # the scraps of aligned blocks would keep freed neighbours from joining


def release_free_memory() -> None:
    """For when tensors change their sizes, so that the kept gaps would no longer fit."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def choose_device(name: str | torch.device | None) -> torch.device:
    """Without a name, CUDA if there is one, else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UserError(f"there is no device {name!r}. Give cpu, cuda, cuda:N or mps.") from error
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}
    if (device.index or 0) >= counts.get(device.type, 0):
        raise UserError(f"torch finds no device {device}. Give cpu, or see `nnunet-ext doctor`.")
    return device


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """For "auto": the narrowest type that the device computes in natively. Emulated bf16 is slow."""
    if precision == "fp16" and device.type != "cuda":
        raise UserError(f"precision=fp16 needs CUDA, and the device is {device}. Set precision=auto.")
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    has_bf16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bf16 else torch.float32


def autocast(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)
