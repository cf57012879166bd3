"""Adapts nnU-Net's data-parallel training for our trainers: CPU ranks on gloo, and local batch norm."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer import nnUNetTrainer as stock
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nnunet_ext.errors import UserError
from nnunet_ext.parallel import usable_cores
from nnunet_ext.plugin import versions


@contextmanager
def join_torchrun(device: torch.device) -> Iterator[None]:
    """Around nnU-Net's `run_training`. On CUDA, nnU-Net 2.9 joins the process group itself."""
    if device.type != "cpu":
        versions.check_torchrun_support()
        yield
        return
    torch.set_num_threads(max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    dist.init_process_group("gloo")
    try:
        with versions.hide_torchrun():
            yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def construct_rank(trainer: Any, device: torch.device) -> Iterator[None]:
    """Around `nnUNetTrainer.__init__`, which moves every rank to CUDA. Sets `global_rank`, as 2.9 does."""
    rank, is_cpu_rank = get_rank(), dist.is_initialized() and device.type == "cpu"
    with ExitStack() as patches:
        if is_cpu_rank:
            patches.enter_context(mock.patch.object(dist, "is_initialized", lambda: False))
            if rank:
                patches.enter_context(mock.patch.object(trainer, "print_to_log_file"))
        yield
    if is_cpu_rank:
        vars(trainer).update(versions.get_rank_attributes(), is_ddp=True)
    trainer.global_rank = rank


@contextmanager
def configure_wrapping(device: torch.device, *, local_batch_norm: bool) -> Iterator[None]:
    """Around `nnUNetTrainer.initialize`, which converts batch norm and wraps the network for CUDA."""

    def wrap_on_cpu(network: nn.Module, **options: Any) -> DistributedDataParallel:
        return DistributedDataParallel(network, **options | {"device_ids": None, "output_device": None})

    with ExitStack() as patches:
        if device.type == "cpu":
            patches.enter_context(mock.patch.object(stock, "DDP", wrap_on_cpu))
        if device.type == "cpu" or local_batch_norm:
            patches.enter_context(mock.patch.object(nn.SyncBatchNorm, "convert_sync_batchnorm", lambda n: n))
        yield


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def run_on_first_rank[Result](function: Callable[[], Result]) -> Result:
    """Every rank returns its result or raises its UserError, so that none waits for a rank that has ended."""
    if not dist.is_initialized():
        return function()
    dist.barrier()  # `function` may move a checkpoint that another rank is still reading
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [function()]
        except UserError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]
