"""Replaces a report in its directory, and never a file that a user wrote or edited."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_ext.errors import UserError
from nnunet_ext.files import digest_of, earlier_run, read_json, write_json

MANIFEST = ".report.json"  # the SHA-256 of each file of the report
FORMAT = 1
_FOOTER = b"<footer>Made by nnunet-ext "


@contextmanager
def replace_report(output_directory: Path) -> Iterator[Path]:
    """Yields a staging directory, whose files replace the previous report if the block succeeds."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".report-", dir=output_directory) as name:
        yield (staging_directory := Path(name))
        digests = {
            path.relative_to(staging_directory).as_posix(): digest_of(path)
            for path in sorted(staging_directory.rglob("*"))
            if path.is_file()
        }
        _remove_previous_report(output_directory, digests)
        # The manifest comes first, so that a killed run leaves no file that looks like a user's.
        write_json(output_directory / MANIFEST, {"format": FORMAT, "files": digests})
        for relative_path in digests:
            (output_directory / relative_path).parent.mkdir(exist_ok=True)
            (staging_directory / relative_path).rename(output_directory / relative_path)


def _remove_previous_report(directory: Path, new_digests: dict[str, str]) -> None:
    manifest, page = directory / MANIFEST, directory / "report.html"
    if not manifest.exists() and page.is_file() and _FOOTER in page.read_bytes():
        _archive_report_without_manifest(directory, new_digests)
    old_digests = read_json(manifest)["files"] if manifest.exists() else {}
    existing = {name: directory / name for name in old_digests | new_digests if (directory / name).exists()}
    for name, path in existing.items():
        if not path.is_relative_to(directory) or ".." in path.relative_to(directory).parts:
            raise UserError(f"{manifest} lists {name}, which is outside {directory}. Remove the manifest.")
        if not path.is_file() or digest_of(path) != old_digests.get(name):
            cause = "was edited since the last report" if name in old_digests else "is not part of a report"
            raise UserError(f"{path} {cause}, and would be lost. Move it, or choose another -o.")
    for path in existing.values():
        path.unlink()


def _archive_report_without_manifest(directory: Path, new_digests: dict[str, str]) -> None:
    """Release 0.1.0 wrote no manifest, so edits cannot be detected and its files are kept."""
    archive_directory = earlier_run(directory)
    plots = {path for plot in ("boxes", "differences") for path in directory.glob(f"figures/*_{plot}.*")}
    for path in filter(Path.exists, plots | {directory / name for name in new_digests}):
        (target := archive_directory / path.relative_to(directory)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
