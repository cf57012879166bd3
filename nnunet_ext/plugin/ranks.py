"""With `-num_gpus`, nnU-Net's first process only waits for the ranks. This makes it pass on what matters."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from nnunet_ext.errors import UserError
from nnunet_ext.plugin import signals


@contextmanager
def supervising() -> Iterator[None]:
    """If this process ended on a stop signal, the job would end before the ranks had saved."""
    with signals.StopListener(_pass_on) as listener:
        try:
            yield
        except ProcessExitedException as error:
            stops = listener.received or [n for n in signals.STOP if error.exit_code == 128 + n]
            if not stops:
                raise
            raise signals.exit_for(stops[0]) from None
        except ProcessRaisedException as error:  # all that arrives is the text of the rank's traceback
            _, ours, message = str(error).rpartition(f"\n{UserError.__module__}.{UserError.__name__}: ")
            if not ours:
                raise
            raise UserError(message.strip()) from None


def _pass_on(number: int) -> None:
    for rank in multiprocessing.active_children():
        assert rank.pid
        os.kill(rank.pid, number)
