"""nnU-Net's data workers, made to outlast a stop signal and to say what fails."""

import errno
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any
from unittest import mock

from batchgenerators.dataloading import nondet_multi_threaded_augmenter as augmenter

from nnunet_ext.errors import UserError
from nnunet_ext.files import Json
from nnunet_ext.plugin import signals


class Workers(augmenter.NonDetMultiThreadedAugmenter):
    def __init__(self, data_loader: Any, transform: None, **options: Any) -> None:
        super().__init__(data_loader, _SharedMemoryBatch, **options)

    def _start(self) -> None:
        try:
            with _fork_with_blocked_signals() if sys.platform == "linux" else nullcontext():
                super()._start()
        except OSError as error:  # the queue's locks lie in shared memory too
            if error.errno != errno.ENOSPC:
                raise
            raise _too_little_memory(error) from error
        for process in self._processes:
            Finalize(self, process.kill, exitpriority=0)  # at exit, Python would send SIGTERM and wait

    def __next__(self) -> Json:
        batch = super().__next__()
        if "error" in batch:
            raise batch["error"]
        return batch


class _SharedMemoryBatch:
    """Pickles `batch`, or an error if shared memory allocation fails, which the queue would drop."""

    def __init__(self, **batch: Any) -> None:
        self.batch = batch

    def __reduce__(self) -> tuple:
        try:
            packed = ForkingPickler.dumps(self.batch)  # moves the tensors to shared memory
        except RuntimeError as error:
            packed = ForkingPickler.dumps({"error": _too_little_memory(error)})
        return pickle.loads, (bytes(packed),)


@contextmanager
def _fork_with_blocked_signals() -> Iterator[None]:
    """Slurm signals all processes of a job, and the trainer needs its workers until it has saved.

    A signal would kill Python's default fork server, and its children would then be reported as dead.
    """
    context = multiprocessing.get_context("fork")
    factories = {name: getattr(context, name) for name in ("Process", "Queue", "Event")}
    with mock.patch.multiple(augmenter, **factories), signals.block_stop_signals():
        yield


def _too_little_memory(error: Exception) -> UserError:
    return UserError(
        f"too little shared memory for the data workers ({error}). Enlarge /dev/shm (Docker: --shm-size=8g), "
        "or set nnUNet_n_proc_DA=0 to train without workers."
    )
