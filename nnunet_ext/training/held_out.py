"""Ensures that a run validates only on patients that its weights were never trained on."""

from pathlib import Path

from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunet_ext.brats.patients import PATIENT_TABLE
from nnunet_ext.brats.splits import SPLITS, find_patient_overlaps
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, write_json
from nnunet_ext.plugin import ddp
from nnunet_ext.training import seen_cases, splits
from nnunet_ext.training.optimisation import Optimising
from nnunet_ext.training.pretrained import read_pretrained


class HeldOutTrainer(Optimising):
    seen_hashes: frozenset[str] = frozenset()  # of the cases that the weights were trained on
    _split: splits.Split | None = None  # read once, since splits_final.json may change during a run

    def do_split(self) -> tuple[list[str], list[str]]:
        """Under DDP, all ranks must call this."""
        self._split = self._split or ddp.run_on_first_rank(self._load_split)
        return list(self._split["train"]), list(self._split["val"])

    def on_train_start(self) -> None:
        if not self.was_initialized:
            self.initialize()
        training_cases, validation_cases = self.do_split()  # raises before an earlier run is moved
        self.seen_hashes |= seen_cases.hash_cases(self._dataset_directory, training_cases)
        super().on_train_start()
        if self.global_rank == 0:
            split = {"train": list(training_cases), "val": list(validation_cases)}
            write_json(self.results.fold / splits.RUN_SPLIT, split)

    def restore_split(self, path: Path, checkpoint: Json) -> None:
        """For a checkpoint of this run."""
        self._split = None
        self.do_split()
        self._add_seen_hashes(
            seen_cases.read_seen_hashes(path.parent, checkpoint),
            path,
            f"Restore the {SPLITS} that it was trained with, or train it again from other weights.",
        )

    def check_pretrained_cases(self, path: Path) -> None:
        path, checkpoint = read_pretrained(path)
        self.do_split()  # draws the splits, from which a checkpoint's cases may have to be inferred
        self._add_seen_hashes(
            seen_cases.infer_seen_hashes(path, checkpoint),
            path,
            "Start each fold from the same fold of that model, or train the fold `all`.",
        )

    def _add_seen_hashes(self, hashes: set[str], path: Path, advice: str) -> None:
        validation_cases = [] if self.fold == "all" else self.do_split()[1]
        if seen := seen_cases.find_seen_cases(self._dataset_directory, hashes, validation_cases):
            raise UserError(
                f"fold {self.fold} validates on {splits.format_cases(seen)}, and the weights in {path} "
                f"were trained on these patients. {advice}"
            )
        self.seen_hashes |= hashes

    @property
    def _dataset_directory(self) -> Path:
        return Path(self.preprocessed_dataset_folder_base)

    def _load_split(self) -> splits.Split:
        data_directory, fold_directory = self.preprocessed_dataset_folder, self.results.fold
        cases = infer_dataset_class(data_directory).get_identifiers(data_directory)
        if self.fold != "all":
            splits.write_missing_splits(self._dataset_directory, cases)
        if self.resumed and (split := splits.read_run_split(fold_directory)):
            path = fold_directory / splits.RUN_SPLIT
            splits.check_cases_exist(split, cases, path)
        else:
            path = self._dataset_directory / SPLITS
            split = splits.select_split(self._dataset_directory, self.fold, cases)
            file_ending = self.dataset_json["file_ending"]
            if self.resumed and (evidence := splits.find_split_mismatch(fold_directory, split, file_ending)):
                raise UserError(
                    f"{fold_directory} was trained on another split than {path} has now: {evidence}. "
                    "Restore that file, or train the fold again."
                )
        patient_ids = splits.get_patient_ids(self._dataset_directory, cases)
        if self.fold != "all" and (
            leaked := find_patient_overlaps(split["train"], split["val"], patient_ids)
        ):
            raise UserError(
                f"fold {self.fold} of {path} validates on {splits.format_cases(leaked)} and trains on the "
                "same patients. Correct that file, remove it to draw a split by patient, or state the "
                f"patients in {self._dataset_directory / PATIENT_TABLE}."
            )
        self.print_to_log_file(
            f"This split has {len(split['train'])} training and {len(split['val'])} validation cases, "
            f"from {'the whole dataset' if self.fold == 'all' else path}."
        )
        return split
