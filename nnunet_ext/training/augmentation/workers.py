"""Forked processes that each write their batches into a reused shared buffer.

nnU-Net's queue maps new shared memory for each batch, and one thread copies all of them. At 80 MB a batch,
the page faults of that take longer than a step.
"""

import gc
import mmap
import multiprocessing
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Self

import numpy as np
import torch

from nnunet_ext import hardware
from nnunet_ext.files import Json
from nnunet_ext.plugin.signals import block_stop_signals
from nnunet_ext.training.augmentation.crops import CropLoader
from nnunet_ext.training.augmentation.loader import VOLUME_KEYS


class CropWorkers:
    """Yields the batches of `loader` in order. Each depends only on `entropy` and its number."""

    def __init__(
        self, loader: CropLoader, worker_count: int, entropy: Sequence[int], *, pin_memory: bool
    ) -> None:
        self._seeds = (np.random.SeedSequence([*entropy, number]).generate_state(2) for number in count())
        self._workers = [_Worker(loader, pin_memory) for _ in range(worker_count)]
        self._threads = ThreadPoolExecutor(worker_count)
        self._pending = deque(map(self._request_batch, self._workers))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        worker, future = self._pending.popleft()
        batch = future.result()
        self._pending.append(self._request_batch(worker))
        return batch

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()
        self._threads.shutdown()

    def _request_batch(self, worker: "_Worker") -> tuple["_Worker", Future[Json]]:
        return worker, self._threads.submit(worker.fetch_batch, next(self._seeds))


class _Worker:
    def __init__(self, loader: CropLoader, pin_memory: bool) -> None:
        self.loader, self.pin_memory = loader, pin_memory
        self.device_index = torch.cuda.current_device() if pin_memory else None
        channels = loader._data.load_case(loader.indices[0])[0].shape[0]
        # An upper bound. Only the pages that are written take memory.
        self.buffer = mmap.mmap(-1, loader.batch_size * int(np.prod(loader.patch_size)) * (channels + 1) * 4)
        context = multiprocessing.get_context("fork")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=self._serve, args=[child_connection], daemon=True)
        with child_connection, block_stop_signals():  # the trainer needs batches until it has saved
            self.process.start()
        Finalize(self, self.process.kill, exitpriority=0)  # at exit, Python would send SIGTERM and wait

    def fetch_batch(self, seed: np.ndarray) -> Json:
        try:
            self.connection.send(seed)
            batch = self.connection.recv()
        except (EOFError, ConnectionError) as error:
            raise RuntimeError("A data worker was killed, most likely for lack of memory.") from error
        if isinstance(batch, str):
            raise RuntimeError(f"A data worker failed:\n{batch}")
        for key in filter(batch.__contains__, VOLUME_KEYS):
            batch[key] = [self._copy_from_buffer(*location) for location in batch[key]]
        return batch

    def _copy_from_buffer(self, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> torch.Tensor:
        view = torch.from_numpy(np.ndarray(shape, dtype, self.buffer, offset))
        with torch.cuda.device(self.device_index if self.pin_memory else -1):
            return view.pin_memory() if self.pin_memory else view.clone()

    def _serve(self, connection: Connection) -> None:
        """Ends when the trainer's end of the connection closes, so also if the trainer is killed."""
        self.connection.close()
        gc.freeze()  # collecting an inherited CUDA tensor would call CUDA after the fork
        hardware.keep_freed_memory()
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            while True:
                np.random.seed(connection.recv())
                try:
                    reply: Json | str = self._write_to_buffer(next(self.loader))
                except Exception:
                    reply = traceback.format_exc()
                connection.send(reply)

    def _write_to_buffer(self, batch: Json) -> Json:
        """Replaces each volume by its shape, dtype and offset."""
        offset = 0
        for key in filter(batch.__contains__, VOLUME_KEYS):
            for index, array in enumerate(batch[key]):
                np.ndarray(array.shape, array.dtype, self.buffer, offset)[...] = array
                batch[key][index] = array.shape, array.dtype, offset
                offset += array.size * 4  # keeps the next array aligned
        return batch
