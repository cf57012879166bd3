"""Keeps a results folder true to the runs in it."""

import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from nnunet_ext.checkpoint_paths import LATEST, list_checkpoints, list_other_formats
from nnunet_ext.errors import UserError
from nnunet_ext.files import Json, earlier_run, read_json, remove_drafts, write_json

_OUTPUTS = ("validation", "wandb")


class Results:
    """One fold's view of its model's folder, whose plans.json all folds share."""

    def __init__(self, fold: Path) -> None:
        self.fold, self.model = fold, fold.parent
        self.turn = FileLock(self.model / ".model.lock")  # held briefly, to look at the folds or join them
        self._lock = _job_lock(fold)

    def lock(self) -> None:
        try:
            with self.turn:
                self._lock.acquire()
        except Timeout as error:
            raise UserError(f"another job is working in {self.fold}. Wait for it, or stop it.") from error

    def unlock(self) -> None:
        self._lock.release(force=True)

    def stored_plans(self) -> Json | None:
        path = self.model / "plans.json"
        return read_json(path) if path.is_file() else None

    def describe(self, plans: Json, dataset: Json) -> None:
        write_json(self.model / "dataset.json", dataset)
        write_json(self.model / "plans.json", plans)

    def other_folds(self) -> list[str]:
        """Those that rely on the stored plans: they have a checkpoint, or are on the way to one."""
        return [fold.name for fold in self._siblings() if _has_checkpoint(fold) or self._is_busy(fold)]

    def remove_drafts(self) -> None:
        """What killed jobs left half written. Beside the folds, a draft may be a running job's."""
        remove_drafts(self.fold)
        if not any(map(self._is_busy, self._siblings())):
            remove_drafts(self.model)

    def set_aside_earlier_run(self, keep: Path) -> Path | None:
        """Moves the fold's files, but for `keep`, into a model folder of their own, and returns that."""
        # With --disable_checkpointing, a run leaves only masks and logs.
        if not (_has_checkpoint(self.fold) or any((self.fold / name).exists() for name in _OUTPUTS)):
            return None
        target = self._create_backup_directory()
        moved = self.fold.rename(target / self.fold.name)  # in one piece, so that no kill splits the run
        self.fold.mkdir(exist_ok=True)
        (moved / keep.name).rename(keep)
        return target

    def reopen_finished_run(self, final: Path) -> Path:
        """Makes `final` the latest checkpoint. Returns the model directory that keeps a copy of the run."""
        target = self._create_backup_directory()
        shutil.copytree(self.fold, target / self.fold.name, symlinks=True)
        if (validation_directory := self.fold / "validation").exists():
            shutil.rmtree(validation_directory)
        for path in list_other_formats(final):
            path.unlink(missing_ok=True)
        final.replace(final.with_stem(Path(LATEST).stem))
        return target

    def _create_backup_directory(self) -> Path:
        remove_drafts(self.fold)
        target = earlier_run(self.model)
        target.mkdir(parents=True)
        for description in self.model.glob("[!.]*.json"):
            shutil.copy2(description, target)
        return target

    def _siblings(self) -> list[Path]:
        return sorted(set(self.model.glob("fold_*/")) - {self.fold})

    def _is_busy(self, fold: Path) -> bool:
        try:
            with self.turn, _job_lock(fold):
                return False
        except Timeout:
            return True


def _job_lock(fold: Path) -> FileLock:
    return FileLock(fold.with_name(f".{fold.name}.lock"), timeout=0)


def _has_checkpoint(fold: Path) -> bool:
    return bool(list_checkpoints(fold))
