"""Predicts many cases into a folder, reading and writing while the network runs."""

import errno
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

import torch

from nnunet_ext.brats.archives import as_packed
from nnunet_ext.brats.cases import Case, open_cases
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, digest_of
from nnunet_ext.inference.folder import OutputFolder
from nnunet_ext.inference.predictor import PathName, Predictor, Prepared, Worker, as_paths
from nnunet_ext.inference.segmentation import Segmentation
from nnunet_ext.inference.sweep import configure_cudnn
from nnunet_ext.parallel import usable_cores

MAX_AHEAD = 4  # cases in each of reading and writing, which is what a GPU needs to be kept busy
_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)  # every later case would fail too

# The prepared case, the last stage of its prediction, the device, and the seconds so far.
type _Inference = tuple[Prepared, Callable[[], Segmentation], torch.device, float]


@dataclass
class Outcome:
    predicted: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # from an earlier run
    failed: dict[str, str] = field(default_factory=dict)  # with the cause
    set_aside: Path | None = None  # where results of other models, settings or scans now are
    edition_directories: list[Path] = field(default_factory=list)  # copies with an edition's label values


def predict_cases(
    predictor: Predictor,
    sources: PathName | Sequence[PathName] | Case,
    output: PathName,
    *,
    only: Sequence[str] | None = None,
    probabilities: bool = False,
    report: Callable[[str], object] = lambda line: None,
) -> Outcome:
    """As `nnunet-ext predict`. A bad case raises nothing: it is listed in the outcome."""
    folder = OutputFolder(Path(output), predictor, probabilities=probabilities)
    with _open(sources, predictor.channels) as (found, strays):
        for path in strays:
            if not path.resolve().is_relative_to(folder.path.resolve()):
                report(f"Left out {as_packed(path)}: by its name it is no case's sequence.")
        cases = _chosen(found, only)
        for message in predictor.list_warnings():
            report(message)
        with folder.opened():
            outcome = _Run(predictor, folder, len(cases), report).over(cases)
    for edited, replacement in folder.summaries.redirected.items():
        report(f"{edited} was edited, so it is unchanged. The current version is {replacement}.")
    outcome.edition_directories = folder.edition_directories
    outcome.set_aside = folder.earlier if folder.earlier.exists() else None
    return outcome


def _open(
    sources: PathName | Sequence[PathName] | Case, channels: list[str] | None
) -> AbstractContextManager[tuple[list[Case], list[Path]]]:
    if isinstance(sources, Case):
        return nullcontext(([sources], []))
    return open_cases(as_paths(sources), channels)


def _chosen(found: list[Case], only: Sequence[str] | None) -> list[Case]:
    cases = {case.name: case for case in found if case.scans or case.fault}
    if not cases:
        raise UserError("the sources hold masks, but no scans.")
    if unknown := [name for name in only or () if name not in cases]:
        raise UserError(f"there is no case {', '.join(unknown)} among the {len(cases)} that were found.")
    return [cases[name] for name in dict.fromkeys(only or cases)]


class _Run:
    def __init__(
        self, predictor: Predictor, folder: OutputFolder, total: int, report: Callable[[str], object]
    ) -> None:
        self.predictor, self.folder, self.total, self.report = predictor, folder, total, report
        self.outcome = Outcome(failed=folder.failed)
        per_device = 1 if predictor.device.type == "cpu" else MAX_AHEAD
        self.ahead = max(len(predictor.devices), min(per_device * len(predictor.devices), usable_cores()))

    def over(self, cases: Sequence[Case]) -> Outcome:
        with ExitStack() as stack:
            readers, writers = (stack.enter_context(ThreadPoolExecutor(self.ahead)) for _ in range(2))
            # Stale masks all go before the first new one comes, whenever this run may end.
            known = zip(cases, readers.map(self._inputs, cases), strict=True)
            todo = [(case, inputs) for case, inputs in known if self._needs_prediction(case, inputs)]
            if self.outcome.kept:
                self.report(f"Keeping {len(self.outcome.kept)} finished cases.")
            if edited := self.folder.edited_cases:
                self.report(f"Of those, the edited files of {', '.join(edited)} are unchanged.")
            infer = stack.enter_context(self._open_devices(len(todo)))
            upcoming = ((case, inputs, readers.submit(self._read, case)) for case, inputs in todo)
            reading, writing = deque(islice(upcoming, self.ahead)), deque[tuple[Case, Future]]()
            while reading:
                case, inputs, read = reading.popleft()
                reading.extend(islice(upcoming, 1))
                with self._noting_failure(case):
                    writing.append((case, writers.submit(self._write, case, inputs, infer(read))))
                while writing and (not reading or len(writing) > self.ahead or writing[0][1].done()):
                    self._collect(*writing.popleft())
        return self.outcome

    @contextmanager
    def _open_devices(self, case_count: int) -> Iterator[Callable[[Future], Callable[[], _Inference]]]:
        """Yields a function that starts inference on a case being read, and returns its result's getter."""
        workers, idle_workers = self.predictor.start_workers(case_count), SimpleQueue[Worker]()
        for worker in workers:
            idle_workers.put(worker)

        def run_inference(read: Future) -> _Inference:
            prepared, seconds = read.result()
            worker, start = idle_workers.get(), time.perf_counter()
            try:
                finish = self.predictor.infer(prepared, worker)
            finally:
                idle_workers.put(worker)
            return prepared, finish, worker.device, seconds + time.perf_counter() - start

        def run_on_calling_thread(read: Future) -> Callable[[], _Inference]:
            """There Ctrl-C reaches the network."""
            inference = run_inference(read)
            return lambda: inference

        if len(workers) == 1:
            yield run_on_calling_thread
            return
        # cuDNN's flags are global, so a thread that ends must restore what the others still need.
        with configure_cudnn(torch.float32), ThreadPoolExecutor(len(workers)) as threads:
            yield lambda read: threads.submit(run_inference, read).result

    def _inputs(self, case: Case) -> Json | None:
        with suppress(UserError, OSError):  # reading the case will name the cause
            files = {role: case.file(role) for role in self.predictor.roles}
            digests = {path: digest_of(path) for path in set(files.values())}
            return {
                role: " ".join([digests[path], *case.stacks.get(path, ())]) for role, path in files.items()
            }
        return None

    def _needs_prediction(self, case: Case, inputs: Json | None) -> bool:
        with self._noting_failure(case):
            if not self.folder.keeps(case.name, inputs):
                return True
            self.outcome.kept.append(case.name)
        return False

    def _read(self, case: Case) -> tuple[Prepared, float]:
        start = time.perf_counter()
        return self.predictor.prepare(case), time.perf_counter() - start

    def _write(
        self, case: Case, inputs: Json | None, get_inference: Callable[[], _Inference]
    ) -> dict[str, float]:
        prepared, finish, device, seconds = get_inference()
        start = time.perf_counter()
        segmentation = finish()
        seconds += time.perf_counter() - start
        notes: Json = {"inputs": inputs, "device": str(device), "seconds": round(seconds, 3)}
        notes["rim_voxels"] = prepared.rim_voxel_count
        self.folder.write(case.name, segmentation, prepared.scans, notes)
        return segmentation.volumes_ml

    def _collect(self, case: Case, written: Future) -> None:
        with self._noting_failure(case):
            volumes = ", ".join(f"{region} {ml:.1f} ml" for region, ml in written.result().items())
            self.outcome.predicted.append(case.name)
            self._tell(case, volumes)

    @contextmanager
    def _noting_failure(self, case: Case) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever one case does to nnU-Net or torch, the others go on
            if any(getattr(each, "errno", None) in _FATAL_ERRNOS for each in (error, error.__cause__)):
                reason = getattr(error, "strerror", None) or getattr(error.__cause__, "strerror", None)
                raise UserError(
                    f"cannot write {case} to {self.folder.path} ({reason}), so the run stopped. Once that "
                    "disk has space, the same command resumes."
                ) from error
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
                cause = "there is not enough memory for it. Raise the memory limit, or crop the scans."
            self.outcome.failed[case.name] = as_packed(cause).partition("\n")[0]
            self._tell(case, "failed")

    def _tell(self, case: Case, text: str) -> None:
        done = len(self.outcome.predicted) + len(self.outcome.kept) + len(self.outcome.failed)
        self.report(f"[{done}/{self.total}] {case}: {text}")
