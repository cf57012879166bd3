"""Runs jobs on this machine: one on each GPU, or one at a time on the CPU, so that none slows another."""

import os
import subprocess
import time
from collections.abc import Sequence

from nnunet_ext.benchmark.jobs import Device, Job
from nnunet_ext.parallel import usable_cores

Slot = dict[str, str]  # the environment variables that confine a job to its share of the machine
MAX_DATA_WORKERS = 12  # nnU-Net's default
_POLL_SECONDS = 0.1


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def slots_of(device: Device) -> list[Slot]:
    if device == "cpu":
        return [{}]
    count = count_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:count] if visible else map(str, range(count))
    # A fixed share of the cores, or the job that happened to run alone would get more steps a minute.
    workers = os.environ.get("nnUNet_n_proc_DA", min(MAX_DATA_WORKERS, max(1, usable_cores() // count)))  # noqa: SIM112
    return [{"CUDA_VISIBLE_DEVICES": name, "nnUNet_n_proc_DA": str(workers)} for name in names]


def run_locally(jobs: Sequence[Job], slots: Sequence[Slot]) -> None:
    waiting, free = list(jobs), list(slots)
    running: dict[subprocess.Popen, tuple[Job, Slot]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.pop(0), free.pop(0)
                print(f"[{len(jobs) - len(waiting)}/{len(jobs)}] {job.title}", flush=True)
                job.save()
                with job.log.open("a") as log:
                    process = subprocess.Popen(job.command, env=os.environ | slot, stdout=log, stderr=log)
                running[process] = job, slot
            time.sleep(_POLL_SECONDS)
            for process in [process for process in running if process.poll() is not None]:
                job, slot = running.pop(process)
                free.append(slot)
                if status := process.returncode:
                    with job.log.open("a") as log:  # one that is killed for memory leaves no other trace
                        print(
                            f"Ended by signal {-status}." if status < 0 else f"Exit status {status}.",
                            file=log,
                        )
                    print(f"Failed: {job.title}. See {job.log}", flush=True)
    finally:
        for process in running:
            process.terminate()  # a trainer saves first
        for process in running:
            process.wait()
