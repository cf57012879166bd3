"""Files that appear whole or not at all, and JSON."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from nnunet_ext.errors import UserError

Json = dict[str, Any]
EARLIER_RUNS = "earlier_runs"
_DRAFT = ".partial-"


def hidden_sibling(path: Path) -> Path:
    """An unused name on the same file system, with the same ending, that nnU-Net does not list."""
    return path.with_name(f"{_DRAFT}{uuid4().hex[:8]}-{path.name}")


def earlier_run(folder: Path) -> Path:
    """A new place in `folder` for what a run would otherwise overwrite."""
    return folder / EARLIER_RUNS / datetime.now().strftime("%Y-%m-%d_%H-%M-%S_%f")


def remove_drafts(folder: Path) -> None:
    """Removes what killed processes left of `atomic`. Nobody may be writing in the folder."""
    for draft in folder.glob(f"{_DRAFT}*"):
        draft.unlink()


@contextmanager
def explaining_full_disk(place: Path | str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save raises its own on top
        if not isinstance(cause, OSError) or cause.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise UserError(
            f"the disk is full: cannot write to {place} ({cause.strerror}). Free some space and try again."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which replaces `path` once the block has ended without an error."""
    draft = hidden_sibling(path)
    try:
        with explaining_full_disk(path):
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def write_json(path: Path, content: object) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(content, indent=4) + "\n")
