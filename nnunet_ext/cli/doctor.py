"""Check the installation, and say how to mend what is wrong."""

from argparse import ArgumentParser, Namespace

from nnunet_ext.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    """The command takes none."""


def run(args: Namespace) -> None:
    from nnunet_ext.doctor import examine

    problems = 0
    for subject, state, fix in examine():
        print(f"{'FIX' if fix else 'ok':<4}{subject:<25}{state}", flush=True)
        if fix:
            print(f"{'':<29}-> {fix}")
            problems += 1
    if problems:
        raise UserError(f"{problems} of these checks failed; each has its fix after the arrow.")
