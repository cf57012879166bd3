"""Everything that needs a GPU, in stages, the most valuable first.

Each stage is a process with a timeout. It writes STAGE.json and STAGE.log into --output as it goes, and its
failure stops no other stage. The stages share --cache, which holds the prepared data and compiled kernels.
`--small` runs them at a size that suits a CPU.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from nnunet_ext import paths

TIMEOUT_SECONDS = 540
STAGES = (
    "tests",
    "step",
    "train",
    "predict",
    "diffusion",
    "profile",
    "learning-hybrid-swin",
    "learning-diffusion",
    "learning-nnunet",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=[*STAGES, "learning"],
        default=STAGES,
        metavar="STAGE",
        help=", ".join(STAGES),
    )
    add("--cases", type=Path, help="labelled BraTS cases, resampled to 1 mm if coarser; by default, phantoms")
    add("--output", type=Path, default=Path("gpu-benchmark"), help="(default: %(default)s)")
    add("--cache", type=Path, help="(default: OUTPUT/cache)")
    add("--minutes", type=float, default=1, help="of each training in the learning stages")
    add("--timeout", type=float, default=TIMEOUT_SECONDS, help="seconds for each stage")
    add("--small", action="store_true")
    add("--stage", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.cache = (arguments.cache or arguments.output / "cache").resolve()
    return arguments


def run_stage_process(command: list[str], log_path: Path, timeout: float) -> str:
    """Returns the outcome. No process that the stage started outlives it."""
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def main() -> int:
    arguments = parse_arguments()
    if arguments.stage:
        from gpu_stages import run_stage

        run_stage(arguments)
        return 0
    data_name = "-".join(
        [arguments.cases.name if arguments.cases else "phantoms", *["small"] * arguments.small]
    )
    os.environ |= {variable: str(arguments.cache / data_name / variable) for variable in paths.VARIABLES}
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(arguments.cache / "inductor"), "PYTHONUNBUFFERED": "1"}
    os.environ["TRITON_CACHE_DIR"] = str(arguments.cache / "triton")
    arguments.output.mkdir(parents=True, exist_ok=True)
    outcomes = []
    for stage in (stage for stage in STAGES if stage.startswith(tuple(arguments.only))):
        start, log_path = time.monotonic(), arguments.output / f"{stage}.log"
        log_path.with_suffix(".json").unlink(missing_ok=True)
        command = [sys.executable, __file__, *sys.argv[1:], "--stage", stage]
        outcomes.append(run_stage_process(command, log_path, arguments.timeout))
        print(f"== {stage}: {outcomes[-1]} after {time.monotonic() - start:.0f} s")
        print(log_path.read_text(errors="replace")[-4000:], flush=True)
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
