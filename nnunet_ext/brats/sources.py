"""Lists the image files in what users name as a source: files, folders and archives."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from nnunet_ext import paths
from nnunet_ext.brats.archives import SCRATCH_PREFIX, DamagedArchiveError, Unpacker, as_packed
from nnunet_ext.brats.names import ARCHIVE, IMAGE, UNSUPPORTED_IMAGE, is_hidden
from nnunet_ext.errors import UserError


class Listing(NamedTuple):
    files: list[Path]
    damaged: dict[Path, str]  # an archive that gave no files, and why


def files_below(sources: Sequence[Path]) -> list[Path]:
    """Each source that is a file, and the image files and archives at any depth below the others."""
    return [*{path.absolute(): path for source in sources for path in _walk(source)}.values()]


def _walk(source: Path) -> Iterator[Path]:
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_file():
        yield source
        return

    def stop(error: OSError) -> None:
        raise UserError(f"cannot list {error.filename}: {error.strerror}.")

    # Earlier imports and results may lie in the folder of the download, and are no part of it.
    seen = {Path(os.environ[name]).resolve() for name in paths.VARIABLES if os.environ.get(name)}
    seen.discard(source.resolve())
    for folder, subfolders, names in os.walk(source, followlinks=True, onerror=stop):
        if (real := Path(folder).resolve()) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        for name in sorted(names):
            if not is_hidden(name) and any(kind.search(name) for kind in (IMAGE, UNSUPPORTED_IMAGE, ARCHIVE)):
                yield Path(folder, name)


@contextmanager
def open_sources(sources: Sequence[Path], scratch: Path | None = None) -> Iterator[Listing]:
    """Archives stay unpacked for the block, below `scratch` or else the system's temporary folder."""
    with ExitStack() as stack:

        @cache
        def unpacker() -> Unpacker:
            return Unpacker(Path(stack.enter_context(TemporaryDirectory("", SCRATCH_PREFIX, scratch))))

        listing = Listing([], {})
        found = files_below(sources)
        try:
            for path in found:  # grows by what each archive holds
                if not ARCHIVE.search(path.name):
                    listing.files.append(path)
                    continue
                try:
                    found += _walk(unpacker().unpack(path))
                except DamagedArchiveError as error:
                    listing.damaged[path] = str(error)
            yield listing
        except UserError as error:
            error.args = (as_packed(error),)
            raise
