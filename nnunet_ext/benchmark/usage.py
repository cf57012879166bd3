"""Notes the hardware, software, peak memory and lost time of each process that works on a job."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from platform import python_version

import torch

from nnunet_ext.benchmark.jobs import Device
from nnunet_ext.files import Json, read_json, write_json
from nnunet_ext.parallel import usable_cores

PACKAGES = ("nnunet-ext", "nnunetv2", "torch", "monai")


def usage_in(path: Path) -> list[Json]:
    return read_json(path)["usage"] if path.exists() else []


@contextmanager
def noting_usage(path: Path, device: Device, **notes: object) -> Iterator[None]:
    """Writes before the block too, since a process that is killed has still had a share in the result."""
    earlier = usage_in(path)
    software = [f"Python {python_version()}", *(f"{name} {version(name)}" for name in PACKAGES)]
    process = {"hardware": _hardware(device), "software": ", ".join(software)}

    started, waited = time.monotonic(), _waited_seconds()

    def write() -> None:
        times = {"seconds": time.monotonic() - started, "waited_seconds": _waited_seconds() - waited}
        write_json(path, notes | {"usage": [*earlier, process | times | {"peak_bytes": _peak_bytes(device)}]})

    write()
    try:
        yield
    finally:
        write()


def _hardware(device: Device) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    threads = min(torch.get_num_threads(), usable_cores())
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {threads} thread{'s' * (threads > 1)}"


def _waited_seconds() -> float:
    """How long this process was ready to run and found no free core. Only Linux tells."""
    path = Path("/proc/self/schedstat")
    return int(path.read_text().split()[1]) / 1e9 if path.exists() else 0


def _peak_bytes(device: Device) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
