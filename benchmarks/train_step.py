"""Times the paper-sized networks' forward and backward pass beside their peers, each in its own process."""

import argparse
import multiprocessing
import os
import resource
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nnunet_ext import hardware
from nnunet_ext.kernels.cuda.selection import forget_selections
from nnunet_ext.networks.base import Size
from nnunet_ext.training.memory import FRAMEWORK_BYTES, Cost

import train_command
from contenders import DIFFUSION, HYBRID_SWIN, NNUNET, PLAIN_DIFFUSION, SWINUNETR, Contender
from measure import gigaflops, isolated, machine, product_rate, seconds

PATCHES = [(64, 64, 64), (96, 96, 96), (64, 96, 128)]
SLICE = (192, 160)  # nnU-Net's 2d patch for BraTS at 1 mm
OPTIMISER_BYTES = 12  # for each parameter: the part of a planner's estimate that these steps do not have


class Timing(NamedTuple):
    seconds: float
    gigabytes: float  # on a GPU, of tensors; on a CPU, the growth of the process
    reserved: float  # on a GPU, with the allocator's gaps; on a CPU, the whole process


def races(
    patches: Sequence[tuple[Size, int]], slices: tuple[Size, int], *, compiled: bool
) -> list[list[Contender]]:
    """Ours comes first in each, with its default settings."""
    swin = [
        [
            Contender(HYBRID_SWIN, *size, compiled),
            Contender(SWINUNETR, *size),
            Contender(SWINUNETR, *size, channels_last=True),
            *[Contender(SWINUNETR, *size, compiled, channels_last=True)] * compiled,
            Contender(NNUNET, *size),
        ]
        for size in patches
    ]
    return [*swin, [Contender(DIFFUSION, *slices, compiled), Contender(PLAIN_DIFFUSION, *slices)]]


def _peak_resident() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _time(
    contender: Contender, device: torch.device, repeats: int, ready: Any = None, turn: Any = None
) -> Timing:
    hardware.prepare_cpu()
    before, build = _peak_resident(), cache(lambda: contender.step(device))
    if turn:
        try:
            if contender.compiled:
                # cuDNN files its choices under `deterministic`, so it will make them anew once idle.
                with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                    seconds(build())
                torch.cuda.empty_cache()
        finally:
            ready.release()
        turn.acquire()
        forget_selections()  # they were timed while the other processes used the GPU
    try:
        torch.backends.cudnn.benchmark, step = True, build()
        seconds(step)
        if device.type == "cpu":
            return Timing(
                min(seconds(step) for _ in range(repeats)), _peak_resident() - before, _peak_resident()
            )
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        best = min(seconds(step) for _ in range(repeats))
        print(f"{contender}, {contender.patch}: {best:.4f} s", flush=True)  # in case the run is cut short
        return Timing(best, torch.cuda.max_memory_allocated() / 1e9, torch.cuda.max_memory_reserved() / 1e9)
    finally:
        if turn:
            torch.cuda.empty_cache()
            turn.release()


def time_all(contenders: Sequence[Contender], device: torch.device, repeats: int) -> dict[Contender, Timing]:
    """On a GPU all compile at once, and then take turns."""
    if device.type == "cpu":
        return {each: isolated(_time, each, device, repeats)[0] for each in contenders}
    context = multiprocessing.get_context("spawn")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(len(contenders), context, max_tasks_per_child=1) as pool,
    ):
        ready, turn = manager.Semaphore(0), manager.Semaphore(0)
        timings = {each: pool.submit(_time, each, device, repeats, ready, turn) for each in contenders}
        try:
            for _ in contenders:
                ready.acquire()
        finally:
            turn.release()
        return {each: timing.result() for each, timing in timings.items()}


def _on_paper(contender: Contender, device: torch.device) -> tuple[float, float]:
    """The GFLOP of a step's convolutions and linear layers, and the GB that a planner expects it to take."""
    with torch.device("meta"):
        network = contender.network()
        work = 3 * gigaflops(lambda: network.training_pass(torch.zeros(contender.batch, 4, *contender.patch)))
    cost = Cost.of(network, hardware.compute_dtype("auto", device))
    fixed = cost.fixed - FRAMEWORK_BYTES - OPTIMISER_BYTES * sum(p.numel() for p in network.parameters())
    return work, (fixed + cost.per_voxel * contender.batch * torch.Size(contender.patch).numel()) / 1e9


def report(
    race: Sequence[Contender], timings: dict[Contender, Timing], device: torch.device, rate: float
) -> None:
    first, ours = race[0], timings[race[0]]
    print(f"\n{'x'.join(map(str, first.patch))}, batch {first.batch}")
    for each in race:
        taken, gigabytes, reserved = timings[each]
        ratios = (
            f"{taken / ours.seconds:6.2f}x our time; we take {ours.gigabytes / gigabytes:.2f} of its memory"
        )
        print(f"  {each!s:<36}{taken:8.4f} s {gigabytes:6.2f} GB ({reserved:5.2f})", ratios * (each != first))
    work, expected = _on_paper(first, device)
    share = f"Ours runs at {work / ours.seconds / rate:.0%} of the product rate. " * (
        first.name == HYBRID_SWIN
    )
    print(f"  {share}A planner expects {expected:.2f} GB.", flush=True)


def run(all_races: list[list[Contender]], device: torch.device, repeats: int) -> None:
    timings = time_all([each for race in all_races for each in race], device, repeats)
    rate, _ = isolated(product_rate, device)
    print(f"{machine(device)}. A large matrix product runs at {rate:,.0f} GFLOP/s.")
    for race in all_races:
        report(race, timings, device, rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--patch", type=int, nargs=3, action="append", help="multiples of 32; may be repeated"
    )
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--slices", type=int, default=12, help="the diffusion batch; 12 is the paper's")
    parser.add_argument("--repeats", type=int, default=2, help="after the first step; the fastest counts")
    parser.add_argument("--compile", action="store_true", help="on the CPU too")
    parser.add_argument("--cases", type=Path, help="BraTS cases, to time nnUNetv2_train on as well")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    patches = [(tuple(patch), args.batch) for patch in args.patch or PATCHES]
    compiled = args.compile or args.device.type == "cuda"
    run(races(patches, (SLICE, args.slices), compiled=compiled), args.device, args.repeats)
    if args.cases:
        train_command.run(args.cases, args.slices, args.device)


if __name__ == "__main__":
    main()
