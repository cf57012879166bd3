"""Files that every run rewrites, such as volumes.csv, unless a user has edited them."""

from collections.abc import Callable
from pathlib import Path

from nnunet_ext.files import digest_of, hidden_sibling, read_json, write_json


class SummaryFiles:
    """`ledger` holds the digests of the last two versions of each file, so a kill at any time is harmless."""

    def __init__(self, directory: Path, ledger: Path) -> None:
        self._directory, self._ledger = directory, ledger
        self._digests: dict[str, list[str]] = read_json(ledger) if ledger.is_file() else {}
        self.redirected: dict[Path, Path] = {}  # an edited file, and where its current content went

    def adopt(self, name: str, content: Path) -> None:
        """Counts the file `name` as unedited if it equals the file `content`."""
        self._digests.setdefault(name, []).append(digest_of(content))

    def list_files(self) -> list[Path]:
        return [path for name in self._digests if (path := self._directory / name).exists()]

    def is_edited(self, path: Path) -> bool:
        name = path.relative_to(self._directory).as_posix()
        return path.exists() and digest_of(path) not in self._digests.get(name, ())

    def write(self, name: str, write_content: Callable[[Path], None]) -> None:
        """Writes `a.csv`, or `a.new.csv` if that was edited."""
        target = requested = self._directory / name
        while self.is_edited(target):
            target = self.redirected[requested] = target.with_suffix(f".new{target.suffix}")
        temporary_path = hidden_sibling(self._ledger.with_name(target.name))
        write_content(temporary_path)
        versions = [digest_of(path) for path in (target, temporary_path) if path.exists()]
        self._digests[target.relative_to(self._directory).as_posix()] = versions
        write_json(self._ledger, self._digests)
        temporary_path.replace(target)
