"""Work on many cases at once, with a progress bar."""

import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from nnunet_ext import cgroups
from nnunet_ext.errors import UserError
from nnunet_ext.progress import progress

MAX_THREADS = 8  # each holds a case in memory, and more than this only queue for the disk


def usable_cores() -> int:
    """The cores that this process's affinity mask and CPU quota allow."""
    # The CUDA image on which the GPU paths are tested has Python 3.12.
    core_count = len(os.sched_getaffinity(0)) if sys.version_info < (3, 13) else os.process_cpu_count() or 1
    return math.ceil(min(core_count, cgroups.get_cpu_quota()))


def map_cases[Item, Result](
    work: Callable[[Item], Result], cases: Sequence[Item], description: str
) -> tuple[list[Result], list[str]]:
    """Returns the results of the good cases, in order, and a line for each case that raised UserError.

    Threads suffice, since unpacking, NumPy and SciPy release the interpreter lock.
    """

    def attempt(case: Item) -> Result | str:
        try:
            return work(case)
        except UserError as error:
            return f"{case}: {error}"

    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS))
    try:
        outcomes = list(progress(pool.map(attempt, cases), description, len(cases)))
    finally:
        pool.shutdown(cancel_futures=True)
    return [o for o in outcomes if not isinstance(o, str)], [o for o in outcomes if isinstance(o, str)]
