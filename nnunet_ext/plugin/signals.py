"""The signals with which a cluster asks a job to save and stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

STOP = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGUSR1")]  # Windows has one


class StopListener:
    """While it is entered, a stop signal is appended to `received` and does not end the process."""

    def __init__(self, callback: Callable[[int], None] = lambda _: None) -> None:
        self.callback = callback
        self.received: list[int] = []
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._record) for number in STOP}
        return self

    def __exit__(self, *_: object) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def reinstall_handlers(self) -> None:
        """Triton's compiler installs native handlers, which `signal.getsignal` does not show."""
        for number in self._previous_handlers:
            signal.signal(number, self._record)

    def _record(self, number: int, _: object) -> None:
        self.received.append(number)
        self.callback(number)


@contextmanager
def block_stop_signals() -> Iterator[None]:
    """Defers the signals in this thread. A process that is forked meanwhile blocks them for good."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def exit_for(number: int) -> SystemExit:
    """The status by which shells report a signal."""
    return SystemExit(128 + number)
