"""The error that users can cause and mend."""

import sys
from collections.abc import Sequence


class UserError(Exception):
    """Its message says what was found and what to do. Commands print it without a traceback."""

    def report(self) -> None:
        print(f"nnunet-ext: error: {self}", file=sys.stderr)


def refuse_if_any(problems: Sequence[str], heading: str) -> None:
    """Raises one error for all problems, so that users need not find them one run at a time."""
    if problems:
        raise UserError("\n  ".join([heading, *problems]))
