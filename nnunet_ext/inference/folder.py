"""An output directory in which every mask comes from the same models and settings.

It moves or replaces only files that it wrote and that are unchanged.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from nnunet_ext.brats.csv_files import write_csv
from nnunet_ext.brats.names import ENDING, NIFTI
from nnunet_ext.brats.volumes import Volume, count_channels, read_mask
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, digest_of, earlier_run, read_json, remove_drafts, write_json
from nnunet_ext.inference.case_files import (
    PREVIEWS,
    PROBABILITIES,
    UNCERTAINTY,
    write_edition_mask,
    write_prediction,
    write_stock_probabilities,
)
from nnunet_ext.inference.predictor import Predictor
from nnunet_ext.inference.segmentation import Segmentation
from nnunet_ext.inference.summary_files import SummaryFiles

FORMAT = 1
RECORD, DATASET, PLANS, VOLUMES = "record.json", "dataset.json", "plans.json", "volumes.csv"
RECEIPTS = ".receipts"  # one for each case: what it was made from, and the digests of its files
_EXTRAS = (PREVIEWS, PROBABILITIES, UNCERTAINTY)
_SUMMARIES = (VOLUMES, DATASET, PLANS)
_OWN = (*_EXTRAS, *_SUMMARIES, RECORD)
_STAGING = ".staging-"
_EDIT_ADVICE = "Move what you want to keep elsewhere, or change -o."


class OutputFolder:
    def __init__(self, path: Path, predictor: Predictor, *, probabilities: bool) -> None:
        self.path, self.predictor = path, predictor
        self.extras = {PROBABILITIES} if probabilities else set()
        self.extras |= {UNCERTAINTY} if predictor.uncertainty else set()
        self.recipe = predictor.describe() | {"version": version("nnunet-ext")}
        self.earlier = earlier_run(path)
        self.failed: dict[str, str] = {}
        self.edited_cases: list[str] = []
        self.edition_directories: list[Path] = []

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Sets aside what other models or settings made. On leaving, in any way, sums up what is there."""
        self._refuse_foreign()
        (self.path / RECEIPTS).mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / RECEIPTS / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(
                f"another job is predicting into {self.path}. Wait for it, or stop it."
            ) from error
        with lock:
            for name in ("", RECEIPTS, *_EXTRAS):
                remove_drafts(self.path / name)
            for staging in (self.path / RECEIPTS).glob(f"{_STAGING}*"):
                shutil.rmtree(staging)
            record = read_json(self.path / RECORD) if (self.path / RECORD).is_file() else {}
            self.summaries = self._open_summaries(record)
            if record.get("recipe") != self.recipe:
                self._set_aside_run()
            self._sum_up()
            try:
                yield
            finally:
                self._sum_up()

    def _refuse_foreign(self) -> None:
        if not self.path.is_dir() or (self.path / RECEIPTS).is_dir():
            return
        for name in sorted(path.name for path in self.path.iterdir()):
            if name in _OWN or NIFTI.search(name):
                raise UserError(f"{self.path} holds {name}, which this command did not write. Change -o.")

    def _open_summaries(self, record: Json) -> SummaryFiles:
        ledger = self.path / RECEIPTS / ".summaries"
        summaries = SummaryFiles(self.path, ledger)
        if not ledger.exists() and "cases" in record:  # release 0.1.0 kept no digests of these two
            with self._staging() as staging:
                _write_volumes(staging / VOLUMES, record["cases"], list(self.predictor.labels.regions()))
                summaries.adopt(VOLUMES, staging / VOLUMES)
            if (self.path / DATASET).is_file():
                summaries.adopt(DATASET, self.path / DATASET)
        return summaries

    def _set_aside_run(self) -> None:
        receipts = self._read_receipts()
        summaries = sorted({*self.summaries.list_files(), *(self.path / name for name in _SUMMARIES)})
        edited = [path for receipt in receipts.values() for path in self._find_edited_files(receipt)]
        if edited := edited + list(filter(self.summaries.is_edited, summaries)):
            raise UserError(
                f"{self.path} holds results of other models, settings or another version, and "
                f"{len(edited)} of them were edited, such as {edited[0]}. {_EDIT_ADVICE}"
            )
        for case, receipt in receipts.items():
            self._set_aside_case(case, receipt)
        self._set_aside(
            [*summaries, self.path / RECORD]
        )  # the record last, so that a killed run repeats this

    def _set_aside_case(self, case: str, receipt: Json) -> None:
        self._set_aside([*(self.path / name for name in receipt.get("files", ())), self._receipt(case)])

    def _set_aside(self, paths: list[Path]) -> None:
        for path in filter(Path.exists, paths):
            target = self.earlier / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)

    def _find_edited_files(self, receipt: Json) -> list[Path]:
        """A mask that cannot be read is damaged, not edited."""
        files = {self.path / name: digest for name, digest in receipt.get("files", {}).items()}
        changed = [path for path, digest in files.items() if path.is_file() and digest_of(path) != digest]
        return [path for path in changed if path.stat().st_size and not self._is_damaged_mask(path)]

    def _is_damaged_mask(self, path: Path) -> bool:
        return path.parent == self.path and path.name.endswith(ENDING) and not count_channels(path)

    def keeps(self, case: str, inputs: Json | None) -> bool:
        """Whether the case is done, from these inputs. If not, sets aside what there is of it.

        Raises UserError if that would replace a file that a user wrote or edited.
        """
        mask = self.path / (case + ENDING)
        receipt = read_json(self._receipt(case)) if self._receipt(case).is_file() else {}
        if not receipt and mask.exists():
            raise UserError(f"{mask} was not written by this command. {_EDIT_ADVICE}")
        edited = self._find_edited_files(receipt)
        is_current = (
            bool(receipt)
            and receipt["inputs"] == inputs
            and self.extras <= set(receipt["extras"])
            and receipt.get("skipped_checks", []) in ([], self.predictor.skipped_checks)
        )
        if edited and not (is_current and mask.is_file()):
            raise UserError(f"{edited[0]} was edited, and this run would replace it. {_EDIT_ADVICE}")
        if is_current and (edited or self._is_complete(receipt)):
            self._update_kept_case(case, receipt, edited)
            return True
        self._set_aside_case(case, receipt)
        return False

    def _is_complete(self, receipt: Json) -> bool:
        files = {self.path / name: digest for name, digest in receipt["files"].items()}
        return all(path.is_file() and digest_of(path) == digest for path, digest in files.items())

    def _update_kept_case(self, case: str, receipt: Json, edited: list[Path]) -> None:
        """Follows an edited mask, and adds the derived files that release 0.1.0 did not write."""
        mask, original = self.path / (case + ENDING), dict(receipt)
        if mask in edited or receipt.get("edited"):
            volume, values = read_mask(mask)
            labels = self.predictor.labels
            if unknown := values - {0, *labels.values}:
                raise UserError(
                    f"{mask} was edited, and holds labels that the model lacks: {sorted(unknown)}."
                )
            receipt |= {"edited": mask in edited, "volumes_ml": labels.measure_volumes_ml(volume)}
        if edited:
            self.edited_cases.append(case)
        edition = self.predictor.find_edition_labels(case)
        copy = edition and edition.scheme and self.path / edition.scheme.name / mask.name
        with self._staging() as staging:
            if copy and copy not in edited and (receipt != original or mask in edited or not copy.exists()):
                write_edition_mask(self.path, staging, case, self.predictor)
            if PROBABILITIES in self.extras and not edited and f"{case}.npz" not in receipt["files"]:
                write_stock_probabilities(self.path, staging, case, self.predictor)
            if receipt != original or any(staging.iterdir()):
                self._commit(case, staging, receipt)

    def write(self, case: str, segmentation: Segmentation, scans: Mapping[str, Volume], notes: Json) -> None:
        with self._staging() as staging:
            write_prediction(staging, case, segmentation, scans, self.extras)
            write_edition_mask(staging, staging, case, self.predictor)
            if PROBABILITIES in self.extras:
                write_stock_probabilities(staging, staging, case, self.predictor)
            facts = {"volumes_ml": segmentation.volumes_ml, "extras": sorted(self.extras), "files": {}}
            self._commit(case, staging, notes | facts | {"skipped_checks": self.predictor.skipped_checks})

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        with TemporaryDirectory(prefix=_STAGING, dir=self.path / RECEIPTS) as directory:
            yield Path(directory)

    def _commit(self, case: str, staging: Path, receipt: Json) -> None:
        """The receipt precedes the files, so that a file without a receipt is always a user's."""
        staged = {path.relative_to(staging).as_posix(): path for path in staging.rglob("*") if path.is_file()}
        for name in staged.keys() - receipt["files"].keys():
            if (self.path / name).exists():
                raise UserError(f"{self.path / name} was not written by this command. {_EDIT_ADVICE}")
        digests = {name: digest_of(path) for name, path in staged.items()}
        write_json(self._receipt(case), receipt | {"files": receipt["files"] | digests})
        for name in sorted(staged, key=lambda name: name == case + ENDING):  # the mask last
            (self.path / name).parent.mkdir(exist_ok=True)
            staged[name].replace(self.path / name)

    def _receipt(self, case: str) -> Path:
        return self.path / RECEIPTS / f"{case}.json"

    def _read_receipts(self) -> dict[str, Json]:
        return {path.stem: read_json(path) for path in sorted((self.path / RECEIPTS).glob("[!.]*.json"))}

    def _sum_up(self) -> None:
        predictor, labels = self.predictor, self.predictor.labels
        cases = self._read_receipts()
        cases = {case: receipt for case, receipt in cases.items() if (self.path / (case + ENDING)).is_file()}
        summaries: Json = {DATASET: predictor.describe_dataset(labels)}
        if labels.get_stock_output_names():  # nnU-Net's tools stop without this file, as they then must
            summaries[PLANS] = read_json(predictor.members[0].folder / PLANS)
        editions = {e.scheme.name: e for e in map(predictor.find_edition_labels, cases) if e and e.scheme}
        self.edition_directories = [path for name in editions if (path := self.path / name).is_dir()]
        for directory in self.edition_directories:
            (directory / RECEIPTS).mkdir(exist_ok=True)  # marks its masks as predictions, never references
            summaries[f"{directory.name}/{DATASET}"] = predictor.describe_dataset(editions[directory.name])
        for name, content in summaries.items():
            self.summaries.write(name, partial(write_json, content=content))
        self.summaries.write(VOLUMES, partial(_write_volumes, cases=cases, regions=list(labels.regions())))
        record = {
            "format": FORMAT,
            "models": [str(model.folder) for model in predictor.members],
            "refine": predictor.refiner and str(predictor.refiner.folder),
            "recipe": self.recipe,
            "versions": {name: version(name) for name in ("nnunet-ext", "nnunetv2", "torch", "numpy")},
            "cases": cases,
            "failed": self.failed,
        }
        write_json(self.path / RECORD, record)


def _write_volumes(path: Path, cases: Mapping[str, Json], regions: list[str]) -> None:
    """`regions` name the columns of a table without cases."""
    regions = next((list(receipt["volumes_ml"]) for receipt in cases.values()), regions)
    rows = ([case, *(receipt["volumes_ml"][region] for region in regions)] for case, receipt in cases.items())
    write_csv(path, [["case", *(f"{region}_ml" for region in regions)], *rows])
