"""Unpacks the files that we read from zip and tar archives, and nothing else."""

import lzma
import os
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from weakref import WeakSet

from nnunet_ext.brats.names import ARCHIVE, IMAGE, UNSUPPORTED_IMAGE, is_hidden
from nnunet_ext.brats.predictions import MARKER_FILES
from nnunet_ext.errors import UserError

MAX_UNPACKED = 500 * 10**9  # bytes in all; the largest public glioma download has under a third of this
MAX_MEMBER = 2_200 * 10**6  # a little more than the most voxels that we read, as float64
MAX_DEPTH = 3  # Kaggle's BraTS 2021 is a tar in a zip
SCRATCH_PREFIX = ".nnunet-ext-unpacked-"
_DESCRIPTIONS = ("dataset.json", "splits_final.json", "patients.csv", "record.json", *MARKER_FILES)
_UTF8_FLAG = 0x800
# RuntimeError: a password, or a method that Python lacks. KeyError: a link that leaves the archive.
_DAMAGE: list[type[Exception]] = [zipfile.BadZipFile, tarfile.TarError, EOFError, RuntimeError, KeyError]
_DAMAGE += [zlib.error, lzma.LZMAError]
if sys.version_info >= (3, 14):  # the CUDA image on which the GPU paths are tested has 3.12
    from compression.zstd import ZstdError

    _DAMAGE.append(ZstdError)


class DamagedArchiveError(UserError):
    """Unlike a limit, this leaves the other sources usable."""


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], Any] | None  # None for a directory, whose name ends with "/"


class Unpacker:
    """Unpacks `/a/b.zip` to the folder `scratch/a/b.zip`, within one budget for all archives."""

    def __init__(self, scratch: Path) -> None:
        self.scratch, self.unpacked = scratch.resolve(), 0
        _OPEN.add(self)

    def unpack(self, archive: Path) -> Path:
        if sum(part.startswith(SCRATCH_PREFIX) for part in archive.parts) >= MAX_DEPTH:
            raise UserError(f"{archive}: archives may lie {MAX_DEPTH} deep in each other, and no deeper.")
        target = self.scratch.joinpath(*archive.parent.resolve().parts[1:], archive.name)
        target.mkdir(parents=True, exist_ok=True)
        try:
            members = self._zipped if archive.suffix.lower() == ".zip" else self._tarred
            for member in members(archive):
                if (place := _place(member.name)) and member.open is None:
                    (target / place).mkdir(parents=True, exist_ok=True)  # an empty case must not vanish
                elif place and member.open:
                    (target / place).parent.mkdir(parents=True, exist_ok=True)
                    with member.open() as source, (target / place).open("wb") as copy:
                        shutil.copyfileobj(source, copy, 2**20)
        except (*_DAMAGE, OSError) as error:  # type: ignore[misc]
            if isinstance(error, OSError) and error.errno:  # the disk's fault; gzip and bzip2 give no number
                raise
            cause = str(error).partition("\n")[0].rstrip(":")
            raise DamagedArchiveError(
                f"cannot unpack {archive} ({cause}). Download it again, or unpack it yourself."
            ) from error
        return target

    def _zipped(self, archive: Path) -> Iterator[_Member]:
        with zipfile.ZipFile(archive) as opened:
            members = [
                _Member(
                    _zip_name(entry), entry.file_size, None if entry.is_dir() else partial(opened.open, entry)
                )
                for entry in opened.infolist()
            ]
            self._admit(archive, members)
            yield from members

    def _tarred(self, archive: Path) -> Iterator[_Member]:
        with tarfile.open(archive, tarinfo=_StrictTarInfo) as opened:
            members = (
                _tar_member(opened, entry)
                for entry in opened
                if entry.isfile()
                or entry.isdir()
                or ((entry.islnk() or entry.issym()) and _place(entry.name))
            )
            # A tar has no index. If compressed, it shows its sizes only as it is unpacked.
            for batch in [list(members)] if archive.suffix.lower() == ".tar" else ([one] for one in members):
                self._admit(archive, batch)
                yield from batch
            opened.fileobj.read(2**20)  # past the padding, where gzip keeps its checksum

    def _admit(self, archive: Path, members: list[_Member]) -> None:
        """Goes by the declared sizes, which neither library reads past."""
        for name, size, _ in members:
            if IMAGE.search(name) and size > MAX_MEMBER:
                raise UserError(
                    f"{archive}/{name} unpacks to {_gb(size)}; the limit for one file is {_gb(MAX_MEMBER)}."
                )
        self.unpacked += sum(member.size for member in members)
        if self.unpacked > MAX_UNPACKED:
            raise UserError(
                f"{archive} brings the unpacked size to {_gb(self.unpacked)}; the limit is "
                f"{_gb(MAX_UNPACKED)}. Unpack what you need yourself."
            )
        needed = sum(member.size for member in members if _place(member.name))
        if needed > (free := shutil.disk_usage(self.scratch).free):
            raise UserError(
                f"{archive} needs {_gb(needed)} more to unpack; {self.scratch.parent} has {_gb(free)} free."
            )


_OPEN: WeakSet[Unpacker] = WeakSet()


def as_packed(text: object) -> str:
    """`text` with each unpacked file's path given as its archive's path, then its name in there."""
    shown = str(text)
    for unpacker in list(_OPEN):
        shown = shown.replace(str(unpacker.scratch), "")
    return shown


def _place(name: str) -> PurePosixPath | None:
    """Where a member goes below the target, or None if we have no use for it."""
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts  # PowerShell writes backslashes
    is_used = any(pattern.search(name) for pattern in (IMAGE, UNSUPPORTED_IMAGE, ARCHIVE))
    if not parts or not (is_used or name.endswith("/") or parts[-1] in _DESCRIPTIONS):
        return None
    if ".." in parts or ":" in parts[0][:2]:
        raise tarfile.TarError(f"its member {name} points outside it")
    return None if any(map(is_hidden, parts)) else PurePosixPath(*parts)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    if not entry.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _tar_member(opened: tarfile.TarFile, entry: tarfile.TarInfo) -> _Member:
    """A link is read from the member that it points to, so no link is ever made on the disk."""
    if entry.isdir():
        return _Member(f"{entry.name}/", 0, None)
    if (content := opened.extractfile(entry)) is None:
        raise tarfile.TarError(f"its member {entry.name} is a link to no file")
    return _Member(entry.name, content.seek(0, os.SEEK_END), partial(opened.extractfile, entry))


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the archive's end, and would lose the later cases."""

    @classmethod
    def fromtarfile(cls, opened: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(opened)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(error) from error


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
