"""What the benchmarks share: each contender in a process of its own, under one allocator."""

import contextlib
import multiprocessing
import os
import platform
import resource
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from nnunet_ext import hardware, paths
from nnunet_ext.parallel import usable_cores


def isolated[Result](work: Callable[..., Result], *args: Any) -> tuple[Result, float]:
    """The result of `work` in a new process, and that process's peak memory in GB (on a GPU, the GPU's)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *args).result()


def _with_peak[Result](work: Callable[..., Result], *args: Any) -> tuple[Result, float]:
    hardware.prepare_cpu()
    result = work(*args)
    if torch.cuda.is_initialized():
        return result, torch.cuda.max_memory_allocated() / 1e9
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def machine(device: torch.device) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine()
    )
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"{usable_cores()} cores of {cpu}"
    return f"{name}, {hardware.compute_dtype('auto', device)}, torch {torch.__version__}"


def load_model(folder: Path, device: torch.device) -> Any:
    """nnU-Net's predictor with fold 0 of a results folder."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    with contextlib.redirect_stdout(None):
        predictor = nnUNetPredictor(device=device, allow_tqdm=False)
        predictor.initialize_from_trained_model_folder(str(folder), [0])
    return predictor


class Run(NamedTuple):
    seconds: float
    gigabytes: float  # the peak of its largest process, so without what workers add
    output: str


def command(program: str, *arguments: object, environment: Mapping[str, str] | None = None) -> Run:
    """Times a whole process, as a user would."""
    words = [paths.program(program), *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        start, variables = time.perf_counter(), {**os.environ, **(environment or {})}
        process = subprocess.Popen(words, env=variables, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        taken, peak = time.perf_counter() - start, usage.ru_maxrss * 1024
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{program} failed:\n{output[-3000:]}")
    return Run(taken, peak / 1e9, output)


def product_rate(device: torch.device) -> float:
    """GFLOP/s of a large matrix product in our precision, by the better of torch's two libraries."""
    dtype, n = hardware.compute_dtype("auto", device), 2048 if device.type == "cpu" else 8192
    a = torch.randn(n, n, device=device, dtype=dtype)
    image, weight = a.view(1, n, 1, n).movedim(-1, 1), a.view(n, n, 1, 1)  # oneDNN's way to multiply
    products = (lambda: a @ a), (lambda: torch.conv2d(image, weight))
    return 2 * n**3 / min(seconds(product) for product in products for _ in range(8)) / 1e9


def gigaflops(work: Callable[[], object]) -> float:
    """The arithmetic of plain convolutions and products, for work on the meta device."""
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() / 1e9
