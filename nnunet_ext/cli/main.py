"""The `nnunet-ext` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from nnunet_ext.cli import benchmark, compare, configure, demo, doctor, evaluate, importing, predict
from nnunet_ext.errors import UserError

COMMANDS = {
    "import": importing,
    "configure": configure,
    "predict": predict,
    "evaluate": evaluate,
    "compare": compare,
    "benchmark": benchmark,
    "demo": demo,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nnunet-ext", description="Brain-tumour MRI segmentation with the stock nnU-Net commands."
    )
    parser.add_argument("--version", action="version", version=version("nnunet-ext"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(benchmark.attach_sbatch_options(sys.argv[1:] if argv is None else argv))
    # As Ctrl-C, so that a cancelled command removes the scans that it unpacked, and its jobs save.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for paths that are not UTF-8
    try:
        COMMANDS[args.command].run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has exited, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        return 141  # what a shell reports for SIGPIPE
    except (UserError, OSError) as error:  # a full disk or a read-only folder needs no traceback either
        UserError(error).report()
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0
