"""Makes the stock commands end on our errors with the message alone, as `nnunet-ext` does."""

import sys
from functools import cache
from types import TracebackType

from nnunet_ext.errors import UserError


@cache
def install() -> None:
    previous = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, UserError):
            error.report()
        else:
            previous(kind, error, traceback)

    sys.excepthook = report
