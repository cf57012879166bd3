"""Runs one job, in a process of its own: `python -m nnunet_ext.benchmark.worker JOB_FILE`."""

import signal
import sys
from pathlib import Path

from filelock import FileLock

from nnunet_ext.benchmark.jobs import Job, Pace, Prediction, read_job
from nnunet_ext.plugin import messages


def work(job: Job) -> None:
    """Imports only what this kind of job needs, since the rest would count as its memory."""
    with FileLock(job.folder / ".lock"):  # a benchmark that was killed may have left this job running
        if job.result:
            return
        if isinstance(job, Prediction):
            from nnunet_ext.benchmark.prediction import predict

            job.finish(predict(job))
        else:
            from nnunet_ext.benchmark.training import pace, train

            job.finish(pace(job) if isinstance(job, Pace) else train(job))


if __name__ == "__main__":
    messages.install()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the benchmark sends SIGTERM, which saves
    work(read_job(Path(sys.argv[1])))
