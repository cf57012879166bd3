"""A dataset's plans, splits and preprocessed data. nnU-Net's own commands make whatever is missing."""

import filecmp
import subprocess
from pathlib import Path

from filelock import FileLock

from nnunet_ext import paths
from nnunet_ext.benchmark.catalogue import PLANNERS, STOCK
from nnunet_ext.benchmark.cohort import read_cohort
from nnunet_ext.benchmark.jobs import ending_of, stamp
from nnunet_ext.brats.descriptions import described_channels
from nnunet_ext.brats.schemes import label_values
from nnunet_ext.brats.splits import SPLITS, find_shared_scans
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, read_json, write_json
from nnunet_ext.parallel import usable_cores
from nnunet_ext.plugin.versions import find_case_properties
from nnunet_ext.settings.plans import inherited
from nnunet_ext.training.splits import Split, draw_splits, get_patient_ids, read_splits

MAX_PROCESSES = 4  # nnU-Net's own number for 3d_fullres, which memory limits
_DECIDE_THE_DATA = ("spacing", "normalization_schemes", "use_mask_for_norm", "preprocessor_name")


class Dataset:
    def __init__(self, name_or_number: str, work: Path) -> None:
        base = paths.root(paths.RAW)
        pattern = f"{paths.dataset_prefix(int(name_or_number))}_*" if name_or_number.isdecimal() else None
        found = [f for f in base.glob(pattern or "Dataset[0-9]*_*") if pattern or f.name == name_or_number]
        if len(found) != 1:
            raise UserError(f"{base} has {len(found)} datasets {name_or_number}. See `nnunet-ext import`.")
        self.raw, self.name, self.log = found[0].absolute(), found[0].name, work / "preparation.txt"
        self.preprocessed = paths.root(paths.PREPROCESSED).absolute() / self.name
        self.results = paths.root(paths.RESULTS).absolute() / self.name
        self.description: Json = read_json(self.raw / "dataset.json")
        self.roles = described_channels(self.raw)
        self.cohort = read_cohort(self.raw, self.roles, None, work / "training-scans.json")
        self.preprocessed.mkdir(parents=True, exist_ok=True)
        # Preprocessing starts by deleting its folder, so two benchmarks must not both find it wanting.
        self._lock = FileLock(self.preprocessed / ".benchmark.lock")

    def splits(self) -> list[Split]:
        """Written before any job starts, since jobs that found none would each draw and write their own."""
        path, own = (folder / SPLITS for folder in (self.preprocessed, self.raw))
        with self._lock:
            if not path.exists():
                write_json(path, read_json(own) if own.exists() else self._draw_splits())
        return read_splits(path)

    def _draw_splits(self) -> list[Split]:
        digests = self.cohort.digests
        links = find_shared_scans({case: map(bytes.fromhex, digests[case]) for case in digests})
        return draw_splits(get_patient_ids(self.preprocessed, digests, links))

    def plans(self, name: str) -> Json:
        path = self.preprocessed / f"{name}.json"
        if name != STOCK:
            self.plans(STOCK)  # other planners share its data
        with self._lock:
            if not path.exists():
                if not (self.preprocessed / "dataset_fingerprint.json").exists():
                    self._run("nnUNetv2_extract_fingerprint", "--verify_dataset_integrity", *_processes())
                self._run("nnUNetv2_plan_experiment", "-pl", PLANNERS[name])
        return read_json(path)

    def data(self, plans: Json, name: str) -> dict[str, int]:
        """The size of each preprocessed image and mask that this configuration trains on."""
        configuration = inherited(plans, name)
        self._check_shared_data(plans, configuration)
        folder = self.preprocessed / configuration["data_identifier"]
        with self._lock:
            if not all(find_case_properties(folder, case) for case in self.cohort.digests):
                self._run(
                    "nnUNetv2_preprocess", "-plans_name", plans["plans_name"], "-c", name, *_processes()
                )
        self._check_up_to_date(folder)
        return {
            path.name: path.stat().st_size for path in folder.iterdir() if path.suffix in (".b2nd", ".npz")
        }

    def _check_shared_data(self, plans: Json, configuration: Json) -> None:
        """nnU-Net would train at the data's spacing, and then predict at that of the plans."""
        stock = self.plans(STOCK)
        for owner in stock["configurations"].values():
            if owner.get("data_identifier") == configuration["data_identifier"] and (
                any(owner.get(key, configuration[key]) != configuration[key] for key in _DECIDE_THE_DATA)
                or stock["transpose_forward"] != plans["transpose_forward"]
            ):
                raise UserError(
                    f"{plans['plans_name']} uses the data of {STOCK}, but has another spacing, transpose or "
                    "normalisation. Plan it again with the same options."
                )

    def _check_up_to_date(self, folder: Path) -> None:
        """nnU-Net keeps a copy of the labels that it preprocessed. We note the scans at first sight."""
        path = folder.with_name(f".{folder.name}.json")
        noted = read_json(path) if path.exists() else {}
        properties = {case: find_case_properties(folder, case) for case in self.cohort.digests}
        versions = {case: f"{case} {path and stamp(path)}" for case, path in properties.items()}
        seen = {version: noted.get(version, self.cohort.digests[case]) for case, version in versions.items()}
        write_json(path, seen)
        changed: list[object] = [
            case for case in versions if seen[versions[case]] != self.cohort.digests[case]
        ]
        changed += [
            mask
            for mask in sorted(self.cohort.reference.iterdir())
            if (copy := self.preprocessed / "gt_segmentations" / mask.name).exists()
            and not filecmp.cmp(mask, copy, shallow=False)
        ]
        if label_values(read_json(self.preprocessed / "dataset.json")) != label_values(self.description):
            changed.append(self.raw / "dataset.json")
        if changed:
            raise UserError(
                f"{changed[0]} has changed since it was preprocessed. Once no job trains on this dataset, "
                "run nnUNetv2_plan_and_preprocess again."
            )

    def _run(self, program: str, *options: str) -> None:
        arguments = ["-d", str(int(self.name.removeprefix("Dataset").partition("_")[0])), *options]
        print("$", program, *arguments, flush=True)
        command = [paths.program(program), *arguments]
        with self.log.open("a") as log:
            if subprocess.run(command, stdout=log, stderr=subprocess.STDOUT).returncode:
                raise UserError(f"that command failed. {self.log} ends with:\n{ending_of(self.log)}")


def _processes() -> tuple[str, str]:
    return "-np", str(min(usable_cores(), MAX_PROCESSES))
